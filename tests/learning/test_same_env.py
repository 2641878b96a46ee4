"""Training, evaluation and the loaded policy meet the env as its author meant it."""

import random

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from runs import TINY, rows
from thorough import few
from torch.testing import assert_close
from worked_tasks import QUICK, Sign

import rl_core
import rl_train
from rl_core import UsageError
from rl_envs import BatchedEnv, GymEnv, GymWrapper


class Echo(gymnasium.Env):
    """Pays 1 for the action that is 6 less than what it shows."""

    observation_space, action_space = spaces.Discrete(3, start=5), spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = 5 + self.np_random.integers(3)
        return self.shown, {}

    def step(self, action):
        return 5, float(action == self.shown - 6), True, False, {}


@pytest.mark.parametrize(
    "env",
    few([{}, {"vectorization_mode": "async", "num_envs": 2}, {"num_workers": 2}], {}),
    ids=str,
)
def test_a_loaded_policy_numbers_choices_as_the_simulator_does(env):
    run = rl_train.train({**QUICK, "env": {"id": Echo, **env}})
    policy = rl_train.load_policy(run)
    assert [policy(x) for x in (5, 6, 7)] == [-1, 0, 1]
    program = torch.export.load(rl_train.export(run, "policy.pt2")).module()
    assert program(torch.tensor([5, 6, 7])).tolist() == [-1, 0, 1]
    with pytest.raises(UsageError, match="not one of the choices from 5 to 7"):
        policy(0)


def test_choices_keep_their_start_through_processes_and_stacking():
    env = rl_core.make("env", "gym", id=Echo, num_envs=2, vectorization_mode="async")
    stacked = rl_core.make(
        "adapter", "transformed", env, rl_core.make("transform", "frame-stack", N=2)
    )
    assert stacked.observation_spec["observation"].start.tolist() == [[5, 5], [5, 5]]
    assert {
        *rl_core.rollout(stacked, 30, break_when_any_done=False)["observation"].flatten().tolist()
    } == {0, 1, 2}
    env.close()


class Undeclared(VectorEnv):
    """Episodes are 5 steps that pay 1, and the observation is the step."""

    def __init__(self, final="final_obs", same_step=True):
        self.num_envs, self.final, self.same_step = 2, final, same_step
        self.single_observation_space, self.single_action_space = (
            spaces.Box(0, 5, (1,)),
            spaces.Discrete(2),
        )
        self.action_space = spaces.MultiDiscrete([2, 2])

    def reset(self, *, seed=None, options=None):
        self.time = np.zeros((2, 1), np.float32)
        return self.time, {}

    def step(self, actions):
        filler = self.time[:, 0] == 5
        self.time = (self.time + 1) * ~filler[:, None]
        ended, info = self.time[:, 0] == 5, {}
        if self.same_step and ended.any():
            info = {self.final: self.time} if self.final else {}
            self.reset()
        return self.time, 1.0 * ~filler, np.zeros(2, bool), ended, info


@pytest.mark.parametrize(
    "options", [{}, {"final": "final_observation"}, {"same_step": False}], ids=str
)
@pytest.mark.parametrize("wrap", [GymWrapper, BatchedEnv])
def test_a_vector_env_that_declares_no_mode_is_taken_as_it_behaves(wrap, options, monkeypatch):
    monkeypatch.setitem(VectorEnv.metadata, "autoreset_mode", "NextStep")  # as Atari's leaves it
    env = wrap(Undeclared(**options))
    steps = rl_core.rollout(env, 12, break_when_any_done=False)
    assert {*steps["next", "observation"][steps["next", "done"]].tolist()} == {5}
    run = rl_train.train({**TINY, "env": env})
    assert (
        {x["return_mean"] for x in rows(run)}
        == {rl_train.evaluate(run, episodes=4)["return_mean"]}
        == {5}
    )


def test_one_that_restarts_at_once_and_gives_no_last_observation_stops_the_run():
    with pytest.raises(UsageError, match="restarts a row in the step that ends its episode"):
        rl_train.train({**TINY, "env": GymWrapper(Undeclared(final=None))})


def test_a_last_observation_outlasts_a_reset_into_the_same_array():
    class Reusing(Sign):
        def reset(self, **options):
            self.array = getattr(self, "array", np.zeros(1, np.float32))
            self.array[:] = 1
            return self.array, {}

        def step(self, action):
            self.array[:] = 2
            return self.array, 0.0, False, True, {}

    env = GymWrapper(SyncVectorEnv([Reusing] * 2, autoreset_mode=AutoresetMode.SAME_STEP))
    assert (rl_core.rollout(env, 3, break_when_any_done=False)["next", "observation"] == 2).all()


SHARED = np.random.default_rng(0)


class Dice(gymnasium.Env):
    """Shows a draw from each kind of generator that it did not get a seed for."""

    observation_space, action_space = spaces.Box(0, 1, (6,)), spaces.Box(0, 1, (1,))

    def __init__(self, given):
        self.given, self.layout = given, np.random.random()

    def reset(self, *, seed=None, options=None):
        draws = [
            np.random.random(),
            random.random(),
            torch.rand(()),
            SHARED.random(),
            self.given.random(),
        ]
        return np.float32([*draws, self.layout]), {}


@pytest.mark.parametrize("apart", [{"vectorization_mode": "async"}, {"num_workers": 2}], ids=str)
def test_copies_in_processes_draw_their_own_numbers_and_repeat_with_the_seed(apart):
    def first_observations():
        env = {"id": Dice, "given": np.random.default_rng(0), "num_envs": 2, **apart}
        with rl_train.Trainer({**TINY, "env": env}) as trainer:
            return trainer.run.components["env"].reset()["observation"]

    one, other = seen = first_observations()
    assert (one != other).all()
    assert_close(first_observations(), seen)


def test_copies_of_an_instance_draw_their_own_numbers():
    one, other = GymEnv(Dice(np.random.default_rng()), num_envs=2).reset()["observation"]
    assert one[4] != other[4]


class Heavy(gymnasium.Env):
    """It holds a MuJoCo env, whose masses it draws for each episode."""

    def __init__(self):
        self.inner = gymnasium.make("InvertedPendulum-v5")
        self.observation_space, self.action_space = (
            self.inner.observation_space,
            self.inner.action_space,
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.inner.unwrapped.model.body_mass[1] = self.mass = self.np_random.uniform(5, 20)
        return self.inner.reset(seed=seed)

    def step(self, action):
        assert self.inner.unwrapped.model.body_mass[1] == self.mass
        return self.inner.step(action)


def test_a_simulator_inside_an_env_of_ones_own_is_reset_on_resuming(caplog):
    rl_train.train({**TINY, "frames": 1, "env": {"id": Heavy, "num_envs": 2}}, out="run")
    assert rl_train.resume("run", frames=64).frames == 64
    assert "its episodes start afresh" in caplog.text


def test_copies_of_a_mujoco_instance_have_its_settings_or_are_refused():
    env = gymnasium.make("InvertedPendulum-v5")
    env.unwrapped.frame_skip = 7
    assert GymEnv(env, num_envs=2).gym_env.envs[1].unwrapped.frame_skip == 7
    env.unwrapped.model.body_mass[1] = 20
    with pytest.raises(UsageError, match="model of this InvertedPendulumEnv was changed"):
        GymEnv(env, num_envs=2)


class OwnLimit(Sign):
    def __init__(self, max_episode_steps=20):
        self.limit = max_episode_steps

    def reset(self, **options):
        self.time = 0
        return super().reset(**options)

    def step(self, action):
        self.time += 1
        return np.float32([0]), 0.0, False, self.time == self.limit, {}


@pytest.mark.parametrize(
    "id",
    [lambda: gymnasium.make("Pendulum-v1"), gymnasium.make("Pendulum-v1"), OwnLimit],
    ids=["function", "instance", "class"],
)
@pytest.mark.parametrize("limit", [10, 300])
def test_episodes_are_as_long_as_asked(id, limit):
    assert len(rl_core.rollout(GymEnv(id, max_episode_steps=limit), 999)) == limit


@pytest.mark.parametrize(
    ("id", "limit", "length"),
    [
        ("Foraging-5x5-2p-1f-v3", 100, 100),
        ("Foraging-5x5-2p-1f-v3", None, 50),
        ("rware-tiny-2ag-v2", 510, 510),
    ],
)
def test_a_teams_time_limit_is_as_asked_and_is_a_truncation(id, limit, length):
    env = rl_core.make("env", "gym-team", id=id, max_episode_steps=limit)
    steps = rl_core.rollout(env, 999, lambda td: td.update(env.action_spec.zero()))
    assert len(steps) == length
    assert steps["next", "truncated"][-1] and not steps["next", "terminated"].any()  # noqa: PT018


class Optioned(Sign):
    def __init__(self, noise=None, labels=(), limit=10, size: int | None = 3, scale=1.0):
        self.given = [noise, labels, limit, size, scale]

    def options(self):
        return self.given


def test_an_envs_options_arrive_as_they_were_written_also_on_resuming():
    env = {
        "id": Optioned,
        "noise": "none",
        "labels": ["None", None],
        "limit": "none",
        "size": "none",
        "scale": None,
    }
    expected = ["none", ["None", None], None, None, None]
    with rl_train.Trainer({**TINY, "env": env}, out="run") as trainer:
        assert trainer.run.env_method("options")[0] == expected
    with rl_train.Trainer.resume("run") as trainer:
        assert trainer.run.env_method("options")[0] == expected
