"""What a wrapper has learnt of the observations reaches every later use of the policy."""

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import SyncVectorEnv
from runs import TINY, assert_same_run
from safetensors.torch import load_file
from worked_tasks import QUICK, Sign

import rl_train
from rl_core import UsageError
from rl_envs import GymWrapper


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


class InStep(gymnasium.Wrapper):
    """The same, with no `observation` method for Gymnasium to call."""

    def __init__(self, env):
        super().__init__(env)
        self.mean, self.var, self.count = np.zeros(1), np.ones(1), 0
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,))

    def reset(self, **options):
        x, info = self.env.reset(**options)
        return OwnNormalizer.observation(self, x), info

    def step(self, action):
        x, *outcome = self.env.step(action)
        return OwnNormalizer.observation(self, x), *outcome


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
    "in step": {"env": {"id": Sign, "wrappers": [InStep]}},
    "async": {"env": {"id": as_cleanrl_does, "vectorization_mode": "async", "num_envs": 2}},
    "env workers": {"env": BY_NAME | {"num_workers": 2}},
    "collector workers": {"env": BY_NAME, "collector": {"name": "sync", "steps": 16}},
    "stacked": {"env": BY_NAME | {"transforms": [{"name": "frame-stack", "N": 2}]}},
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


class ByTheLargest(gymnasium.ObservationWrapper):
    def observation(self, x):
        self.largest = np.maximum(getattr(self, "largest", 1), x)
        return x / self.largest

    def reset(self, **options):
        self.episodes = getattr(self, "episodes", 0) + 1
        return super().reset(**options)


class Uncentred(OwnNormalizer):
    def observation(self, x):
        super().observation(x)
        return x / np.sqrt(self.var + 1e-8)


class Cushioned(OwnNormalizer):
    def observation(self, x):
        super().observation(x)
        return (x - self.mean) / (np.sqrt(self.var) + 0.1)


class Watching(OwnNormalizer):
    def observation(self, x):
        super().observation(x)
        return x


class FromTheStart(gymnasium.ObservationWrapper):
    def observation(self, x):
        if self.env.get_wrapper_attr("_elapsed_steps") == 0:
            self.first = x
        return x - self.first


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
        ([ByTheLargest], "adapts to the observations that it has seen"),
        ([Uncentred], "Uncentred does not normalise as a loaded policy would"),
        ([Cushioned], "Cushioned does not normalise as a loaded policy would"),
        (["NormalizeObservation"] * 2, "more than one wrapper normalises"),
    ],
)
def test_statistics_that_could_not_be_handed_on_are_refused(outer, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        rl_train.train({**TINY, "env": {"id": Sign, "wrappers": outer}}, out="run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("wrapper", [Jitter, Watching, FromTheStart])
def test_a_wrapper_whose_output_owes_nothing_to_earlier_episodes_is_let_be(wrapper):
    env = {"id": Sign, "max_episode_steps": 9, "wrappers": [wrapper]}
    assert rl_train.train({**TINY, "env": env}).frames
