"""Episodes that run independently: waits, failures, their own tools, and collecting ahead."""

import asyncio
import functools
import itertools
import json
import random
import sqlite3
import sys
import threading
from pathlib import Path

import pytest
import torch
from llm_models import Scripted, language_model, plain_log_prob, save_tiny, tiny_lm

import rl_train
from rl_core import UsageError
from rl_envs_llm import CompletionCollector, PromptEnv, Request, RequestQueue, Sampler, make_batch
from rl_objectives import A2CLoss, GroupRelativeEstimator, GRPOLoss


def numbered(lm, environment, count, **options):
    rows = [{"prompt": "a b", "number": number} for number in range(count)]
    options = {"max_new_tokens": 2, "num_envs": count, "holdout": 0, **options}
    return PromptEnv(lm, prompts=rows, environment=environment, **options)


class Numbered:
    def reset(self, number):
        self.number, self.turn = number, -1


def test_six_episodes_wait_at_once_though_on_different_turns():
    barrier = threading.Barrier(6, timeout=20)

    class Waiting(Numbered):
        def step(self, text):
            self.turn += 1
            if self.turn == self.number:
                barrier.wait()
            return "j", 1, self.turn == 5

    lm = tiny_lm()
    episodes = numbered(lm, Waiting, 6).play(Sampler(lm))
    assert [(x.error, x.total_reward) for x in episodes] == [(None, 6)] * 6


@pytest.mark.parametrize("kind", ["llama", "recurrent"])
def test_a_call_joins_a_batch_between_two_tokens_and_nothing_is_computed_twice(kind):
    lm, queue, ended = tiny_lm(kind), RequestQueue(), []
    lm.eos_token_ids, _ = [], lm.decoder()
    long, short = Request([2, 3, 4, 5], 30, torch.rand(30)), Request([2, 3, 4, 6], 3, torch.rand(3))
    long.on_token = lambda: len(long.call.tokens) == 5 and (queue.put(short), queue.close())
    for request in (long, short):
        request.future.add_done_callback(lambda future: ended.append(len(future.result().tokens)))
    queue.put(long)
    before = lm.backbone.tokens_computed
    Sampler(lm).serve(queue)
    assert ended == [3, 30]
    assert lm.backbone.tokens_computed - before == (4 + 29) + (1 + 2)
    for request in (long, short):
        wanted = plain_log_prob(lm.model, request.context, request.call.tokens)
        assert request.call.log_probs == pytest.approx(wanted.tolist(), abs=1e-4)


def test_concurrency_bounds_the_instances_and_each_keeps_to_one_thread():
    living, counts = set(), []

    class Stored(Numbered):
        def __init__(self):
            self.database = sqlite3.connect(":memory:")  # which refuses any other thread
            living.add(self)

        def step(self, text):
            counts.append(len(living))
            return "", self.database.execute("select 7").fetchone()[0], True

        def close(self):
            living.remove(self)

    lm = tiny_lm()
    episodes = numbered(lm, Stored, 12, concurrency=3).play(Sampler(lm))
    assert ([x.total_reward for x in episodes], max(counts), living) == ([7] * 12, 3, set())


def test_in_lockstep_methods_run_in_order_in_the_calling_thread():
    class Drawing(Numbered):
        def step(self, text):
            assert threading.current_thread() is threading.main_thread()
            self.turn += 1
            return "j", random.random(), self.turn == 1

    lm = tiny_lm()
    random.seed(0)
    episodes = numbered(lm, Drawing, 5, lockstep=True).play(Sampler(lm))
    random.seed(0)
    found = [episode.calls[turn].reward for turn in (0, 1) for episode in episodes]
    assert found == [random.random() for _ in range(10)]


@pytest.mark.parametrize("failure_reward", [None, -5])
def test_an_episode_that_crashes_or_hangs_is_left_out_counted_and_closed(failure_reward, caplog):
    released, closed = threading.Event(), []

    class Flaky(Numbered):
        def reset(self, number):
            super().reset(number)
            assert number != 0

        def step(self, text):
            if self.number == 1:
                raise SystemExit(3)
            if self.number == 2:
                released.wait()
            return "", self.number, True

        def close(self):
            closed.append(self.number)

    lm = tiny_lm()
    env = numbered(lm, Flaky, 7, timeout=0.5, failure_reward=failure_reward)
    collector = CompletionCollector(env, lm, samples=2)
    batch = next(iter(collector))
    released.set()
    returns = batch["next", "reward"].where(batch["acted"], 0).sum(1).flatten().tolist()
    found = dict(zip(batch["prompt_index"].flatten().tolist(), returns, strict=True))
    assert [found[x] for x in range(7)] == [0, *[failure_reward or 0] * 2, 3, 4, 5, 6]
    assert batch["mask"].any(1).sum() == (12 if failure_reward else 8)
    assert collector.metrics["failed_fraction"] == pytest.approx(3 / 7)
    assert sorted(closed) == sorted([*range(7)] * 2)
    assert "6 of 14 episodes have failed" in caplog.text


def test_an_exit_in_a_task_or_a_cancellation_in_a_thread_fails_only_its_episode():
    async def leave():
        sys.exit(3)

    class Exiting(Numbered):
        def reset(self, number):
            super().reset(number)
            if number == 0:
                raise asyncio.CancelledError

        async def step(self, text):
            if self.number == 1:
                await asyncio.gather(leave())
            return "", 1, True

    lm = tiny_lm()
    episodes = numbered(lm, Exiting, 4, timeout=5).play(Sampler(lm))
    errors = {episode.prompt_index: episode.error for episode in episodes}
    assert "CancelledError" in errors[0]
    assert "SystemExit(3)" in errors[1]
    assert errors[2] is errors[3] is None


def test_one_bad_batch_does_not_stop_a_run_but_a_lasting_failure_does():
    class Breaking(Numbered):
        broken = False

        def step(self, text):
            return "", 1 / (not self.broken), True

    lm = tiny_lm()
    env = numbered(lm, Breaking, 4)
    env.play(Sampler(lm))
    Breaking.broken = True
    assert all("ZeroDivisionError" in episode.error for episode in env.play(Sampler(lm)))
    with pytest.raises(UsageError, match="8 of the last 12 episodes have failed"):
        env.play(Sampler(lm))


def test_environments_are_closed_when_sampling_is_interrupted():
    closed = []

    class Closing(Numbered):
        step = None

        def close(self):
            closed.append(self.number)

    class Interrupted(Sampler):
        def generate(self, prompts, **options):
            raise KeyboardInterrupt

    lm = tiny_lm()
    with pytest.raises(KeyboardInterrupt):
        numbered(lm, Closing, 3, lockstep=True).play(Interrupted(lm))
    assert sorted(closed) == [0, 1, 2]


class Purse:
    def reset(self, number):
        self.coins = number

    def earn(self, coins: int) -> int:
        """Add to the purse.

        Args:
            coins: How many.
        """
        self.coins += coins
        return self.coins

    def get_reward(self):
        return self.coins


class JudgedPurse(Purse):
    def helper(self):
        raise AssertionError

    def step(self, text):
        return "", self.coins, True


@pytest.mark.parametrize(("kind", "tools"), [(Purse, None), (JudgedPurse, ["earn"])])
def test_an_environments_methods_are_its_episodes_tools_with_checked_arguments(kind, tools):
    lm = language_model("qwen2_5.jinja")
    calls = [json.dumps({"name": "earn", "arguments": {"coins": x}}) for x in (10, "20", [1])]
    turns = ["".join(f"<tool_call>{call}</tool_call>" for call in calls), "Done."]
    sampler = Scripted(lm, [lm.tokenizer.encode(f"{turn}<|im_end|>") for turn in turns])
    env = numbered(lm, kind, 1, tools=tools, max_new_tokens=200)
    for episode in env.play(sampler, samples=3):
        first, second, third = (x["content"] for x in episode.turns[1:4])
        assert (first, second, episode.total_reward) == ("10", "30", 30)
        assert "argument 'coins': Input should be a valid integer" in third
    shown = lm.tokenizer.decode(sampler.contexts[0])
    assert (shown.count('{"type": "function"'), "self" in shown) == (1, False)


def test_in_lockstep_a_method_that_is_a_tool_runs_in_the_same_thread_as_the_others():
    class Stored(Purse):
        def __init__(self):
            self.database = sqlite3.connect(":memory:")  # which refuses any other thread

        @functools.wraps(Purse.earn)
        def earn(self, coins):
            return super().earn(*self.database.execute("select ?", [coins]).fetchone())

    lm = language_model("qwen2_5.jinja")
    turns = ['<tool_call>{"name": "earn", "arguments": {"coins": 4}}</tool_call>', "Done."]
    sampler = Scripted(lm, [lm.tokenizer.encode(f"{turn}<|im_end|>") for turn in turns])
    env = numbered(lm, Stored, 1, lockstep=True, max_new_tokens=200)
    assert [episode.total_reward for episode in env.play(sampler, samples=2)] == [4, 4]


def gradient(lm, batch):
    lm.zero_grad()
    GRPOLoss(lm, entropy_coeff=0)(GroupRelativeEstimator()(batch))["loss_objective"].backward()
    return torch.cat([x.grad.flatten() for x in lm.model.parameters()])


def test_groups_with_equal_returns_are_replaced_and_only_the_others_are_learnt_from():
    lm, count = tiny_lm(), itertools.count()
    rows = [{"prompt": "a b", "number": number} for number in range(40)]
    options = {"prompts": rows, "holdout": 0, "max_new_tokens": 3}
    env = PromptEnv(lm, reward=lambda number: number % 2 * next(count), **options)
    episodes = CompletionCollector(env, lm, samples=3, max_resamples=20).collect()
    mixed = [episode for episode in episodes if episode.prompt_index % 2]
    assert len(mixed) == 4 * 3 < len(episodes) == 3 * env.drawn
    whole, kept = make_batch(lm, episodes), make_batch(lm, mixed)
    torch.testing.assert_close(gradient(lm, whole), gradient(lm, kept), atol=1e-5, rtol=0)

    env = PromptEnv(lm, reward=lambda: 1, **options)
    assert len(CompletionCollector(env, lm, samples=3, max_resamples=2).collect()) == 3 * 4 * 3


@pytest.mark.parametrize("ahead", [1, 2])
def test_sampling_overlaps_the_update_with_weights_that_are_never_older_than_the_bound(ahead):
    lm, scored = tiny_lm(), threading.Semaphore(0)

    def reward(completions):
        scored.release()
        return [0] * len(completions)

    env = PromptEnv(lm, prompts=["a b"], reward=reward, holdout=0, max_new_tokens=3, num_envs=1)
    collector, versions = CompletionCollector(env, lm, samples=2, max_staleness=ahead), []
    for number, batch in zip(range(5), collector, strict=False):
        versions.append(tiny_lm().model)
        versions[-1].load_state_dict(lm.model.state_dict())
        for _ in range(1 if number else 1 + ahead):  # later batches come without being asked for
            assert scored.acquire(timeout=20)
        assert collector.metrics["staleness"] == min(number, ahead)
        tokens = batch["action"][0, : batch["completion_length"][0]].tolist()
        wanted = plain_log_prob(versions[max(number - ahead, 0)], [2, 3], tokens)
        torch.testing.assert_close(batch["action_log_prob"][0, : len(tokens)], wanted.detach())
        assert env.passes == number + 1
        for weight in lm.model.parameters():
            weight.detach().mul_(1.1)
    collector.close()


def test_a_stop_before_the_first_overlapping_batch_loses_no_prompt_and_repeats_no_noise():
    lm = tiny_lm()
    env = PromptEnv(lm, prompts=["a", "b"], reward=lambda: 1 / 0, holdout=0, max_new_tokens=2)
    collector = CompletionCollector(env, lm, samples=2, max_staleness=1)
    resumed = torch.Generator().manual_seed(7).get_state()
    collector.load_state_dict({"generator": resumed, "episodes": 0})
    with pytest.raises(UsageError, match="ZeroDivisionError"):
        next(iter(collector))
    collector.close()
    assert env.state_dict()["drawn"] == 0
    assert torch.equal(collector.state_dict()["generator"], resumed)


def test_overlap_is_refused_for_a_loss_with_no_ratio():
    lm = tiny_lm()
    env = PromptEnv(lm, prompts=["a"], reward=lambda: 0, max_new_tokens=2)
    with pytest.raises(UsageError, match="max_staleness needs a loss with an importance ratio"):
        CompletionCollector(env, lm, max_staleness=1, loss=A2CLoss(lm, lm))


def test_a_run_that_overlaps_learns_and_its_resume_skips_no_prompt(caplog):
    class Seen:
        def __init__(self):
            self.rows = []

        def rl_batch_collected(self, batch):
            self.rows += batch["prompt_index"][::16, 0].tolist()

    Path("rewards.py").write_text("def score(completion):\n    return completion == 'e'\n")
    env = {"name": "prompts", "prompts": list("abcdefgh"), "reward": "rewards.py:score"}
    recipe = {
        "updates": 30,
        "env": env | {"max_new_tokens": 1, "holdout": 0, "num_envs": 2},
        "module": {"model": save_tiny("tiny", "llama")},
        "collector": {"samples": 16, "max_staleness": 1},
        "learner": {"learning_rate": 3e-3},
    }
    seen = Seen()
    with rl_train.Trainer(recipe, out="run", hooks=[seen], quiet=True) as trainer:
        first = [trainer.step() for _ in range(7)]
    run = rl_train.resume("run", hooks=[seen], quiet=True)
    assert sorted(seen.rows[:16]) == sorted([*range(8)] * 2)
    assert first[0]["return_mean"] < 0.3 < 0.8 < run.metrics["return_mean"]
    assert max(row.get("log_prob_gap_max", 0) for row in first) > 0.05
    assert "ratios are not 1" not in caplog.text
