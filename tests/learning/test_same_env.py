"""Training, evaluation, hindsight and the loaded policy meet the env as its author meant it."""

import random

import goal_envs
import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces, wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from runs import TINY, assert_same_run, rows
from safetensors.torch import load_file
from thorough import few
from torch.testing import assert_close
from worked_tasks import TeamTasks

import rl_core
import rl_train
from rl_core import UsageError
from rl_envs import GymEnv, GymWrapper
from rl_offpolicy import HindsightReplayBuffer, LazyTensorStorage


class Sign(gymnasium.Env):
    """One step, which pays 100 for saying if the observation is above 1,000."""

    observation_space, action_space = spaces.Box(0, 2000, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.above = self.np_random.integers(2)
        return np.float32([999 + 2 * self.above]), {}

    def step(self, action):
        return np.float32([1000]), 100.0 * (action == self.above), True, False, {}


class Unsaved(Sign, gymnasium.utils.EzPickle):
    pass


class OwnNormalizer(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.mean, self.var, self.count = np.zeros(1), np.ones(1), 0
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,))

    def observation(self, x):
        self.count += 1
        delta = x - self.mean
        self.mean = self.mean + delta / self.count
        self.var = self.var + (delta * (x - self.mean) - self.var) / self.count
        return (x - self.mean) / np.sqrt(self.var + 1e-8)


def as_cleanrl_does():
    env = wrappers.NormalizeObservation(Sign())
    env = wrappers.TransformObservation(env, lambda x: np.clip(x, -10, 10), env.observation_space)
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda x: np.clip(x, -10, 10))


BY_NAME = {"id": Sign, "wrappers": ["NormalizeObservation"]}
NORMALIZED = {
    "by name": {"env": BY_NAME},
    "as a class": {"env": {"id": Sign, "wrappers": [wrappers.NormalizeObservation]}},
    "in a function": {"env": {"id": as_cleanrl_does}},
    "one's own": {"env": {"id": Sign, "wrappers": [OwnNormalizer]}},
    "async": {"env": {"id": as_cleanrl_does, "vectorization_mode": "async", "num_envs": 2}},
    "env workers": {"env": BY_NAME | {"num_workers": 2}},
    "collector workers": {"env": BY_NAME, "collector": {"name": "sync", "steps": 16}},
    "stacked": {"env": BY_NAME | {"transforms": [{"name": "frame-stack", "N": 2}]}},
}
QUICK = {
    **TINY,
    "frames": 1000,
    "learner": {"learning_rate": 0.02},
    "loss": {"normalize_advantage": True},
}


@pytest.mark.parametrize("case", NORMALIZED)
def test_a_wrappers_statistics_reach_evaluation_and_the_loaded_policy(case, caplog):
    run = rl_train.train({**QUICK, "eval_frames": 900, **NORMALIZED[case]})
    assert (
        run.metrics["eval/return_mean"] == rl_train.evaluate(run, episodes=8)["return_mean"] == 100
    )
    assert 60 < run.metrics["return_mean"] <= 100  # in the env's own units
    raw = np.float32([[999], [1001]]).repeat(1 + (case == "stacked"), 1)
    assert rl_train.load_policy(run)(raw).tolist() == [0, 1]
    assert not caplog.text


def test_they_reach_an_export_and_a_run_that_starts_from_this_one():
    run = rl_train.train({**QUICK, **NORMALIZED["in a function"]}, out="run")
    raw = np.float32([[999], [1001], [1e6]])
    model = onnxruntime.InferenceSession(rl_train.export(run, "policy.onnx"))
    assert model.run(None, {"observation": raw})[0].tolist() == [0, 1, 1]
    policy = rl_train.load_policy(run)
    assert policy.value([1e6]) == policy.value([1100]) != policy.value([1001])  # the wrapper's clip
    with rl_train.Trainer(
        QUICK | NORMALIZED["in a function"], overrides={"init_from": "run"}
    ) as later:
        assert later.step()["return_mean"] >= run.metrics["return_mean"] - 8
    with pytest.raises(UsageError, match=r"init_from: .* this env does not have the same"):
        rl_train.train({**QUICK, "env": {"id": Sign}, "init_from": "run"})
    with pytest.raises(UsageError, match="the env of evaluation does not have the same"):
        rl_train.evaluate(run, overrides={"env.id": Sign})


def test_they_outlast_a_resume_even_where_the_simulator_cannot_be_saved():
    def count(run):
        carried = load_file(run.directory / f"checkpoints/{run.frames:012}/carried.safetensors")
        return float(carried["env.observation.count"])

    recipe = {**TINY, "env": BY_NAME | {"id": Unsaved}}
    first = rl_train.train(recipe, out="unsaved")
    assert count(rl_train.resume("unsaved", frames=384)) > count(first) > 60
    rl_train.train({**TINY, "env": BY_NAME}, out="parts")
    whole = rl_train.train({**TINY, "env": BY_NAME, "frames": 384})
    assert_same_run(whole, rl_train.resume("parts", frames=384))


def test_a_vector_wrappers_statistics_are_kept_too():
    vector = wrappers.vector.NormalizeObservation(SyncVectorEnv([Sign] * 8))
    run = rl_train.train(
        {**QUICK, "frames": 600, "env": GymWrapper(wrappers.vector.NormalizeReward(vector))}
    )
    assert 60 < run.metrics["return_mean"] <= rl_train.evaluate(run)["return_mean"] == 100
    assert rl_train.load_policy(run)([[999], [1001]]).tolist() == [0, 1]


class Drifting(gymnasium.ObservationWrapper):
    def observation(self, x):
        self.seen = getattr(self, "seen", 0) + x
        return x - self.seen / 1000


class Jitter(gymnasium.ObservationWrapper):
    def observation(self, x):
        self.latest = x + np.random.normal(size=1)
        return self.latest


def squashed(env):
    return wrappers.TransformObservation(env, np.tanh, env.observation_space)


@pytest.mark.parametrize(
    ("outer", "message"),
    [
        ([Drifting], "Drifting adapts to the observations that it has seen"),
        (["NormalizeObservation", squashed], "in a way that a loaded policy could not repeat"),
        (["NormalizeObservation"] * 2, "more than one wrapper normalises"),
    ],
)
def test_statistics_that_could_not_be_handed_on_are_refused(outer, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        rl_train.train({**TINY, "env": {"id": Sign, "wrappers": outer}}, out="run")
    assert not (tmp_path / "run").exists()


def test_a_wrapper_that_is_only_random_is_not_taken_for_one():
    assert rl_train.train({**TINY, "env": {"id": Sign, "wrappers": [Jitter]}}).frames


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
def test_a_vector_env_that_declares_no_mode_is_taken_as_it_behaves(options):
    env = GymWrapper(Undeclared(**options))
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


class LateMask(gymnasium.Env):
    """From its third step on, only the choice 2 is allowed."""

    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(3)
    mask = np.array([0, 0, 1], np.int8)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        illegal, self.time = self.time >= 2 and self.choice(action) != 2, self.time + 1
        info = {"action_mask": self.mask} if self.time >= 2 else {}
        return np.float32([self.time]), -1.0 * illegal, False, self.time == 5, info

    def choice(self, action):
        return action


class DictMask(LateMask):
    action_space = spaces.Dict(move=spaces.Discrete(3), force=spaces.Box(0, 1, (1,)))
    mask = {"move": LateMask.mask}  # noqa: RUF012

    def choice(self, action):
        return action["move"]


class InObservation(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        mask = spaces.MultiBinary(3)
        mask = spaces.Dict(move=mask) if isinstance(env.unwrapped.mask, dict) else mask
        self.observation_space = spaces.Dict(observation=env.observation_space, action_mask=mask)

    def reset(self, **options):
        return {"observation": self.env.reset()[0], "action_mask": self.unwrapped.mask}, {}

    def step(self, action):
        observation, *outcome, _ = self.env.step(action)
        return {"observation": observation, "action_mask": self.unwrapped.mask}, *outcome, {}


MASKED = {
    "late": lambda: {"id": LateMask},
    "late, by hand": lambda: GymWrapper(SyncVectorEnv([LateMask] * 2)),
    "of a Dict action": lambda: {"id": DictMask},
    "of a Dict action, observed": lambda: {"id": DictMask, "wrappers": [InObservation]},
    "behind a wrapper": lambda: {"id": LateMask, "wrappers": [InObservation, "FlattenObservation"]},
}


@pytest.mark.parametrize("case", MASKED)
def test_a_mask_is_kept_to_without_being_asked_for(case, caplog):
    run = rl_train.train({**TINY, "env": MASKED[case]()})
    assert {x["return_mean"] for x in rows(run)} == {0}
    assert rl_train.evaluate(run, episodes=8, stochastic=True)["return_mean"] == 0
    assert not caplog.text


def test_a_mask_that_comes_too_late_to_be_found_stops_the_run():
    class Later(LateMask):
        steps = 0

        def step(self, action):
            *outcome, info = super().step(action)
            self.steps += 1
            return *outcome, info if self.steps > 1100 else {}

    with pytest.raises(UsageError, match=r"set env\.action_mask to true"):
        rl_core.rollout(GymEnv(Later), 1200, break_when_any_done=False)


@pytest.mark.parametrize("emptied", [False, True])
def test_an_agent_whose_time_ran_out_is_valued_as_one_who_goes_on(emptied):
    class Cut(TeamTasks):
        def step(self, actions):
            seen, paid, *_ = super().step(actions)
            self.agents, info = [], {"action_mask": [0, 0, 0] if emptied else [1, 0, 1]}
            return seen, paid, *(dict.fromkeys(seen, x) for x in (False, True, info))

    env = rl_core.make("env", "pettingzoo", id=Cut, tasks=["a delayed reward"])
    last = rl_core.rollout(env, 1)[0]["next", "agent"]
    assert last["acted"].all()
    assert last["action_mask"].tolist() == [[True, emptied, True]] * 2


class Costly(goal_envs.Line):
    """A step costs 5, and 1 more unless it is at the goal."""

    def step(self, action):
        self.place, self.time = self.place + 1 + int(action), self.time + 1
        seen, info = self.observe(), {"cost": 5.0}
        reward = self.pay(seen["achieved_goal"], seen["desired_goal"], info)
        return seen, reward, self.crashed(), self.time == self.length, info

    def pay(self, *step):
        return self.compute_reward(*step)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return float((achieved_goal == desired_goal).all()) - 1 - info.get("cost", 0)


class Indexed(Costly):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return (float((achieved_goal == desired_goal).all()) - 6) * info["cost"] / 5


class InStep(Costly):
    def pay(self, achieved_goal, desired_goal, info):
        return self.compute_reward(achieved_goal, desired_goal, {}) - 5

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1) - 1.0


def replayed(id, **options):
    env = GymEnv(id, num_envs=2, **options)
    replay = HindsightReplayBuffer(env, storage=LazyTensorStorage(999))
    replay.extend(rl_core.rollout(env, 100, break_when_any_done=False))
    again = HindsightReplayBuffer(env, storage=LazyTensorStorage(999))
    again.load_state_dict(replay.state_dict())
    return torch.cat([x.sample(200) for x in (replay, again)])["next"]


def doubled(env):
    return wrappers.TransformReward(env, lambda x: 2 * x)


@pytest.mark.parametrize(
    ("id", "outer", "scale"),
    [(Costly, [], 1), (Indexed, [], 1), (InStep, [], 1), (Costly, [doubled], 2)],
)
def test_hindsight_pays_what_the_env_would_have(id, outer, scale):
    steps = replayed(id, wrappers=outer)
    reached = steps["observation", "achieved_goal"] == steps["observation", "desired_goal"]
    assert 0 < reached.sum() < len(reached)
    assert_close(steps["reward"], scale * (reached.float() - 6))


class Near(InStep):
    """Its goal is at 3, and ends the episode."""

    def observe(self):
        return super().observe() | {"desired_goal": np.array([3.0])}

    def crashed(self):
        return self.place == 3


def test_hindsight_ends_an_episode_at_the_new_goal_if_the_env_ends_at_its_own():
    steps = replayed(Near)
    reached = steps["observation", "achieved_goal"] == steps["observation", "desired_goal"]
    assert torch.equal(steps["terminated"], reached)
    assert (steps["observation", "desired_goal"][reached] != 3).any()


def test_hindsight_refuses_a_bonus_that_compute_reward_lacks():
    class Bonus(Near):
        def pay(self, *step):
            return super().pay(*step) + 10 * self.crashed()

    with pytest.raises(UsageError, match="depends on the goal in a way that its compute_reward"):
        replayed(Bonus)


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
