import collections

import goal_envs
import gymnasium
import numpy as np
import pytest
import torch
from device_recipes import RECIPES, merged
from runs import rows

import rl_core
import rl_train
from rl_core import UsageError
from rl_offpolicy import HindsightReplayBuffer, LazyTensorStorage

LINE = RECIPES["hindsight"] | {"frames": 32}


def played(id, steps=10, capacity=999, num_envs=3, env=(), **options):
    """The env, its steps as `[envs, time]`, and a buffer of them."""
    env = rl_core.make("env", "gym", id=id, num_envs=num_envs, **dict(env))
    env.set_seed(0)
    batch = rl_core.rollout(env, steps, break_when_any_done=False)
    replay = HindsightReplayBuffer(env, storage=LazyTensorStorage(capacity), **options)
    for time in range(steps):
        replay.extend(batch[:, time : time + 1])
    return env, batch, replay


def column(td, *key):
    return td[key].flatten().tolist()


@pytest.mark.parametrize("capacity", [999, 26], ids=["roomy", "wrapped"])
@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_goals_come_evenly_from_the_right_steps(strategy, capacity):
    _, batch, replay = played("goal_envs:Line", 13, capacity, goal_selection_strategy=strategy)
    before, sample = replay[:], replay.sample(60_000)
    achieved = batch["next", "observation", "achieved_goal"][..., 0].tolist()
    goals = collections.defaultdict(collections.Counter)
    for slot, goal in zip(
        column(sample, "index"), column(sample, "observation", "desired_goal"), strict=True
    ):
        goals[slot][goal] += 1
    stored = range(39 - len(replay), 39)
    for number in stored:
        time, env = divmod(number, 3)
        episode = [t for t in range(13) if t // 5 == time // 5 and 3 * t + env in stored]
        times = {"future": [t for t in episode if t >= time], "final": episode[-1:]}.get(
            strategy, episode
        )
        expected = {achieved[env][t]: 0.8 / len(times) for t in times} | {100: 0.2}
        found = goals[number % capacity]
        assert {goal: n / found.total() for goal, n in found.items()} == pytest.approx(
            expected, abs=0.05
        )
    following = sample["next", "observation"]
    assert torch.equal(following["desired_goal"], sample["observation", "desired_goal"])
    assert torch.equal(
        sample["next", "reward"].bool(), following["achieved_goal"] == following["desired_goal"]
    )
    changed = [
        ("observation", "desired_goal"),
        ("next", "observation", "desired_goal"),
        ("next", "reward"),
    ]
    assert (sample.exclude("index", *changed) == before[sample["index"]].exclude(*changed)).all()
    assert (replay[:] == before).all()


@pytest.mark.parametrize("n_steps", [1, 3])
def test_rewards_and_endings_are_those_of_the_new_goal(n_steps):
    options = {"env": {"info_keys": ["effort"]}, "goal_selection_strategy": "episode"}
    _, batch, replay = played("goal_envs:Ending", **options)
    for row in replay.sample(300, n_steps=n_steps, gamma=0.5).unbind(0):
        first, env = divmod(int(row["index"]), 3)
        goal, total = row["observation", "desired_goal"], 0
        for count, time in enumerate(range(first, first + n_steps), 1):
            step = batch[env, time]
            reached = step["next", "observation", "achieved_goal"] == goal
            total += 0.5 ** (count - 1) * (reached.float() - 0.1 * step["action"])
            if ended := bool(reached) or time % 5 == 4:
                break
        assert row["next", "reward"].item() == pytest.approx(total.item(), abs=1e-6)
        assert row["next", "terminated"].item() == row["next", "done"].item() == ended
        assert row["next", "observation", "observation"] == time % 5 + 1
        assert row.get("steps_to_next_obs", 1) == count


def test_an_ending_at_the_old_goal_is_no_termination_for_a_new_one():
    pytest.importorskip("stable_baselines3")
    from stable_baselines3.common.envs import BitFlippingEnv

    class Flips(BitFlippingEnv):
        def compute_terminated(self, achieved_goal, desired_goal, info):
            return self.compute_reward(achieved_goal, desired_goal, info) == 0

    options = {"env": {"n_bits": 2, "max_steps": 9}, "goal_selection_strategy": "episode"}
    _, _, replay = played(Flips, 30, **options)
    sample = replay.sample(999)
    following, stored = sample["next"], replay[sample["index"]]["next"]
    reached = (
        following["observation", "achieved_goal"] == following["observation", "desired_goal"]
    ).all(-1, keepdim=True)
    assert torch.equal(following["terminated"], reached)
    assert torch.equal(following["reward"], reached.float() - 1)
    assert (stored["terminated"] & ~reached).any()
    assert torch.equal(following["done"], stored["done"] | reached)
    assert torch.equal(following["done"], following["terminated"] | following["truncated"])


@pytest.mark.parametrize(
    ("id", "options"),
    [
        (
            "gymnasium_robotics:PointMaze_UMaze-v3",
            {"continuing_task": False, "max_episode_steps": 40},
        ),
        ("highway_env:parking-v0", {}),
    ],
    ids=["maze", "parking"],
)
def test_real_envs_agree_step_by_step(id, options):
    pytest.importorskip(id.partition(":")[0])
    _, _, replay = played(id, 50 if options else 8, num_envs=2, env=options)
    sample, own = replay.sample(40)["next"], gymnasium.make(id, **options).unwrapped
    goals = [sample["observation", x].double().numpy() for x in ("achieved_goal", "desired_goal")]
    expected = [own.compute_reward(*pair, {}) for pair in zip(*goals, strict=True)]
    np.testing.assert_allclose(column(sample, "reward"), expected, atol=1e-5)
    assert len(set(expected)) > 1
    if options:
        assert column(sample, "terminated") == [x == 1 for x in expected]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"env.num_workers": 2},
        {"collector.name": "sync"},
        {"env.transforms": ["step-counter"]},
    ],
    ids=str,
)
def test_it_asks_the_runs_env_as_that_is_now(changes, caplog):
    recipe = merged(LINE, {"env": {"id": "goal_envs:Line"}})
    with rl_train.Trainer(recipe, overrides=changes, quiet=True) as trainer:
        trainer.run.set_env_attr("prize", 7.0)
        assert trainer.step()["updates"]
        assert {*column(trainer.run.components["buffer"].sample(99), "next", "reward")} == {0, 7}
    assert not caplog.records


@pytest.mark.parametrize("rows", [1, 2])
def test_a_method_that_takes_only_batches_gets_one_of_any_length(rows):
    class Batched(goal_envs.Line):
        def compute_reward(self, achieved_goal, desired_goal, info):
            return 0.0 if self.time else np.array([each["effort"] for each in info])

    env = rl_core.make("env", "gym", id=Batched, num_envs=1)
    env.reset()
    steps = env.observation_spec.unbatched(1).zero(rows)
    with pytest.raises(UsageError, match="reads 'effort'"):
        env.score_goals(steps)
    steps["info", "effort"] = 3 + torch.arange(rows)[:, None].float()
    assert torch.equal(env.score_goals(steps)["reward"], steps["info", "effort"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env": {"id": "CartPole-v1"}}, "dict with achieved_goal"),
        ({"env.id": "goal_envs:Unscored"}, "needs an env with a method compute_reward"),
        ({"env.id": "goal_envs:Unscored", "env.num_workers": 2}, "a method compute_reward"),
        ({"env.vectorization_mode": "async"}, "set env.num_workers"),
        ({"env.transforms": [{"name": "frame-stack", "N": 2}]}, "CatFrames changes them"),
        ({"sampler": {"name": "slice", "slice_len": 2}}, "breaks slices"),
        ({"module.memory": "gru", "learner.n_steps": 1}, "cannot go with replayed sequences"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_before_any_update(changes, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        rl_train.train(LINE, overrides=changes, out="run", quiet=True)
    assert not (tmp_path / "run").exists() or not rows("run")
