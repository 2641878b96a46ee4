"""Sampling against transformers, one chain at a time."""

import itertools
import logging
import re

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from llm_models import (
    CONFIGS,
    HYBRID,
    plain_log_prob,
    plain_log_probs,
    tiny_lm,
    tiny_model,
    word_tokenizer,
)
from tensordict import TensorDict
from tensordict.nn import InteractionType, set_interaction_type

from rl_core import UsageError
from rl_envs_llm import CausalLM, CompletionCollector, PromptEnv, beam_search
from rl_envs_llm._chains.token_chains import unpad
from rl_envs_llm._finetune.collector import BranchingCollector
from rl_envs_llm._model import fixed_step, probe
from rl_objectives import GRPOLoss


def collect(lm, **options):
    prompts = ["a b c d e f g", "c", "d a"]
    env = PromptEnv(
        lm,
        prompts=prompts,
        reward=lambda completion_ids: len(completion_ids),
        num_envs=3,
        max_new_tokens=9,
        holdout=0,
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


def prefixes(batch):
    """Those that the model must compute: all but each whole chain."""
    prompts = unpad(batch["observation"], batch["attention_mask"])
    chains = map(list.__add__, prompts, unpad(batch["action"], batch["mask"][..., 0]))
    return [tuple(chain[:n]) for chain in chains for n in range(1, len(chain))]


@pytest.mark.parametrize("kind", ["gpt2", "sliding", *HYBRID])
def test_sampling_computes_each_distinct_prefix_once(kind):
    lm = tiny_lm(kind)
    prompts = [f"a b c d e {x} {y} j" for x in "ab" for y in "cde"]
    env = PromptEnv(lm, prompts=prompts, reward=lambda: 0, num_envs=6, max_new_tokens=5, holdout=0)
    collector = CompletionCollector(env, lm)
    distinct = len(set(prefixes(next(iter(collector)))))
    assert collector.metrics["tokens_computed_sampling"] == distinct
    assert collector.metrics["tokens_distinct"] == distinct


def test_without_sharing_it_computes_every_token_and_samples_the_same():
    shared, plain = tiny_lm(), tiny_lm(share_prompts=False)
    batch = check_collected(plain)
    assert plain.backbone.tokens_computed == len(prefixes(batch))
    assert (batch["action"] == collect(shared)["action"]).all()


def test_micro_batches_sample_the_same_and_still_share_their_prompts():
    whole, cut = tiny_lm(), tiny_lm()
    batch = collect(cut, micro_batch_size=1)
    assert (batch["action"] == collect(whole)["action"]).all()
    # Each row computes its prompt's last token, for the logits.
    assert cut.backbone.tokens_computed == (6 + 0 + 1) + batch["mask"].sum()


REQUESTS = st.lists(
    st.tuples(
        st.lists(st.lists(st.integers(2, 3), min_size=1, max_size=7), min_size=1, max_size=4),
        st.lists(st.lists(st.tuples(st.integers(0, 3), st.integers(2, 3)), min_size=1), max_size=3),
        st.booleans(),
    ),
    max_size=5,
)


class Uncaptured:
    """Stands in for a GPU's recorder, so that a CPU computes the steps of fixed shapes."""

    recorded = 0

    def record(self, step, precision):
        self.recorded += 1
        return step


@pytest.mark.parametrize(
    ("kind", "fixed"),
    [*[(x, False) for x in ("soft-capped", *HYBRID)], ("soft-capped", True), ("gpt2", True)],
)
def test_the_decoder_is_right_in_any_order_of_requests_with_a_small_cache(kind, fixed, monkeypatch):
    lm, recorder = tiny_lm(kind), Uncaptured()
    if fixed:
        assert probe.sharing(lm.backbone, "sampling") == "packed"
        monkeypatch.setattr("rl_envs_llm._model.fixed_step.recorder_of", lambda *_: recorder)
        for name, steps in {"PLAIN_STEPS": 1, "FEWEST_REPLAYS": 1, "MOST_REPLAYS": 2}.items():
            monkeypatch.setattr(f"rl_envs_llm._model.decoder._{name}", steps)
        monkeypatch.setattr(torch.Tensor, "new_empty", lambda x, *n: x.new_full(n, torch.nan))

    def check(output, chains):
        plain = [lm.model(torch.tensor([x]), use_cache=False).logits[0, -1] for x in chains]
        torch.testing.assert_close(output.logits, torch.stack(plain), atol=1e-4, rtol=0)

    @settings(max_examples=12, deadline=None)
    @given(REQUESTS, st.sampled_from([2, None]))
    def run(requests, budget):
        decoder = probe.make_decoder(lm.backbone, max_bytes=1, budget=budget)
        for chains, steps, remember in requests:
            decoder.cache.capacity = max(
                decoder.cache.capacity, len(chains) * (max(map(len, chains)) + len(steps))
            )
            check(decoder.start(chains, len(steps), remember=remember), chains)
            for step in (step[: len(chains)] for step in steps):
                rows, tokens = [row % len(chains) for row, _ in step], [x for _, x in step]
                chains = [[*chains[row], x] for row, x in zip(rows, tokens, strict=True)]
                check(decoder.advance(rows, tokens), chains)

    run()
    assert bool(recorder.recorded) == fixed


def ignore_positions(model, args, kwargs):
    return args, {key: value for key, value in kwargs.items() if key != "position_ids"}


def refuse_cache(model, args, kwargs):
    if kwargs.get("cache") is not None:
        raise NotImplementedError("no cache here")


def continue_by_one_token_only(model, args, kwargs):
    cache = kwargs.get("cache")
    if kwargs["input_ids"].shape[1] > 1 and cache is not None and cache.get_seq_length():
        raise NotImplementedError("one at a time")
    if kwargs["attention_mask"].ndim > 2:
        raise NotImplementedError("one at a time")


@pytest.mark.parametrize(
    ("flaw", "said"),
    [
        (ignore_positions, "logits differ.*each token computes"),
        (refuse_cache, "no cache here.*each token computes"),
        (continue_by_one_token_only, "one at a time.*each completion computes"),
    ],
)
def test_a_model_that_cannot_share_says_so_once_and_samples_exactly(flaw, said, caplog):
    model = tiny_model()
    hook = model.register_forward_pre_hook(flaw, with_kwargs=True)
    lm = CausalLM(model, tokenizer=word_tokenizer())
    with caplog.at_level(logging.WARNING, "rl_envs_llm"):
        batch, found = collect(lm), beam_search(lm, "a b").chains
    (record,) = caplog.records
    assert re.search(f"cannot share prefixes in sampling.*{said}", record.message)
    hook.remove()
    wanted = check_collected(tiny_lm())
    torch.testing.assert_close(
        batch["action_log_prob"], wanted["action_log_prob"], atol=1e-4, rtol=0
    )
    assert [x.tokens for x in found] == [x.tokens for x in beam_search(tiny_lm(), "a b").chains]


@pytest.mark.parametrize("options", [{"top_k": 3}, {"top_p": 0.6}, {"top_k": 4, "top_p": 0.7}])
def test_top_k_and_top_p_keep_what_transformers_keeps(options):
    lm = tiny_lm(temperature=2.0, **options)
    env = PromptEnv(lm, prompts=["a"], reward=lambda: 0, num_envs=1, max_new_tokens=1)
    batch = next(iter(CompletionCollector(env, lm, samples=4000)))
    scores = plain_log_probs(lm.model, [2], [0], 2.0)
    scores = transformers.TopKLogitsWarper(options.get("top_k", 12))(None, scores)
    scores = transformers.TopPLogitsWarper(options.get("top_p", 1.0))(None, scores)
    expected, counts = 4000 * scores[0].softmax(0), batch["action"].flatten().bincount(minlength=12)
    assert 1 < (expected > 0).sum() < 12
    assert ((counts > 0) == (expected > 0)).all()
    assert ((counts - expected) ** 2 / expected).nansum() < 31.3
    torch.testing.assert_close(batch["action_log_prob"], scores[0].log_softmax(0)[batch["action"]])


@pytest.mark.parametrize("options", [{"top_k": 3}, {"top_p": 0.6, "token_budget": 5}])
def test_the_gradient_is_that_of_the_truncated_policy_that_sampled(options):
    lm = tiny_lm("llama", temperature=2.0, **options)
    batch, wanted, weights = collect(lm), 0, list(lm.model.parameters())
    advantage = torch.randn(24, generator=torch.Generator().manual_seed(0))
    prompts = unpad(batch["observation"], batch["attention_mask"])
    for row, tokens in enumerate(unpad(batch["action"], batch["mask"][..., 0])):
        scores = plain_log_probs(lm.model, prompts[row], tokens, 2.0)
        scores = transformers.TopKLogitsWarper(options.get("top_k", 12))(None, scores)
        scores = transformers.TopPLogitsWarper(options.get("top_p", 1.0))(None, scores)
        wanted -= advantage[row] * scores.log_softmax(1)[range(len(tokens)), tokens].sum()
    out = GRPOLoss(lm, entropy_coeff=0)(batch.set("advantage", advantage.view(24, 1, 1)))
    assert out["kl"] < 1e-9
    torch.testing.assert_close(
        torch.autograd.grad(out["loss_objective"], weights),
        torch.autograd.grad(wanted / out["count"], weights),
        atol=1e-5,
        rtol=0,
    )
    lm.model.load_state_dict(tiny_model("llama", seed=1).state_dict())  # other tokens are likeliest
    assert lm.get_dist(batch).log_prob(batch["action"]).isfinite().all()


def test_sampling_keeps_its_cache_when_products_are_rounded():
    lm = CausalLM(tiny_model("llama", hidden_size=256), tokenizer=word_tokenizer())
    calls = itertools.count()

    def round_as_tf32_would(_, __, output):
        generator = torch.Generator().manual_seed(next(calls))
        return output * (1 + 2**-11 * torch.randn(output.shape, generator=generator))

    lm.model.model.layers[0].mlp.down_proj.register_forward_hook(round_as_tf32_would)
    assert probe.sharing(lm.backbone, "sampling") is None
    lm.backbone.sharing.clear()
    torch.set_float32_matmul_precision("high")
    try:
        assert probe.sharing(lm.backbone, "sampling") == "packed"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_branches_are_equal_until_they_fork_and_cost_their_start_once():
    lm = tiny_lm(temperature=5.0)
    lm.eos_token_ids = []
    env = PromptEnv(lm, prompts=["a b"], reward=lambda: 0, num_envs=1, max_new_tokens=12)
    collector = BranchingCollector(env, lm, samples=8, branch_at=[4, 8])
    action = next(iter(collector))["action"]
    assert [len(action[:, :end].unique(dim=0)) for end in (4, 8, 12)] == [2, 4, 8]
    assert (action[:4, :4] == action[0, :4]).all()
    assert collector.metrics["tokens_computed_sampling"] <= 2 + 2 * 4 + 4 * 4 + 8 * 3
    for options, message in (({"samples": 6}, "8, 12 and so on"), ({"branch_at": [12]}, "most 12")):
        with pytest.raises(UsageError, match=message):
            BranchingCollector(env, lm, **{"branch_at": [4, 8], **options})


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
    assert lm.backbone.tokens_computed == 2 * (5 + 19)
    lm.model.load_state_dict(tiny_model("sliding", seed=1).state_dict())
    act(tokens)


def test_no_step_is_replayed_while_a_hook_is_on_every_module(monkeypatch):
    backbone = tiny_lm("gpt2").backbone
    monkeypatch.setattr(type(backbone), "device", torch.device("cuda"), raising=False)
    monkeypatch.setattr(fixed_step, "_waits", lambda *_: False)
    monkeypatch.setattr(fixed_step, "Recorder", lambda _: "a recorder")
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert fixed_step.recorder_of(backbone, None) is None
    assert fixed_step.recorder_of(backbone, None) == "a recorder"
