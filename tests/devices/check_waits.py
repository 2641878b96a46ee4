"""How often the host waits for the simulated accelerator, and copies to it and from it."""

import collections
import itertools

import pytest
from device_recipes import merged, prepare
from simulated_device import FIRST, QUEUED, READ, TO_DEVICE, TO_HOST, counting

from rl_train import Trainer

_folders = itertools.count()


def second_batch(recipe, part):
    """What the collector or the learner causes in it, and how many steps or updates that takes."""
    with Trainer(merged(recipe, {"device": FIRST}), out=f"{next(_folders)}", quiet=True) as trainer:
        trainer.step()
        batches, learner = (trainer.run.components[x] for x in ("collector", "learner"))
        batches = iter(batches)
        if part == "collector":
            with counting() as events:
                batch = next(batches)
            return events, batch["next", "done"].shape[1]
        batch = next(batches)
        with counting() as events:
            metrics = learner.update(batch)
        return events, sum(x for key, x in metrics.items() if key.endswith("updates"))


def assert_each_further(part, recipe, more, expected):
    """What each update or step adds that `more` brings. A batch's fixed number cancels out."""
    (few, before), (many, after) = (second_batch(x, part) for x in (recipe, merged(recipe, more)))
    assert after > before
    kinds = collections.Counter()
    for (kind, _), count in (many - few).items():
        kinds[kind] += count / (after - before)
    assert kinds == expected, many - few


EPOCHS, REPLAYS = {"learner": {"epochs": 3}}, {"learner": {"updates_per_frame": 0.75}}


@pytest.mark.parametrize(
    ("name", "more", "expected"),
    [
        ("ppo", EPOCHS, {}),
        ("ppo", {"learner": {"minibatch_size": 2}}, {}),
        ("dict", EPOCHS, {}),
        ("masked, in micro-batches", EPOCHS, {}),
        ("recurrent", EPOCHS, {}),
        ("grpo", EPOCHS, {}),
        ("pettingzoo", EPOCHS, {}),
        ("dqn", REPLAYS, {}),
        ("td3", REPLAYS, {}),
        ("redq, kept on the cpu", REPLAYS, {}),
        ("cql", REPLAYS, {}),
        ("continuous, normalised", EPOCHS, {TO_HOST: 1}),  # target_kl
        ("batched, adaptive", EPOCHS, {TO_HOST: 1, READ: 1, TO_DEVICE: 1}),
        ("language, grpo, lora", EPOCHS, {TO_HOST: 1, READ: 1, QUEUED: 4}),
        ("a2c, rmsprop", EPOCHS, {READ: 1}),
        ("slices, in a list", REPLAYS, {TO_DEVICE: 1}),
        ("prioritised, n-step", REPLAYS, {TO_HOST: 1, TO_DEVICE: 6}),
    ],
)
def test_an_update(name, more, expected):
    assert_each_further("learner", prepare(name), more, expected)


@pytest.mark.parametrize(("name", "more", "expected"), [("ppo", EPOCHS, {}), ("dqn", REPLAYS, {})])
def test_a_compiled_update(name, more, expected, graphs):
    assert_each_further("learner", merged(prepare(name), {"compile": True}), more, expected)
    assert graphs.count("the update") == 2


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ppo", {TO_HOST: 1, TO_DEVICE: 1}),
        ("dict", {TO_HOST: 1, TO_DEVICE: 1}),
        ("recurrent", {TO_HOST: 1, TO_DEVICE: 1}),
        ("sac", {TO_HOST: 1, TO_DEVICE: 1}),
        ("pettingzoo", {TO_HOST: 1, TO_DEVICE: 1}),
        ("sync", {}),
        ("tensor", {}),
        ("tensor, transformed", {}),
    ],
)
def test_a_step_of_the_envs(name, expected):
    assert_each_further("collector", prepare(name), {"collector": {"steps": 7}}, expected)


def test_a_step_of_a_batched_simulator():
    recipe = merged(prepare("batched, adaptive"), {"env": {"length": 99}})
    assert_each_further("collector", recipe, {"collector": {"steps": 7}}, {READ: 2})


def test_a_generated_token(monkeypatch):
    monkeypatch.setattr("rl_envs_llm._model.loading.end_tokens", lambda *_: [])
    recipe, more = prepare("language, ppo, bfloat16"), {"env": {"max_new_tokens": 6}}
    assert_each_further("collector", recipe, more, {TO_HOST: 1, QUEUED: 2})
