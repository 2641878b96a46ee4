import copy

import pytest
import torch
import torchrl.objectives
from policies import gradients, minibatch, torchrl_networks
from torch.testing import assert_close

import rl_objectives

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
THEIR_NAMES = {"loss_actor": "loss_objective", "loss_value": "loss_critic"}
EXTRAS = {"max_ratio", "mean_ratio", "composite_entropy"}
# TorchRL adapts beta inside `forward`, so its gradient would use another beta than its value.
FIXED_BETA = {"increment": 1.0, "decrement": 1.0}
LOSSES = [
    ("PPOLoss", {}),
    ("PPOLoss", {"clip_value": 0.1, "loss_critic_type": "l1", "reduction": "sum"}),
    ("ClipPPOLoss", {}),
    ("ClipPPOLoss", {"clip_value": True, "normalize_advantage": True, "loss_critic_type": "l2"}),
    ("ClipPPOLoss", {"clip_epsilon": (0.1, 0.3), "entropy_coeff": 0.3, "critic_coeff": 0.5}),
    ("ClipPPOLoss", {"reduction": "none", "clip_value": 0.2}),
    ("KLPENPPOLoss", {"beta": 2.0, "clip_value": 0.1, **FIXED_BETA}),
    ("A2CLoss", {"clip_value": 0.1}),
    ("ReinforceLoss", {"clip_value": 0.1}),
]


SQUARED = {"loss_critic_type": "l2"}  # our default, and not TorchRL's


def both(name, kind, options, size=64):
    actor, critic = torchrl_networks(kind)
    td = minibatch(actor, critic, size, masked_actions=kind == "masked")
    networks = copy.deepcopy((actor, critic))
    theirs = getattr(torchrl.objectives, name)(*networks, functional=False, **SQUARED | options)
    return getattr(rl_objectives, name)(actor, critic, **options), theirs, td


@pytest.mark.parametrize(("name", "options"), LOSSES, ids=str)
@pytest.mark.parametrize("kind", ["categorical", "masked", "normal", "tanh-normal", "mixed"])
def test_values_and_gradients(name, options, kind):
    if kind == "tanh-normal" and name != "ReinforceLoss":  # the sampled terms are tested below
        options = {**options, "entropy_bonus": False}
    sampled_kl = name == "KLPENPPOLoss" and kind in ("tanh-normal", "mixed")
    if sampled_kl:
        options = {**options, "beta": 0.0}
    if (name, kind) == ("A2CLoss", "mixed"):
        pytest.skip("TorchRL's A2CLoss raises on an action in several parts")
    ours, theirs, td = both(name, kind, options)
    out, expected = ours(td), theirs(td.clone())
    for key, value in expected.items():
        if key in EXTRAS or (key == "kl" and sampled_kl):
            continue
        value = value.mean() if key == "kl" else value.squeeze()
        assert_close(out[THEIR_NAMES.get(key, key)], value, atol=1e-5, rtol=1e-5, msg=key)
    atol = 3e-5 if options.get("reduction") == "sum" else 1e-5  # 64 steps' rounding adds up
    assert_close(gradients(out, ours), gradients(expected, theirs), atol=atol, rtol=1e-5)


@pytest.mark.parametrize("kind", ["tanh-normal", "mixed"])
def test_sampled_terms_agree_in_expectation(kind):
    options = {"entropy_coeff": 1.0, **FIXED_BETA}
    ours, theirs, td = both("KLPENPPOLoss", kind, options, size=100_000)
    out, expected = ours(td), theirs(td.clone())
    for key in ("entropy", "kl", "loss_objective"):
        assert_close(out[key], expected[key].mean(), atol=0.02, rtol=0)
    assert_close(gradients(out, ours), gradients(expected, theirs), atol=0.03, rtol=0.05)


def test_the_collectors_mask():
    ours, theirs, td = both("ClipPPOLoss", "normal", {})
    td["collector", "mask"] = torch.rand(64) < 0.5
    out, expected = ours(td), theirs(td.clone())
    for key in ("loss_objective", "loss_critic", "loss_entropy"):
        assert_close(out[key], expected[key], atol=1e-5, rtol=1e-5)


def test_advantages_normalised_apart_for_each_agent():
    actor, critic = torchrl_networks("normal")
    td = minibatch(actor, critic, 16, 3)
    td.batch_size = [16]
    options = {"normalize_advantage": True, "normalize_advantage_exclude_dims": (-2,)}
    expected = torchrl.objectives.ClipPPOLoss(actor, critic, functional=False, **SQUARED | options)(
        td
    )
    out = rl_objectives.ClipPPOLoss(actor, critic, **options)(td)
    assert_close(out["loss_objective"], expected["loss_objective"], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("aggregation", ["token_mean", "prompt_mean"])
def test_grpo(aggregation):
    from torchrl.modules.distributions import LLMMaskedCategorical
    from torchrl.objectives.llm import GRPOLoss

    actor, critic = torchrl_networks("categorical")
    td = minibatch(actor, critic, 6, 4)
    td.batch_size = [6]
    options = {"clip_epsilon": (0.1, 0.2), "kl_to_ref_coeff": 0.3, "aggregation": aggregation}

    class AsLanguageModel(torch.nn.Module):
        in_keys, out_keys = ("observation",), ("action",)

        def __init__(self):
            super().__init__()
            self.actor = actor

        def get_dist(self, td, **_):
            logits = self.actor.get_dist(td).logits
            return LLMMaskedCategorical(logits, mask=torch.ones(6, 4, dtype=torch.bool))

        _get_sft_dist = get_dist

    ours, theirs = rl_objectives.GRPOLoss(actor, **options), GRPOLoss(AsLanguageModel(), **options)
    theirs.set_keys(
        action="action", sample_log_prob="action_log_prob", ref_log_probs="ref_log_prob"
    )
    out, expected = ours(td), theirs(td.clone()).to_tensordict(retain_none=False)
    for key in expected.keys():  # noqa: SIM118
        assert_close(out[key], expected[key].squeeze(), atol=1e-5, rtol=1e-5, msg=key)
    assert_close(gradients(out, ours), gradients(expected, ours), atol=1e-5, rtol=1e-5)
