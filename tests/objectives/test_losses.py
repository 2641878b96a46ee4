import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from policies import Dial, dialled, gradients, minibatch, our_networks, torchrl_networks
from tensordict import TensorDict, assert_allclose_td
from thorough import few
from torch.testing import assert_close

import rl_objectives
from rl_core import Bounded, Composite, Loss, Unbounded, UsageError
from rl_core.nn import ActorCritic, Critic
from rl_objectives import A2CLoss, ClipPPOLoss, GRPOLoss, KLPENPPOLoss, PPOLoss
from rl_objectives._reading import blank_inputs

NAMES = ["PPOLoss", "ClipPPOLoss", "KLPENPPOLoss", "A2CLoss", "ReinforceLoss", "GRPOLoss"]
KINDS = ["categorical", "masked", "normal", "tanh-normal", "mixed"]
every_loss = pytest.mark.parametrize("name", NAMES)


def build(name, actor, critic, **options):
    if name == "GRPOLoss":
        return GRPOLoss(actor, kl_to_ref_coeff=0.1, **options)
    return getattr(rl_objectives, name)(actor, critic, **{"clip_value": 0.1, **options})


def seeded(loss, td):
    torch.manual_seed(1)
    return loss(td)


@pytest.mark.parametrize("advantage", [1.0, -1.0])
def test_clip_fraction_is_the_share_of_ratios_out_of_range(advantage):
    out = ClipPPOLoss(Dial())(dialled(ratio=[1, 1, 1.5, 0.5], advantage=advantage))
    assert out["clip_fraction"] == 0.5
    expected = -(1 + 1 + 1.2 + 0.5) / 4 if advantage > 0 else (1 + 1 + 1.5 + 0.8) / 4
    assert out["loss_objective"].item() == pytest.approx(expected)
    assert out["ESS"].item() == pytest.approx(4**2 / 4.5 / 4)
    assert out["kl_approx"].item() == pytest.approx(-math.log(0.75) / 4)


@pytest.mark.parametrize("name", ["PPOLoss", "ClipPPOLoss", "A2CLoss", "ReinforceLoss"])
def test_value_clipping(name):
    td = dialled(value=[0.1, 0.7, 0.3, 0], target=[1, 1, 1, 1], state_value=[0.0, 1, 0, 0])
    out = build(name, Dial(), Dial(), clip_value=0.2, loss_critic_type="l2")(td)
    assert out["value_clip_fraction"] == 0.5
    assert out["loss_critic"].item() == pytest.approx((0.9**2 + 0.3**2 + 0.8**2 + 1) / 4)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        *((name, key) for name in NAMES for key in ("advantage", "mask")),
        *((name, key) for name in NAMES[:-1] for key in ("value_target", "state_value")),
        *((name, "action_log_prob") for name in NAMES[:3]),
        ("GRPOLoss", "ref_log_prob"),
    ],
)
def test_nothing_broadcasts(name, key):
    actor, critic = our_networks("normal")
    td = minibatch(actor, critic, 4, 4).set("mask", torch.ones(4, 4, 1, dtype=torch.bool))
    td[key] = td[key][..., 0] if td[key].ndim == 3 else td[key][..., None]
    with pytest.raises(UsageError, match=rf"'{key}' has shape \[4, 4(, 1)?\], expected \[4, 4"):
        build(name, actor, critic)(td)


def test_a_critic_with_no_last_axis_is_named():
    critic = Dial()
    critic.forward = lambda td: td.set("state_value", td["observation"][:, 1])
    with pytest.raises(UsageError, match=r"'state_value' has shape \[2\], expected \[2, 1\]"):
        PPOLoss(Dial(), critic)(dialled(value=[1, 2]))


@pytest.mark.parametrize(("mask", "expected"), [([True, False], 1), ([False, False], 0)])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_masked_step_counts_for_nothing(mask, expected, reduction):
    td = dialled(advantage=[-1, -100], target=[1, 100], mask=mask)
    td["observation"][1] = torch.nan
    loss = ClipPPOLoss(Dial(), Dial(), loss_critic_type="l1", reduction=reduction)
    out = loss(td)
    assert out["loss_objective"] == out["loss_critic"] == out["count"] == expected
    assert all(x.isfinite().all() for x in [*out.values(), *gradients(out, loss)])


@every_loss
def test_policy_terms_skip_what_the_policy_did_not_decide_and_the_critic_does_not(name):
    actor, critic = our_networks("categorical")
    loss = build(name, actor, critic, normalize_advantage=True, entropy_bonus=True)
    loss.kl_to_ref_coeff = 0.1
    td = minibatch(actor, critic, 12, 3)
    acted = (torch.arange(36) % 4 > 0).view(12, 3, 1)
    whole, masked = loss(td), loss(td.copy().set("mask", acted))
    td["action_log_prob"][~acted[..., 0]] = torch.nan
    out = loss(td.set("acted", acted))
    assert {"loss_objective", "loss_entropy", "loss_kl_to_ref"} <= set(out.keys())
    for key, value in out.items():
        of_critic = key in ("loss_critic", "explained_variance", "value_clip_fraction")
        assert_close(value, (whole if of_critic else masked)[key])
    assert out["count"] == 27


@every_loss
@pytest.mark.parametrize("networks", [our_networks, torchrl_networks])
@pytest.mark.parametrize("kind", ["categorical", "masked", "normal", "mixed"])
def test_masking_equals_dropping_whatever_the_masked_steps_hold(name, networks, kind):
    actor, critic = networks(kind)
    loss = build(name, actor, critic, normalize_advantage=True, entropy_bonus=kind != "mixed")
    td = minibatch(actor, critic, 12, 3, masked_actions=kind == "masked")
    real = torch.arange(12) % 3 > 0
    expected = loss(td[real])
    for value in td.values(True, True):
        value[~real] = {torch.bool: False, torch.int64: -100}.get(value.dtype, torch.nan)
    out = loss(td.set("mask", real.view(12, 1, 1).expand(12, 3, 1)))
    assert set(out.keys()) == set(expected.keys())
    assert_allclose_td(out, expected, atol=1e-5, rtol=1e-5)
    assert_close(gradients(out, loss), gradients(expected, loss), atol=1e-5, rtol=1e-5)


@every_loss
@pytest.mark.parametrize("kind", KINDS)
def test_the_contract(name, kind):
    actor, critic = our_networks(kind, shared=[8])
    loss, td = (
        build(name, actor, critic),
        minibatch(actor, critic, 6, 2, masked_actions=kind == "masked"),
    )
    before = td.clone()
    out = seeded(loss, td.lock_())
    assert isinstance(loss, Loss)
    assert set(td.keys(True)) == set(before.keys(True))
    assert (td == before).all()
    assert out["count"] == 12
    assert all(x.ndim == 0 and x.requires_grad == k.startswith("loss_") for k, x in out.items())
    assert (seeded(loss, td.select(*loss.in_keys, strict=False)) == out).all()


def test_a_shared_trunk_runs_once():
    actor, critic = our_networks("normal", shared=[8])
    td, calls = minibatch(actor, critic, 6), []
    expected = (critic(td.copy())["state_value"] - td["value_target"]).abs().mean()
    critic.encoder.register_forward_hook(lambda *_: calls.append(1))
    assert_close(ClipPPOLoss(actor, critic, loss_critic_type="l1")(td)["loss_critic"], expected)
    assert len(calls) == 1


@pytest.mark.parametrize("change", ["subclass", "hook", "network"])
def test_a_changed_critic_is_what_trains_beside_a_shared_trunk(change):
    class Raised(Critic):
        def forward(self, td):
            return td.set("state_value", super().forward(td)["state_value"] + 100)

    actor, critic = our_networks("normal", shared=[8])
    td = minibatch(actor, critic, 6)
    if change == "subclass":
        critic = Raised(critic.encoder, critic.network)
    elif change == "hook":
        critic.register_forward_hook(
            lambda _, __, out: out.set("state_value", out["state_value"] + 9)
        )
    else:
        critic.network = torch.nn.Linear(8, 1)
    td["value_target"] = critic(td.copy())["state_value"].detach()
    assert ClipPPOLoss(actor, critic)(td)["loss_critic"] == 0


def test_a_kl_penalty_names_the_override_that_is_missing():
    class Laplace(ActorCritic):
        def get_dist(self, td):
            normal = super().get_dist(td)
            return torch.distributions.Independent(
                torch.distributions.Laplace(normal.loc, normal.scale), 1
            )

    module = Laplace(Composite(observation=Unbounded(3)), Unbounded(2))
    td = module(TensorDict(observation=torch.randn(4, 3), advantage=torch.ones(4, 1), batch_size=4))
    with pytest.raises(UsageError, match="override build_dist_from_params"):
        KLPENPPOLoss(module.actor_network)(td.detach())


@given(st.integers(1, 20), st.floats(0.05, 1), st.floats(0.05, 3))
def test_the_clipped_surrogate_equals_a_loop(size, below, above):
    ratio, advantage = torch.randn(size).exp().tolist(), torch.randn(size).tolist()
    out = ClipPPOLoss(Dial(), clip_epsilon=(below, above))(
        dialled(ratio=ratio, advantage=advantage)
    )
    gains = [
        min(r * a, min(max(r, 1 - below), 1 + above) * a)
        for r, a in zip(ratio, advantage, strict=True)
    ]
    outside = [not 1 - below <= r <= 1 + above for r in ratio]
    assert out["loss_objective"].item() == pytest.approx(-sum(gains) / size, abs=1e-5)
    assert out["clip_fraction"].item() == pytest.approx(sum(outside) / size)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_ratio_that_overflows_is_clipped_with_no_nan(reduction):
    td = dialled(ratio=[1], advantage=[1]).set("action_log_prob", torch.tensor([-1000.0]))
    loss = ClipPPOLoss(Dial(), entropy_bonus=False, reduction=reduction)
    out = loss(td)
    assert (out["loss_objective"].item(), *gradients(out, loss)) == (pytest.approx(-1.2), 0)


@every_loss
def test_a_minibatch_of_one_normalises_to_a_finite_loss(name):
    actor, critic = our_networks("categorical")
    loss = build(name, actor, critic, normalize_advantage=True)
    for td in minibatch(actor, critic, 65, 1).split(64):
        assert all(value.isfinite() for value in loss(td).values())


def test_agents_of_unlike_scale_normalise_alike():
    options = {"normalize_advantage": True, "normalize_advantage_exclude_dims": (-2,)}
    out = PPOLoss(Dial(), reduction="none", **options)(dialled(advantage=[[1, 100], [3, 300]]))
    assert_close(out["loss_objective"], torch.tensor([[1.0, 1.0], [-1.0, -1.0]]) / math.sqrt(2))


def one_gaussian(loc, scale, distribution):
    module = ActorCritic(
        Composite(observation=Unbounded(1)),
        Bounded(-1, 1, 1),
        hidden=[],
        distribution=distribution,
        log_std_init=math.log(scale),
    )
    mean = module.actor_network.network[0].bias.data.fill_(loc)
    with torch.no_grad():
        td = module(TensorDict(observation=torch.zeros(50, 1), batch_size=[50])).clone()
    return module, mean, td


def test_the_kl_penalty_and_its_adaptation():
    module, mean, td = one_gaussian(0, 1, "normal")
    mean += 1
    loss = KLPENPPOLoss(module)
    for _ in range(2):
        out = loss(td.set("advantage", torch.zeros(50, 1)))
        assert (out["loss_objective"], out["kl"], loss.beta) == (0.5, 0.5, 1)
    for kl, beta in ((0.5, 2), (0.01, 2), (0.001, 1), (0.001, 0.5)):
        loss.after_batch({"kl": kl})
        assert loss.state_dict()["beta"] == beta


def test_a_saturated_tanh_normal_keeps_its_ratio():
    module, mean, td = one_gaussian(20, 0.1, "tanh-normal")
    assert (td["action"] == 1).all()
    loss = PPOLoss(module, reduction="none")
    out = loss(td.set("advantage", -torch.ones(50, 1)))
    assert_close(out["loss_objective"], torch.ones(50))
    assert all(x.isfinite().all() for x in gradients(out, loss))
    mean += 0.01
    old, new = (torch.distributions.Normal(x, 0.1).log_prob(td["pre_tanh"]) for x in (20, 20.01))
    assert_close(loss(td)["loss_objective"], (new - old).exp()[:, 0], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("aggregation", "loss", "count"), [("token_mean", 0.5, 4), ("prompt_mean", 0, 2)]
)
def test_token_and_sequence_means(aggregation, loss, count):
    td = dialled(ratio=[[1] * 3] * 2, mask=[[True, False, False], [True] * 3])
    td["advantage"] = torch.tensor([1.0, -1.0]).view(2, 1, 1)
    out = GRPOLoss(Dial(), aggregation=aggregation)(td)
    assert (out["loss_objective"], out["count"]) == (loss, count)


def test_sequence_level_ratios_follow_the_gspo_paper():
    ratio, real = [[0.6, 2.0, 9.0], [1.5, 1.5, 1.5]], [[True, True, False], [True] * 3]
    options = {"aggregation": "prompt_mean", "importance_sampling_level": "sequence"}
    loss = GRPOLoss(Dial(), entropy_bonus=False, **options)
    out = loss(dialled(ratio=ratio, advantage=[[2], [1]], mask=real))
    gain = torch.ones((), requires_grad=True)
    expected = -(2 * (0.6 * 2.0) ** (gain / 2) + 1.2) / 2
    assert_close(out["loss_objective"], expected)
    assert_close(gradients(out, loss), torch.autograd.grad(expected, gain))
    assert out["clip_fraction"].item() == pytest.approx(3 / 5)


def test_the_kl_to_a_reference():
    td = dialled(ratio=[[1, 1]]).set("ref_log_prob", torch.tensor([[0, math.log(2)]]))
    out = GRPOLoss(Dial(), kl_to_ref_coeff=0.1)(td)
    assert out["kl_to_ref"].item() == pytest.approx((2 - 1 - math.log(2)) / 2)
    assert_close(out["loss_kl_to_ref"], out["kl_to_ref"] / 10)


def test_explained_variance():
    out = A2CLoss(Dial(), Dial())(dialled(value=[10, 11, 12], target=[0, 2, 4]))
    assert out["explained_variance"].item() == pytest.approx(0.75)


@every_loss
def test_keys_can_be_remapped(name):
    actor, critic = our_networks("normal")
    td = minibatch(actor, critic, 5, 2).set("mask", torch.rand(5, 2, 1) < 0.7)
    expected = build(name, actor, critic)(td)
    keys = {"sample_log_prob": "action_log_prob"}
    keys |= {key: key for key in ("action", "advantage", "value_target", "mask", "ref_log_prob")}
    for key in keys.values():
        td["red", "my", key] = td.pop(key)
    loss = build(name, actor, critic).set_keys(**{k: ("red", "my", v) for k, v in keys.items()})
    assert (loss(td) == expected).all()


@pytest.mark.parametrize(
    ("name", "kind"),
    few([*itertools.product(NAMES, KINDS)], *zip(NAMES, itertools.cycle(KINDS))),
)
def test_losses_compile_whole(name, kind):
    torch.compiler.reset()
    actor, critic = our_networks(kind, shared=[8] * (kind == "normal"))
    td = minibatch(actor, critic, 6, 3, masked_actions=kind == "masked")
    if kind != "normal":
        td["mask"] = torch.rand(6, 3, 1) < 0.7
    loss = build(name, actor, critic, normalize_advantage=True)
    backend = "inductor" if (name, kind) == ("ClipPPOLoss", "masked") else "aot_eager"
    out = seeded(torch.compile(loss, fullgraph=True, backend=backend), td)
    expected = seeded(loss, td)
    assert_close(out.to_dict(), expected.to_dict(), atol=1e-5, rtol=1e-4)
    assert_close(gradients(out, loss), gradients(expected, loss), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", ["categorical", "tanh-normal"])
def test_a_loss_compiles_whole_around_torchrls_actor(kind):
    torch.compiler.reset()
    actor, critic = torchrl_networks(kind)
    loss, td = ClipPPOLoss(actor, critic), minibatch(actor, critic, 6)
    out = seeded(torch.compile(loss, fullgraph=True, backend="aot_eager"), td)
    assert_close(out.to_dict(), seeded(loss, td).to_dict(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clip_epsilon": -0.2}, "clip_epsilon = -0.2: should be greater than 0"),
        ({"entropy_coef": 0.1}, "Did you mean 'entropy_coeff'?"),
        ({"clip_epsilom": 0.1}, "Did you mean 'clip_epsilon'?"),
        ({"clip_epsilon": (0.1, 0.2), "clip_value": True}, "clip_value must be a number"),
        ({"keys": {"advantages": "a"}}, "Did you mean 'advantage'?"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(UsageError, match=message):
        ClipPPOLoss(Dial(), **options)


def test_a_batch_with_no_advantage():
    with pytest.raises(UsageError, match="run an estimator such as GAE on it first"):
        ClipPPOLoss(Dial())(dialled(ratio=[1]).exclude("advantage"))


def test_an_entropy_of_the_wrong_shape_is_named():
    class PerDimension(Dial):
        def get_dist(self, td):
            dist = super().get_dist(td)
            dist.entropy = lambda: torch.ones(2, 3)
            return dist

    with pytest.raises(UsageError, match=r"the entropy has shape \[2, 3\], expected \[2\]"):
        ClipPPOLoss(PerDimension())(dialled(ratio=[1, 1]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keys": {"mask": "msk"}}, "no entry 'msk'"),
        ({"normalize_advantage": True, "normalize_advantage_exclude_dims": [-2]}, "not all"),
    ],
)
def test_options_that_would_silently_do_nothing(options, message):
    with pytest.raises(UsageError, match=message):
        ClipPPOLoss(Dial(), **options)(dialled(ratio=[1, 1]))


def test_a_dead_agent_is_blanked_but_not_a_state_of_the_same_size():
    td = TensorDict(state=torch.ones(1, 3, 3), observation=torch.ones(1, 3), batch_size=[1])
    inputs = blank_inputs(td, ["state", "observation"], torch.tensor([[True, False, True]]))
    assert inputs["state"].all()
    assert inputs["observation"].tolist() == [[1, 0, 1]]
