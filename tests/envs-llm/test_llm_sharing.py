"""The shared passes against transformers, one chain at a time."""

import logging

import pytest
import torch
from llm_models import (
    CONFIGS,
    distilgpt2,
    plain_log_prob,
    plain_log_probs,
    tiny_lm,
    tiny_model,
    word_tokenizer,
)
from tensordict import TensorDict
from tensordict.nn import InteractionType, set_interaction_type

from rl_envs_llm import CausalLM, CompletionCollector, PromptEnv, beam_search
from rl_envs_llm._env.token_chains import pad_left, unpad
from rl_objectives import GRPOLoss

PROMPTS = [[3, 4, 5, 6, 7, 8, 9], [2], [3, 4, 5, 6, 7, 8, 9], [5, 0, 2], [2], [2]]
COMPLETIONS = [[4, 4, 2, 9, 3, 7], [0], [5, 0], [6, 2, 3, 0], [7, 8, 9, 10, 11, 2], [3, 3, 0]]
ATTENTION = [kind for kind in CONFIGS if kind != "convolution"]


def make_batch(prompts, completions):
    tokens, mask = pad_left(prompts)
    action = torch.nn.utils.rnn.pad_sequence([torch.tensor(x) for x in completions], True)
    length = torch.tensor([len(x) for x in completions])
    entries = {"observation": tokens, "attention_mask": mask, "completion_length": length}
    return TensorDict({**entries, "action": action}, [len(prompts)])


def compare_with_transformers(lm, completions=COMPLETIONS):
    """Returns how many tokens the model computed."""
    td, weights = make_batch(PROMPTS, completions), list(lm.model.parameters())
    lm.get_dist(td)  # the first call checks the model
    before = lm._backbone.tokens_computed
    dist = lm.get_dist(td)
    real = torch.arange(td["action"].shape[1]) < td["completion_length"].unsqueeze(1)
    ours = torch.stack([dist.log_prob(td["action"])[real], dist.entropy()[real]])
    pairs = zip(PROMPTS, completions, strict=True)
    every = torch.cat([plain_log_probs(lm.model, *pair, lm.temperature) for pair in pairs])
    chosen = every.gather(1, td["action"][real].unsqueeze(1)).squeeze(1)
    plain = torch.stack([chosen, -(every.exp() * every).sum(1)])
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=0)
    advantage = torch.randn(ours.shape, generator=torch.Generator().manual_seed(0))
    gradients = [torch.autograd.grad((x * advantage).mean(), weights) for x in (ours, plain)]
    assert max(x.abs().max() for x in gradients[1]) > 1e-2
    for found, wanted in zip(*gradients, strict=True):
        assert (found - wanted).abs().max() < 1e-4
    return lm._backbone.tokens_computed - before


@pytest.mark.parametrize("kind", ATTENTION)
def test_shared_log_probs_and_gradients_are_the_plain_ones(kind):
    assert compare_with_transformers(tiny_lm(kind, temperature=0.7).train()) == 3 * 7 + 6 * 5


def test_so_they_are_on_distilgpt2():
    assert compare_with_transformers(distilgpt2()) == 3 * 7 + 6 * 5


def test_so_they_are_for_one_token_and_without_sharing():
    assert compare_with_transformers(tiny_lm(), [x[:1] for x in COMPLETIONS]) == 3 * 7
    assert compare_with_transformers(tiny_lm(share_prompts=False)) == 6 * 12


def test_a_convolution_model_is_exact_by_one_path_or_the_other():
    compare_with_transformers(tiny_lm("convolution"))


def ignore_positions(model, args, kwargs):
    return args, {key: value for key, value in kwargs.items() if key != "position_ids"}


def detach_cache(model, args, kwargs):
    for layer in getattr(kwargs.get("cache"), "layers", ()):
        layer.keys, layer.values = layer.keys.detach(), layer.values.detach()


def refuse_cache(model, args, kwargs):
    if kwargs.get("cache") is not None:
        raise NotImplementedError("no cache here")


@pytest.mark.parametrize(
    ("flaw", "reason"),
    [
        (ignore_positions, "logits differ"),
        (detach_cache, "gradients differ"),
        (refuse_cache, "no cache here"),
    ],
)
def test_a_model_that_cannot_share_says_so_once_and_stays_exact(flaw, reason, caplog):
    model = tiny_model()
    model.register_forward_pre_hook(flaw, with_kwargs=True)
    lm = CausalLM(model, tokenizer=word_tokenizer())
    with caplog.at_level(logging.WARNING, "rl_envs_llm"):
        assert compare_with_transformers(lm) == 6 * 12
    (record,) = caplog.records
    assert "cannot share prefixes in training" in record.message
    assert reason in record.message
    check_collected(lm)
    found, wanted = (beam_search(x, "a b").chains for x in (lm, tiny_lm()))
    assert [x.tokens for x in found] == [x.tokens for x in wanted]


def collect(lm, **options):
    prompts = ["a b c d e f g", "c", "d a"]
    env = PromptEnv(
        lm,
        prompts=prompts,
        reward=lambda completion_ids: len(completion_ids),
        num_envs=3,
        max_new_tokens=9,
    )
    return next(iter(CompletionCollector(env, lm, **{"samples": 8, **options})))


def check_collected(lm, **options):
    batch = collect(lm, **options)
    real = batch["mask"][..., 0]
    prompts = unpad(batch["observation"], batch["attention_mask"])
    for row, completion in enumerate(unpad(batch["action"], real)):
        plain = plain_log_prob(lm.model, prompts[row], completion, lm.temperature)
        torch.testing.assert_close(
            batch["action_log_prob"][row][real[row]], plain, atol=1e-4, rtol=0
        )
        assert 0 not in completion[:-1]
        assert batch["next", "terminated"][row].sum() == (completion[-1] == 0)
        assert batch["next", "truncated"][row].sum() == (
            completion[-1] != 0 and len(completion) == 9
        )
        assert batch["next", "reward"][row, len(completion) - 1] == len(completion)
    assert batch["next", "done"].sum() == len(batch)
    assert batch["next", "reward"].sum() == real.sum()
    return batch


@pytest.mark.parametrize("kind", CONFIGS)
def test_sampling_at_a_temperature_gives_ratio_one_in_training(kind):
    lm = tiny_lm(kind, temperature=0.7).train()
    batch = check_collected(lm, micro_batch_size=20)
    assert len(batch["completion_length"].unique()) > 1
    assert batch["group_id"].tolist() == [0] * 8 + [1] * 8 + [2] * 8
    out = GRPOLoss(lm)(batch.set("advantage", torch.ones(24, 1, 1)))
    assert out["loss_objective"].item() == pytest.approx(-1, abs=1e-5)
    assert out["kl"] < 1e-9


def test_sampling_computes_each_prompt_once():
    counts = []
    for share in (True, False):
        lm = tiny_lm(share_prompts=share)
        collect(lm)
        counts.append(lm._backbone.tokens_computed)
    assert counts[1] - counts[0] == (24 - 3) * 7


def test_samples_follow_the_models_distribution():
    lm = tiny_lm(temperature=2.0)
    env = PromptEnv(lm, prompts=["a"], reward=lambda: 0, num_envs=1, max_new_tokens=1)
    batch = next(iter(CompletionCollector(env, lm, samples=4000)))
    expected = 4000 * plain_log_probs(lm.model, [2], [0], 2.0)[0].exp()
    counts = batch["action"].flatten().bincount(minlength=12)
    assert ((counts - expected) ** 2 / expected).sum() < 31.3  # chi-squared's 99.9% point


def test_stored_values_are_those_that_training_computes():
    lm = tiny_lm()
    torch.nn.init.normal_(lm.value_head.weight)
    batch = collect(lm)
    inputs = batch.exclude("state_value")
    lm.get_dist(inputs)
    torch.testing.assert_close(inputs["state_value"], batch["state_value"], atol=1e-4, rtol=0)
    torch.testing.assert_close(batch["next", "state_value"][:, :-1], batch["state_value"][:, 1:])
    assert not batch["next", "state_value"][batch["next", "done"]].any()


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}])
def test_the_reference_stays_as_the_model_began(options):
    lm, original = tiny_lm(**options), tiny_model()
    env = PromptEnv(lm, prompts=["a b"], reward=lambda: 0, num_envs=1, max_new_tokens=1)
    keys = set(lm.state_dict())
    collector = CompletionCollector(env, lm, loss=GRPOLoss(lm, kl_to_ref_coeff=0.1))
    trainable = [x for x in lm.parameters() if x.requires_grad]
    for parameter in trainable:
        torch.nn.init.normal_(parameter, std=0.3)
    batch = next(iter(collector))
    wanted = plain_log_probs(original, [2, 3], [0])[0][batch["action"]]
    torch.testing.assert_close(batch["ref_log_prob"], wanted)
    assert not torch.allclose(batch["action_log_prob"], wanted, atol=0.01)
    assert set(lm.state_dict()) == keys
    assert [id(x) for x in lm.parameters() if x.requires_grad] == list(map(id, trainable))


def test_stepping_costs_one_token_and_follows_new_weights():
    lm, tokens = tiny_lm("sliding"), torch.tensor([[2, 3, 4, 5, 6], [7, 7, 7, 7, 8]])

    def act(tokens):
        with set_interaction_type(InteractionType.DETERMINISTIC):
            td = lm(TensorDict(observation=tokens, batch_size=[2]))
        wanted = lm.model(tokens).logits[:, -1].log_softmax(-1).max(1)
        torch.testing.assert_close(td["action_log_prob"], wanted.values)
        return torch.cat([tokens, td["action"]], 1)

    for _ in range(20):
        tokens = act(tokens)
    assert lm._backbone.tokens_computed == 1 + 2 * (5 + 19)  # one shows the cache its shapes
    lm.model.load_state_dict(tiny_model("sliding", seed=1).state_dict())
    act(tokens)


def test_what_the_backward_pass_keeps_grows_with_the_length():
    lm = CausalLM(tiny_model("llama", max_position_embeddings=999), tokenizer=word_tokenizer())

    def kept(scale):
        td, sizes = make_batch([[2] * 24 * scale] * 4, [[3] * 4 * scale] * 4), {}

        def note(x):
            sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        lm.get_dist(td)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            dist = lm.get_dist(td)
        assert dist.entropy().requires_grad
        return sum(sizes.values()) - sum(x.nbytes for x in lm.parameters())

    assert kept(10) < 13 * kept(1)
