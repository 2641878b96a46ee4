"""Episodes of many turns, with a user's environment."""

import asyncio
import json
from pathlib import Path

import pytest
import torch
from llm_models import (
    HYBRID,
    byte_fallback_tokenizer,
    plain_log_prob,
    save_tiny,
    tiny_lm,
    tiny_model,
    word_tokenizer,
)
from tokenizers import normalizers

import rl_core
import rl_train
from rl_core import UsageError
from rl_envs_llm import CausalLM, CompletionCollector, PromptEnv
from rl_envs_llm._chains.token_chains import unpad
from rl_envs_llm._turns.chat import ChatFormat
from rl_objectives import GAE, ClipPPOLoss, GRPOLoss


class Counter:
    """Answers with as many words as the turn's number, and pays that number. Three turns end it."""

    def reset(self, hint):
        self.heard = []
        return hint and f" {hint}"

    def step(self, text):
        self.heard.append(text)
        return " j" * len(self.heard), len(self.heard), len(self.heard) == 3


def collect(lm, samples=6, collector=None, **options):
    prompts = [{"prompt": "a b", "hint": "c d"}, {"prompt": "a", "hint": None}]
    options = {"environment": Counter, "max_new_tokens": 3, **options}
    env = PromptEnv(lm, prompts=prompts, num_envs=2, holdout=0, **options)
    collector = CompletionCollector(env, lm, samples=samples, **(collector or {}))
    return next(iter(collector)), collector.metrics


def turns_of(batch, row):
    """The row's runs of the model's tokens and of the env's, in turn."""
    length = batch["completion_length"][row]
    sizes = batch["acted"][row, :length, 0].unique_consecutive(return_counts=True)[1]
    return [x.tolist() for x in batch["action"][row, :length].split(sizes.tolist())]


@pytest.mark.parametrize("kind", ["gpt2", "sliding", *HYBRID])
def test_turns_are_sampled_and_scored_as_transformers_would_with_each_token_once(kind):
    lm = tiny_lm(kind)
    batch, metrics = collect(lm)
    prompts = unpad(batch["observation"], batch["attention_mask"])
    assert sorted(prompts) == [[2]] * 6 + [[2, 3, 4, 5]] * 6
    for row, tokens in enumerate(unpad(batch["action"], batch["mask"][..., 0])):
        assert turns_of(batch, row)[1::2] == [[11], [11, 11]]
        acted = batch["acted"][row, : len(tokens), 0]
        plain = plain_log_prob(lm.model, prompts[row], tokens).detach()
        found = batch["action_log_prob"][row, : len(tokens)]
        torch.testing.assert_close(found, plain * acted, atol=1e-4, rtol=0)
        ends = acted & ~torch.nn.functional.pad(acted[1:], (0, 1))
        rewards = batch["next", "reward"][row, : len(tokens), 0]
        assert (rewards[ends].tolist(), rewards.sum()) == ([1, 2, 3], 6)
    assert batch["next", "terminated"].sum() == 12
    assert (metrics["turns_mean"], metrics["cut_fraction"]) == (3, 0)
    assert metrics["tokens_computed_sampling"] <= 1.1 * metrics["tokens_distinct"]
    out = GRPOLoss(lm)(batch.set("advantage", torch.ones(12, 1, 1)))
    assert out["kl"] < 1e-9
    assert out["count"] == batch["acted"].sum() == batch["mask"].sum() - 12 * 3


def test_ppo_sees_the_same_advantages_as_if_the_replies_were_not_there():
    lm = tiny_lm()
    torch.nn.init.normal_(lm.value_head.weight)
    batch, _ = collect(lm)
    GAE(gamma=1.0, lmbda=0.5, time_dim=1)(batch)
    for row in batch:
        acted = row["acted"][:, 0]
        values, rewards = row["state_value"][acted, 0].tolist(), row["next", "reward"][acted, 0]
        wanted, trace = [], 0.0
        for now, after, reward in reversed([*zip(values, [*values[1:], 0], rewards, strict=True)]):
            wanted.insert(0, trace := float(reward) + after - now + 0.5 * trace)
        assert row["advantage"][acted, 0].tolist() == pytest.approx(wanted, abs=1e-4)
    assert ClipPPOLoss(lm, lm)(batch)["kl"] < 1e-9


def test_ppos_gradient_is_the_same_in_micro_batches():
    norms = []
    for size in (None, 1):
        lm = tiny_lm()
        learner = rl_train.OnPolicyLearner(
            ClipPPOLoss(lm, lm), GAE(time_dim=1), epochs=1, micro_batch_size=size
        )
        norms.append(learner.update(collect(lm)[0])["grad_norm"])
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)


def test_an_episode_may_change_its_rows_lists():
    class Chores:
        def reset(self, todo):
            self.todo = todo

        def step(self, text):
            return "", self.todo.pop(), not self.todo

    lm = tiny_lm()
    env = PromptEnv(
        lm, prompts=[{"prompt": "a", "todo": [1, 2]}], environment=Chores, max_new_tokens=1
    )
    collector = CompletionCollector(env, lm)
    batch = next(iter(collector))
    assert batch["next", "reward"].sum(1).unique().tolist() == [3]
    assert collector.metrics["cut_turns_fraction"] == (batch["action"] != 0).sum() / 64


def test_the_environment_hears_each_turn_and_rewards_can_ask_for_it():
    seen = []

    def reward(environment, completion, turns, prompt):
        seen.append((environment.heard, completion, turns, prompt))
        return 10

    lm = tiny_lm()
    batch, metrics = collect(lm, reward=reward)
    for row, (heard, completion, turns, prompt) in enumerate(seen):
        said = [lm.tokenizer.decode(x, skip_special_tokens=True) for x in turns_of(batch, row)[::2]]
        assert (heard, completion) == (said, said[-1])
        assert [x["content"] for x in turns] == [said[0], " j", said[1], " j j", said[2]]
        assert prompt in ("a", "a b c d")
    assert batch["next", "reward"].sum(1).flatten().tolist() == [16] * 12
    assert (metrics["reward/reward"], metrics["reward/environment"]) == (10, 6)


def test_the_last_turn_is_rewarded_and_cut_and_can_be_left_out():
    batch, metrics = collect(tiny_lm(), max_turns=2)
    assert {len(turns_of(batch, row)) for row in range(12)} == {3}
    assert batch["next", "reward"].sum() == 12 * 3
    assert batch["next", "truncated"].sum() == 12
    assert metrics["cut_fraction"] == 1
    options = {"environment": None, "reward": lambda: 1, "max_new_tokens": 6}
    batch, metrics = collect(tiny_lm(), 40, {"mask_truncated_completions": True}, **options)
    cut = batch["next", "truncated"].flatten(1).any(1)
    assert 0 < metrics["cut_fraction"] == pytest.approx(cut.float().mean().item()) != 1
    assert (batch["acted"].flatten(1).any(1) == ~cut).all()


def test_so_can_a_turn_that_was_cut():
    every, _ = collect(tiny_lm(), 20)
    masked, metrics = collect(tiny_lm(), 20, {"mask_truncated_completions": True})
    assert 0 == metrics["cut_fraction"] < metrics["cut_turns_fraction"] < 1
    for row in range(40):
        ended = [token for turn in turns_of(every, row)[::2] if turn[-1] == 0 for token in turn]
        assert masked["action"][row][masked["acted"][row, :, 0]].tolist() == ended


def test_an_episode_is_cut_where_the_models_context_ends():
    class Chatty:
        def step(self, text):
            return " j" * 20, 0, False

    batch, metrics = collect(tiny_lm(), environment=Chatty, max_turns=99)
    lengths = batch["attention_mask"].sum(1) + batch["completion_length"]
    assert 64 - 21 <= lengths.min() <= lengths.max() <= 64
    assert batch["acted"][batch["next", "done"]].all()
    assert metrics["cut_fraction"] == 1


def test_stop_strings_end_a_turn_in_the_collector_and_when_stepping():
    lm = tiny_lm(temperature=10.0)
    options = {"environment": None, "reward": lambda: 0, "max_new_tokens": 20}
    batch, _ = collect(lm, 100, stop=["c d", "e"], **options)
    texts = lm.tokenizer.batch_decode(unpad(batch["action"], batch["mask"][..., 0]))
    texts = [text.replace("<eos>", "!") for text in texts]
    assert not any(stop in text[:-1] for text in texts for stop in ("c d", "e"))
    ended = [text.endswith(("c d", "e", "!")) for text in texts]
    assert batch["next", "terminated"].flatten(1).any(1).tolist() == ended
    assert any(text.endswith("c d") for text in texts)

    env = PromptEnv(lm, prompts=["c"], reward=lambda: 1, stop="c d", num_envs=1, max_new_tokens=9)
    tokens = iter([5, 4, 5])  # the prompt's "c" is not part of the turn
    steps = rl_core.rollout(env, 9, lambda td: td.set("action", torch.tensor([[next(tokens)]])))
    assert steps["next", "reward"].flatten().tolist() == [0, 0, 1]


def test_async_environments_overlap_and_all_are_closed():
    started, closed = [], []

    class Slow:
        async def step(self, text):
            started.append(self)
            async with asyncio.timeout(20):
                while len(started) < 12:
                    await asyncio.sleep(0.001)
            return None, 1.0, True

        def close(self):
            closed.append(self)

    assert collect(tiny_lm(), environment=Slow)[0]["next", "reward"].sum() == 12
    assert len({*closed}) == 12


def test_a_reply_gets_no_space_that_was_not_in_it():
    tokenizer = byte_fallback_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Prepend("▁")
    chat = ChatFormat(CausalLM(tiny_model(vocab_size=300), tokenizer=tokenizer), chat=None)
    assert tokenizer.convert_ids_to_tokens(chat.appended("b")) == ["b"]


def game(**methods):
    return type("Game", (), {"step": lambda self, text: ("", 0, True), **methods})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"environment": None}, "needs a reward, or an environment"),
        ({"environment": Counter()}, "must be a class"),
        ({"environment": dict}, "needs a method step"),
        ({"environment": None, "reward": lambda: 0, "max_turns": 2}, "max_turns needs"),
        ({"environment": game(reset=lambda self, hnit: 0)}, "'hnit'.*Did you mean 'hint'"),
        ({"environment": game(reset=lambda self: 3)}, "Game.reset returned 3 for row"),
        ({"environment": game(reset=lambda self: " a" * 70)}, "past the model's context"),
        ({"environment": game(step=lambda self, x: 1 / 0)}, "ZeroDivision.*row.*\n.*turns.py"),
        ({"environment": game(step=lambda self, x: ("", 0, 0, 0, {}))}, "must return .reply"),
        ({"environment": game(step=lambda self, x: (0, "a", False))}, "must return .reply"),
        ({"environment": game(step=lambda self, x: ("", torch.nan, 1))}, "a finite number"),
        ({"environment": game(step=lambda self, x: ("a", True, 0.0))}, "must return .reply"),
        ({"environment": game(step=lambda self, x: ("a", 0, torch.ones(2)))}, "must return .reply"),
        ({"stop": ["a", ""]}, "stop string is empty"),
        ({"chat_template_kwargs": {"x": 1}}, "no chat template"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(UsageError, match=message):
        collect(tiny_lm(), **options)


def test_stepping_a_token_at_a_time_is_refused():
    env = PromptEnv(tiny_lm(), prompts=["a"], environment=game(), max_new_tokens=2)
    with pytest.raises(UsageError, match="cannot be stepped"):
        rl_core.rollout(env, 1)


def test_the_chat_template_takes_its_variables():
    template = (
        "{% for m in messages %}{{ 'h' if m.role == 'user' else 'i' }} {{ m.content }} <eos> "
        "{% endfor %}{% if add_generation_prompt %}i{{ ' g' if eager }}{% endif %}"
    )
    lm = CausalLM(tiny_model(), tokenizer=word_tokenizer(), chat_template=template)
    batch, _ = collect(lm, chat_template_kwargs={"eager": True})
    prompts = lm.tokenizer.batch_decode(unpad(batch["observation"], batch["attention_mask"]))
    assert {*prompts} == {"h a b c d <eos> i g", "h a <eos> i g"}
    with pytest.raises(UsageError, match="no variable 'eagre'"):
        collect(lm, chat_template_kwargs={"eagre": True})


GAME = """
class Game:
    def reset(self, key, secret):
        self.key, self.secret, self.opened = key, secret, False

    def step(self, text):
        if self.opened:
            return "", float(text == self.secret), True
        self.opened = True
        return "j", 0.0, text != self.key
"""
RECIPE = """
frames = 8000

[env]
name = "prompts"
prompts = "prompts.csv"
environment = "game.py:Game"
max_new_tokens = 1
holdout = 0.0

[module]
model = "tiny"
token_budget = 24

[collector]
samples = 32

[learner]
learning_rate = 3e-3
"""


def test_a_recipe_learns_a_game_of_two_turns_and_resumes_exactly(cli):
    save_tiny("tiny", "llama")
    Path("prompts.csv").write_text("prompt,key,secret\na,b,e\nc,d,f\n")
    Path("game.py").write_text(GAME)
    Path("recipe.toml").write_text(RECIPE)
    assert cli("train", "recipe.toml", "--out", "whole").status == 0
    assert cli("train", "recipe.toml", "--out", "part", "--set", "frames=1000").status == 0
    with Path("part/samples.jsonl").open("a") as file:  # as a kill would leave it
        file.write('{"frames": 7777, "prompt": "lost"}\n{"fra')
    assert cli("resume", "part", "--frames", 8000).status == 0
    assert Path("part/samples.jsonl").read_text() == Path("whole/samples.jsonl").read_text()
    first, *_, last = map(json.loads, Path("whole/metrics.jsonl").read_text().splitlines())
    assert first["return_mean"] < 0.2 < 0.8 < last["return_mean"]
    assert first["tokens_computed"] <= 2 * first["tokens_distinct"]
    result = rl_train.evaluate("whole")
    assert (result["return_mean"], result["episodes"], result["turns_mean"]) == (1, 2, 2)
