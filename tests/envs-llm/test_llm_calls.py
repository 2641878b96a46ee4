"""The three public parts: generating, playing episodes, and making batches of calls."""

import random

import pytest
import torch
from llm_models import plain_log_prob, save_tiny, tiny_lm, tiny_model, word_tokenizer
from runs import rows

import rl_train
from rl_core import UsageError
from rl_envs_llm import (
    Call,
    CausalLM,
    CompletionCollector,
    Episode,
    PromptEnv,
    Sampler,
    join_batches,
    make_batch,
)
from rl_objectives import GroupRelativeEstimator, GRPOLoss

APPENDS = (
    "{% for m in messages %}{{ 'h' if m.role == 'user' else 'i' }} {{ m.content }} <eos> "
    "{% endfor %}{% if add_generation_prompt %}i{% endif %}"
)
# As Qwen3's drops reasoning, it drops what comes before an "a" in the model's earlier turns.
FORGETS = APPENDS.replace(
    "m.content", "m.content.split('a')[-1] if m.role != 'user' else m.content"
)


class ThreeTurns:
    def reset(self):
        self.turn = 0

    def step(self, text):
        self.turn += 1
        return "j j j j", len(text), self.turn == 3


def test_greedy_completions_are_those_of_generate():
    lm = CausalLM(tiny_model(), tokenizer=word_tokenizer(APPENDS))
    prompts = ["a b", [{"role": "user", "content": "c"}], [4, 5, 6]]
    calls = Sampler(lm, batch_size=2).generate(prompts, max_new_tokens=[5, 3, 7], greedy=True)
    assert [x.context for x in calls] == [[9, 2, 3, 0, 10], [9, 4, 0, 10], [4, 5, 6]]
    for call, limit in zip(calls, [5, 3, 7], strict=True):
        start = torch.tensor([call.context])
        wanted = lm.model.generate(start, attention_mask=start >= 0, max_new_tokens=limit)
        assert call.context + call.tokens == wanted[0].tolist()
        assert call.text == lm.tokenizer.decode(call.tokens, skip_special_tokens=True)
        assert call.truncated == (call.tokens[-1] != 0)
    for prompts, message in (("a b", "list of prompts"), ([[12]], "outside"), ([""], "is empty")):
        with pytest.raises(UsageError, match=message):
            Sampler(lm).generate(prompts, max_new_tokens=1)


def test_a_samplers_cache_lasts_until_the_weights_change():
    lm, prompt = tiny_lm(), [2, 3, 4, 5, 6]
    sampler = Sampler(lm)
    sampler.generate([prompt], max_new_tokens=1)
    sampler.generate([prompt], max_new_tokens=1)
    assert lm.backbone.tokens_computed == 5 + 1
    lm.model.load_state_dict(tiny_model(seed=1).state_dict())
    (call,) = sampler.generate([prompt], max_new_tokens=3)
    assert call.log_probs == pytest.approx(
        plain_log_prob(lm.model, prompt, call.tokens).tolist(), abs=1e-4
    )


def agents_episodes(lm, seed):
    """Each call keeps any part of an earlier call's tokens, and adds its own."""
    draw, sampler, episodes = random.Random(seed), Sampler(lm), []
    for number in range(6):
        calls, chains = [], [[2, 3, 4, 5]]
        for _ in range(draw.randint(1, 4)):
            chain = draw.choice(chains)
            context = chain[: draw.randint(0, len(chain))] + draw.choices(
                range(12), k=draw.randint(0, 3)
            )
            calls += sampler.generate([context or [7]], max_new_tokens=4)
            calls[-1].reward = draw.random()
            chains.append(calls[-1].context + calls[-1].tokens)
        episodes.append(Episode(calls, reward=draw.random(), group=10 - number // 3))
    return episodes


def check_gradient(lm, episodes, batch, groups):
    """GRPO with each episode weighed alike, from one plain pass over each call."""
    returns, wanted = torch.tensor([x.total_reward for x in episodes]).view(groups, -1), 0
    for episode, advantage in zip(
        episodes, (returns - returns.mean(1, True)).flatten(), strict=True
    ):
        each = [plain_log_prob(lm.model, call.context, call.tokens) for call in episode.calls]
        wanted -= advantage * torch.cat(each).mean() / len(episodes)
    batch = GroupRelativeEstimator(divide_by_std=False)(batch)
    out = GRPOLoss(lm, entropy_coeff=0, aggregation="prompt_mean")(batch)
    assert (out["count"], out["kl"] < 1e-9) == (len(episodes), True)
    found, wanted = (
        torch.autograd.grad(x, [*lm.model.parameters()]) for x in (out["loss_objective"], wanted)
    )
    assert max(x.abs().max() for x in wanted) > 1e-2
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "options"), [("llama", {}), ("sliding", {"token_budget": 6}), ("recurrent", {})]
)
def test_any_calls_train_as_a_plain_pass_over_each_would(kind, options):
    lm = tiny_lm(kind, **options)
    for seed in range(2):
        episodes = agents_episodes(lm, seed)
        episodes[0].calls[0].log_probs = None  # as if it were written
        batch = make_batch(lm, episodes)
        assert batch["rewind"].any()
        check_gradient(lm, episodes, batch, groups=2)


def test_calls_that_were_sampled_elsewhere_get_the_critics_values():
    lm = tiny_lm()
    torch.nn.init.normal_(lm.value_head.weight)
    episodes = agents_episodes(lm, 0)
    wanted = make_batch(lm, episodes)
    assert wanted["state_value"].abs().max() > 1
    for call in (call for episode in episodes[1:] for call in episode.calls):
        call.values = None
    found = make_batch(lm, episodes)
    torch.testing.assert_close(found.to_dict(), wanted.to_dict(), atol=1e-3, rtol=0)


def test_batches_join_with_their_groups_apart_and_filter_by_row():
    lm = tiny_lm()
    first, second = agents_episodes(lm, 0), agents_episodes(lm, 1)
    parts = [make_batch(lm, first), make_batch(lm, second[:3])]
    assert parts[0]["action"].shape[1] != parts[1]["action"].shape[1]
    joined = join_batches([*parts, parts[0][:0]])
    assert joined["group_id"].tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    check_gradient(lm, first[3:] + second[:3], joined[joined["group_id"] > 0], groups=2)
    with pytest.raises(UsageError, match="only some of them have 'mine'"):
        join_batches([parts[0], parts[1].set("mine", torch.zeros(3))])


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        ([], "needs calls"),
        ([Call([], [2])], "has a context and tokens"),
        ([Call([2], [3, 4], [0.0])], "2 tokens, and 1 of action_log_prob"),
        ([Call([2], [12], [0.0])], "outside the vocabulary"),
        ([Call([2] * 64, [3], [0.0])], "past the model's context"),
    ],
)
def test_a_bad_call_is_named(calls, message):
    with pytest.raises(UsageError, match=message):
        make_batch(tiny_lm(), [Episode(calls)])


@pytest.mark.parametrize("template", [APPENDS, FORGETS], ids=["appends", "forgets"])
def test_played_calls_are_the_templates_and_cost_one_sequence_where_it_appends(template):
    lm = CausalLM(tiny_model(), tokenizer=word_tokenizer(template))
    env = PromptEnv(lm, prompts=["b c d"], environment=ThreeTurns, max_new_tokens=4, num_envs=1)
    torch.manual_seed(0)
    episodes, sequences = env.play(Sampler(lm), samples=12), set()
    sampling = lm.backbone.tokens_computed
    for episode in episodes:
        for number, call in enumerate(episode.calls):
            messages = [{"role": "user", "content": "b c d"}, *episode.turns[: 2 * number]]
            assert call.context == lm.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=False
            )
        sequences |= {
            (*call.context, *call.tokens)[:n] for n in range(1, len(call.context + call.tokens))
        }
    batch = make_batch(lm, episodes)
    check_gradient(lm, episodes, batch, groups=1)
    training = lm.backbone.tokens_computed - sampling
    assert batch["rewind"].any() == (training > len(sequences)) == (template is FORGETS)
    assert sampling <= 1.05 * training


class Informative(CompletionCollector):
    def collect(self):
        kept = []
        while len(kept) < 16:
            kept += [episode for episode in super().collect() if episode.prompt_index]
        return kept[:16]


def test_a_collector_of_ones_own_keeps_the_metrics_the_reference_and_evaluation():
    def length(prompt, completion_ids):
        return len(completion_ids) + 100 * (prompt == "a")

    env = {"name": "prompts", "prompts": ["a", "b"], "reward": length, "max_new_tokens": 3}
    recipe = {
        "updates": 2,
        "env": env | {"num_envs": 1, "holdout": 0},
        "module": {"model": save_tiny("tiny")},
        "collector": {"name": Informative},
        "loss": {"kl_to_ref_coeff": 0.1},
    }
    run = rl_train.train(recipe, quiet=True)
    for row in rows(run):
        assert (row["episodes"], row["log_prob_gap"] < 1e-4) == (16, True)
        assert row["reward/length"] == row["return_mean"] == row["length_mean"]
        assert {"kl_to_ref", "equal_groups_fraction", "tokens_distinct"} <= row.keys()
    assert rl_train.evaluate(run)["return_mean"] > 50


def test_a_run_may_last_some_passes_or_updates(cli, no_charts):
    seen, prompts = [], list("abcdefghi")
    env = {"name": "prompts", "prompts": prompts, "num_envs": 3, "max_new_tokens": 1, "holdout": 0}
    env["reward"] = lambda prompt, completion: seen.append(prompt) or len(completion)
    recipe = {"frames": 5, "env": env, "module": {"model": save_tiny("tiny")}}
    recipe |= {"collector": {"samples": 2}, "optimizer": {"schedule": "linear"}}
    recipe["schedule"] = {"module": {"temperature": [[0, 2.0], [0.5, 0.5], [1, 0.5]]}}
    run = rl_train.train(recipe, overrides={"passes": 1}, quiet=True)
    assert [row["schedule/module.temperature"] for row in rows(run)] == pytest.approx([2, 1, 0.5])
    assert sorted(seen) == sorted(prompts * 2)
    assert [row["learning_rate"] for row in rows(run)] == pytest.approx([1e-5, 2e-5 / 3, 1e-5 / 3])
    run = rl_train.resume(run, overrides={"passes": 2}, quiet=True)
    assert (sorted(seen), run.metrics["total_passes"]) == (sorted(prompts * 4), 2)
    with pytest.raises(UsageError, match="length is in passes"):
        rl_train.resume(run, frames=1000)
    with pytest.raises(UsageError, match="cannot have frames and updates"):
        rl_train.train(recipe | {"updates": 1})

    tiny = ["--set", "collector.steps=8", "--set", "learner.epochs=2"]
    assert (
        "6/6 updates" in cli("train", "CartPole-v1", "--out", "a", "--set", "updates=6", *tiny).err
    )
    assert cli("resume", "a", "--set", "updates=9").status == 0
    assert [row["total_updates"] for row in rows("a")] == [2, 4, 6, 8, 10]
    assert "stopped early" not in rl_train.report("a", "report.html").read_text()
    with rl_train.Trainer("a/recipe.toml", out="b", quiet=True) as trainer:
        trainer.step()
    assert "It has 2 of its 9 updates" in rl_train.report("b", "b.html").read_text()
    assert "goes through data" in cli("train", "CartPole-v1", "--set", "passes=1").err


def test_in_one_pass_the_ranks_meet_each_row_once(monkeypatch):
    lm, seen = tiny_lm(), []
    monkeypatch.setattr("rl_core.distributed.world_size", lambda: 2)
    for rank in range(2):
        monkeypatch.setattr("rl_core.distributed.rank", lambda rank=rank: rank)
        env = PromptEnv(lm, prompts=list("abcdefgh"), max_new_tokens=1, holdout=0)
        env.set_seed(rank)
        seen += env.reset()["prompt_index"].flatten().tolist()
        assert env.passes == 1
    assert sorted(seen) == list(range(8))


def test_the_cache_does_not_outlast_a_step_of_a_fused_optimiser():
    lm = tiny_lm()
    sampler, optimizer = Sampler(lm), torch.optim.AdamW(lm.parameters(), 0.1, fused=True)
    batch = make_batch(lm, [Episode(sampler.generate([[2, 3, 4]], max_new_tokens=2))])
    lm.get_dist(batch).log_prob(batch["action"]).sum().backward()
    optimizer.step()
    (call,) = sampler.generate([[2, 3, 4]], max_new_tokens=2)
    wanted = plain_log_prob(lm.model, call.context, call.tokens)
    assert call.log_probs == pytest.approx(wanted.tolist(), abs=1e-4)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_wide_layers_sample_as_transformers_computes_them_and_are_left_as_they_were(kind):
    wide = {"n_inner": 2**14} if kind == "gpt2" else {"intermediate_size": 2**14, "mlp_bias": True}
    model = tiny_model(kind, **wide)
    for name, weight in model.named_parameters():
        weight.detach().add_(0.1 * name.endswith("bias"))
    sampler = Sampler(CausalLM(model, tokenizer=word_tokenizer()))
    for call in sampler.generate([[2, 3, 4], [2, 5]], max_new_tokens=3):
        wanted = plain_log_prob(model, call.context, call.tokens)
        assert call.log_probs == pytest.approx(wanted.tolist(), abs=1e-3)
    assert not any("forward" in vars(layer) for layer in model.modules())
