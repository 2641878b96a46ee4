"""The update over the tree against transformers, one chain at a time."""

import logging
import random
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from llm_forests import make_batch, random_forest
from llm_models import (
    CONFIGS,
    DISTILGPT2,
    HYBRID,
    plain_log_probs,
    tiny_lm,
    tiny_model,
    word_tokenizer,
)
from thorough import few

from rl_core import UsageError
from rl_envs_llm import CausalLM, CompletionCollector, PromptEnv
from rl_envs_llm._model.tree import Tree
from rl_objectives import CISPOLoss, GRPOLoss


def distinct(rows):
    chains = [prompt + completion for prompt, completion, _ in rows]
    return len({tuple(chain[:n]) for chain in chains for n in range(1, len(chain))})


def compare_with_transformers(lm, rows, budgets=(None,), gradient_atol=1e-4):
    """Returns how many tokens the model computed for each budget, forward and backward."""
    td, weights = make_batch(rows), [x for x in lm.model.parameters() if x.requires_grad]
    acted = td["acted"].squeeze(-1)
    every = torch.cat([plain_log_probs(lm.model, x, y, lm.temperature)[z] for x, y, z in rows])
    chosen = every.gather(1, td["action"][acted].unsqueeze(1)).squeeze(1)
    plain = torch.stack([chosen, -(every.exp() * every).sum(1)])
    advantage = torch.randn(plain.shape, generator=torch.Generator().manual_seed(0))
    wanted = torch.autograd.grad((plain * advantage).mean(), weights)
    assert max(x.abs().max() for x in wanted) > 1e-2
    counts = []
    for lm.token_budget in budgets:
        before, dist = lm.backbone.tokens_computed, lm.get_dist(td)
        ours = torch.stack([dist.log_prob(td["action"]), dist.entropy()])
        torch.testing.assert_close(ours[:, acted], plain, atol=1e-4, rtol=0)
        assert not ours[:, ~acted].any()
        found = torch.autograd.grad((ours[:, acted] * advantage).mean(), weights)
        torch.testing.assert_close(found, wanted, atol=gradient_atol, rtol=0)
        counts.append(lm.backbone.tokens_computed - before)
    lm.token_budget = None
    return counts


@given(
    st.lists(st.lists(st.integers(0, 2), max_size=7), max_size=8),
    st.integers(1, 30),
    st.sampled_from([None, 1, 4, 99]),
)
def test_the_passes_hold_each_prefix_once_and_keep_to_the_budget(chains, budget, packed_size):
    tree, prefix = Tree(chains), {}
    for chain, path in zip(chains, tree.paths, strict=True):
        for depth, node in enumerate(path):
            assert prefix.setdefault(node, tuple(chain[: depth + 1])) == tuple(chain[: depth + 1])
    assert len({*prefix.values()}) == len(prefix) == len(tree)
    seen, above = [], []
    for each in tree.passes(budget, packed_size):
        del above[each.level :]
        stem = [tree.tokens[node] for row in above for node in row]
        assert all(list(prefix[row[0]][:-1]) == stem for row in each.rows)
        held = len(stem) + len(each.rows) * max(map(len, each.rows))
        assert held <= max(budget, *map(len, chains))
        seen += [node for row in each.rows for node in row]
        above.append(each.rows[0])
    assert seen == list(range(len(tree)))


@pytest.mark.parametrize("kind", CONFIGS)
def test_log_probs_and_gradients_are_the_plain_ones_on_random_forests(kind, caplog):
    lm = tiny_lm(kind, temperature=0.7).train()
    for seed in range(4):
        rows = random_forest(seed)
        whole, least, _ = compare_with_transformers(lm, rows, [None, 1, 12 + 4 * seed])
        if kind not in ("soft-capped", "state-space"):  # whose heads cost an idle token each time
            assert least == 2 * distinct(rows)
            assert whole == distinct(rows) or kind in HYBRID  # whose rows are padded
    assert lm.backbone.sharing == {"training": "runs" if kind in HYBRID else "packed"}
    assert not [x for x in caplog.records if x.name == "rl_envs_llm"]


@pytest.mark.parametrize("kind", CONFIGS)
def test_so_they_are_with_activation_checkpointing(kind):
    lm = tiny_lm(kind, activation_checkpointing=True).train()
    whole, _ = compare_with_transformers(lm, rows := random_forest(2), [None, 1])
    assert whole < sum(len(x) + len(y) - 1 for x, y, _ in rows)
    assert lm.backbone.sharing["training"]


@pytest.mark.parametrize("dtype", few([torch.float64, torch.float32], torch.float32))
def test_so_they_are_on_distilgpt2(dtype):
    """In float32, the plain gradient is itself up to 3e-4 from the true one."""
    gradient_atol = 1e-4 if dtype is torch.float64 else 1e-3
    lm, rows = CausalLM(DISTILGPT2).to(dtype), random_forest(1, 5)
    counts = compare_with_transformers(lm, rows, [None, 14], gradient_atol)
    assert counts == [distinct(rows), 2 * distinct(rows)]


@pytest.mark.parametrize("options", [{"share_prompts": False}, {"lora_rank": 2}])
def test_so_they_are_without_sharing_and_with_adapters(options):
    lm = tiny_lm("llama", **options)
    for name, parameter in lm.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    whole, _ = compare_with_transformers(lm, rows := random_forest(0), [None, 15])
    assert (whole == distinct(rows)) == lm.share_prompts


def test_a_budget_adds_to_the_gradients_that_are_there():
    found = []
    for budget in (None, 1):
        lm, td = tiny_lm(token_budget=budget), make_batch(random_forest(0))
        for _ in range(2):
            lm.get_dist(td).log_prob(td["action"]).mean().backward()
        found.append([x.grad for x in lm.model.parameters()])
    torch.testing.assert_close(*found, atol=1e-5, rtol=0)


def test_logits_in_chunks_give_the_same_distribution_until_the_weights_change():
    lm, td = tiny_lm("soft-capped"), make_batch(random_forest(0))
    kept, other = lm.get_dist(td), tiny_lm().get_dist(td)
    lm.token_budget = 3
    chunked = lm.get_dist(td)
    for query in (lambda x: x.log_prob(td["action"].flip(0)), lambda x: x.kl(other)):
        torch.testing.assert_close(query(chunked), query(kept), atol=1e-4, rtol=0)
    assert (chunked.mode == kept.mode).all()
    torch.nn.init.normal_(lm.model.lm_head.weight)
    with pytest.raises(UsageError, match="weights have changed"):
        chunked.kl(other)


def ignore_positions(model, args, kwargs):
    return args, {key: value for key, value in kwargs.items() if key != "position_ids"}


def detach_cache(model, args, kwargs):
    for layer in getattr(kwargs.get("cache"), "layers", ()):
        if layer.is_initialized:
            layer.keys, layer.values = layer.keys.detach(), layer.values.detach()


def refuse_cache(model, args, kwargs):
    if kwargs.get("cache") is not None:
        raise NotImplementedError("no cache here")


@pytest.mark.parametrize(
    ("flaw", "reason"),
    [(ignore_positions, None), (detach_cache, "gradients differ"), (refuse_cache, "no cache here")],
)
def test_a_model_shares_what_is_exact_and_says_once_if_that_is_nothing(flaw, reason, caplog):
    model = tiny_model()
    model.register_forward_pre_hook(flaw, with_kwargs=True)
    lm, rows = CausalLM(model, tokenizer=word_tokenizer()), random_forest(0)
    with caplog.at_level(logging.WARNING, "rl_envs_llm"):
        _, least = compare_with_transformers(lm, rows, [None, 1])
    assert (least == 2 * distinct(rows)) == (reason is None)
    assert [reason in x.message for x in caplog.records] == [True] * bool(reason)


@pytest.mark.parametrize(("new_tokens", "warns"), [(4, False), (16, True)])
def test_chains_across_a_longrope_boundary_are_warned_of(new_tokens, warns, caplog):
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 16, **factors}
    model = tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=16)
    lm = CausalLM(model, tokenizer=word_tokenizer())
    lm.eos_token_ids = []
    env = PromptEnv(lm, prompts=["a b c d e f"], reward=lambda: 0, max_new_tokens=new_tokens)
    batch = next(iter(CompletionCollector(env, lm)))
    out = GRPOLoss(lm)(batch.set("advantage", torch.ones(32, 1, 1)))
    assert ("LongRoPE" in caplog.text) == warns == bool(out["kl"] > 1e-8)


class Shifted(GRPOLoss):
    def objective(self, log_ratio, advantage):
        return super().objective(log_ratio, advantage + 0.0)


@pytest.mark.parametrize(
    ("kind", "options", "skips"),
    [
        (GRPOLoss, {}, True),
        (CISPOLoss, {"aggregation": "prompt_mean", "importance_sampling_level": "sequence"}, True),
        (GRPOLoss, {"entropy_coeff": 0.1}, False),
        (GRPOLoss, {"kl_to_ref_coeff": 0.1}, False),
        (Shifted, {}, False),
    ],
)
def test_chains_with_no_advantage_cost_nothing_and_change_nothing(kind, options, skips):
    lm, rows = tiny_lm(), random_forest(0)
    td, weights = make_batch(rows), list(lm.model.parameters())
    td["action_log_prob"] = lm.get_dist(td).log_prob(td["action"]).detach() + 0.1
    td["ref_log_prob"] = td["action_log_prob"] - 0.3
    td["advantage"] = torch.tensor([0, 1.0, 0, 0, -2, 0, 0]).view(7, 1, 1)
    loss, before = kind(lm, **{"entropy_coeff": 0, **options}), lm.backbone.tokens_computed
    out = loss(td)
    computed = lm.backbone.tokens_computed - before
    assert computed == distinct([rows[1], rows[4]] if skips else rows)
    lm.scores_only_acted = False
    plain = kind(lm, **{"entropy_coeff": 0, **options})(td)
    for key in ("loss_objective", "count"):
        torch.testing.assert_close(out[key], plain[key])
    found, wanted = (torch.autograd.grad(x["loss_objective"], weights) for x in (out, plain))
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=0)


def test_a_batch_with_no_advantage_computes_nothing_and_keeps_its_metrics():
    lm, td = tiny_lm(), make_batch(random_forest(0))
    td["action_log_prob"] = torch.full(td["action"].shape, -2.0)
    out = GRPOLoss(lm, entropy_coeff=0)(td.set("advantage", torch.zeros(7, 1, 1)))
    out["loss_objective"].backward()
    assert lm.backbone.tokens_computed == 0
    assert [out[key].item() for key in ("entropy", "kl", "clip_fraction", "ESS")] == [2, 0, 0, 1]


def peak_kept(lm, rows):
    """The most bytes that autograd holds at once, besides the weights."""
    held, peak, weights = weakref.WeakSet(), [0], {x.data_ptr() for x in lm.parameters()}

    class Saved:
        def __init__(self, x):
            self.x = x.detach()
            held.add(self)
            storages = [each.x.untyped_storage() for each in held]
            sizes = {x.data_ptr(): x.nbytes() for x in storages if x.data_ptr() not in weights}
            peak[0] = max(peak[0], sum(sizes.values()))

    td = make_batch(rows)
    lm.get_dist(td)
    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.x):
        lm.get_dist(td).log_prob(td["action"]).sum().backward()
    return peak[0]


def test_a_budget_bounds_what_the_backward_pass_keeps():
    lm, draw = tiny_lm("llama"), random.Random(0).choices
    rows = [([2] * 40, draw(range(12), k=20), [True] * 20) for _ in range(20)]
    one, every = peak_kept(lm, rows[:1]), peak_kept(lm, rows)
    lm.token_budget = 60
    assert every > 6 * one
    assert peak_kept(lm, rows) < 2 * one  # each step's hidden state is kept as well


def test_checkpointing_keeps_a_fraction_and_follows_the_models_own_switch():
    draw = random.Random(0).choices
    rows = [([2] * 40, draw(range(12), k=20), [True] * 20) for _ in range(4)]
    model = tiny_model("llama", num_hidden_layers=8)
    plain = peak_kept(CausalLM(model, tokenizer=word_tokenizer()), rows)
    model.activation_checkpointing_enable()
    assert peak_kept(CausalLM(model, tokenizer=word_tokenizer()), rows) < plain / 5
