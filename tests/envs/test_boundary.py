"""What an env hands us is converted without loss or refused, however the env is run."""

import contextlib
import functools
import multiprocessing
import pickle
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from hypothesis import given
from hypothesis import strategies as st
from runs import TINY
from scripted import Scripted, ScriptedTeam
from tensordict import TensorDict
from toys import GymCounter

import rl_core
import rl_train
from rl_core import SerialEnv, UsageError, rollout
from rl_envs import CatFrames, GrayScale, GymEnv, GymWrapper, Resize, TransformedEnv
from rl_marl import PettingZooEnv

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN", "ignore:.*ERROR")
WAYS = ["alone", "sync", "async", "team"]
GRID, BYTES = spaces.Box(0, 9, (2, 3)), spaces.Box(0, 255, (2,), np.uint8)


def played(way, *args, steps=1, action_mask=None, **options):
    """The last row's steps, with `next` as a single agent has it."""
    if way == "team":
        env = PettingZooEnv(lambda: ScriptedTeam(*args, **options), action_mask=action_mask)
        result = rollout(env, steps)
        return result["red"].set("next", result["next", "red"])[:, -1]
    mode = {} if way == "alone" else {"num_envs": 2, "vectorization_mode": way}
    env = GymEnv(
        lambda: Scripted(*args, **options),
        disable_env_checker=True,
        action_mask=action_mask,
        **mode,
    )
    with contextlib.closing(env):
        result = rollout(env, steps)
    return result[-1] if mode else result


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("script", "message"),
    [
        ({"space": GRID, "observation": [[1, 4], [2, 5], [3, 6]]}, r"\[3, 2\], expected \[2, 3\]"),
        ({"space": BYTES, "observation": [0.25, 0.75]}, "0.25, which does not fit in uint8"),
        ({"space": spaces.Dict(a=BYTES), "observation": {"a": [1, -1]}}, r"\.a holds -1"),
        ({"space": spaces.Dict(a=BYTES), "observation": {"b": [1, 1]}}, "has no entry 'a'"),
        ({"space": spaces.Tuple([GRID]), "observation": (np.ones(3),)}, r"\.0 has shape \[3\]"),
        ({"space": spaces.Discrete(2, start=1), "observation": 0}, "choices from 1 to 2"),
        ({"reward": None}, "reward holds None"),
        ({"reward": 1e39}, "reward has a number .* too large for float32"),
        ({"reward": np.ones(2)}, r"reward has shape \[2\], expected \[\]"),
        ({"terminated": "False"}, "terminat.* holds 'False'"),
        ({"truncated": 0.5}, "truncat.* holds 0.5"),
        ({"first_info": {"action_mask": [1]}}, r"action_mask has shape \[1\] for 2 choices"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_data_that_would_change_is_refused(way, script, message):
    with pytest.raises(UsageError, match=message):
        played(way, **script)


@pytest.mark.parametrize("way", WAYS)
def test_data_in_another_form_is_converted_without_loss(way):
    space = spaces.Dict(
        wide=spaces.Box(0, 2**64 - 1, (1,), np.uint64),
        narrow=spaces.Box(0, 9, (), np.int16),
        half=spaces.Box(0, 1, (2,), np.float16),
        parts=spaces.Tuple([BYTES, spaces.Discrete(3, start=-1)]),
    )
    observation = {
        "wide": 2**62 + 1,
        "narrow": [70_000],
        "half": torch.tensor([[0.1], [7.0]]),
        "parts": [np.array([2.0, 1.0])[::-1], np.array([1])],
    }
    script = {"reward": np.array([[True]]), "terminated": np.ones(1)}
    step = played(way, space, observation, **script)[0]["next"]
    assert {key: x.tolist() for key, x in step["observation"].flatten_keys().items()} == {
        "wide": [2**62 + 1],
        "narrow": 70_000,
        "half": [np.float32(0.1), 7],
        "parts.0": [1, 2],
        "parts.1": 2,
    }
    assert (step["reward"].tolist(), step["terminated"].tolist()) == ([1.0], [True])


SHAPES = st.lists(st.integers(1, 2), max_size=2).map(tuple)
LEAVES = st.one_of(
    st.builds(spaces.Box, st.just(0), st.just(1), SHAPES, st.sampled_from(["f2", "f8", "u2", "?"])),
    st.builds(spaces.Discrete, st.integers(1, 9), start=st.integers(-3, 3)),
    st.builds(lambda n, x: spaces.MultiDiscrete([n, 2], start=[x, 1]), *[st.integers(1, 9)] * 2),
    st.builds(spaces.MultiBinary, st.integers(1, 3)),
)
SPACES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("abc"), inner, min_size=1).map(spaces.Dict)
    ),
    max_leaves=4,
)


def as_lists(space, value):
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
        return {str(key): as_lists(space[key], value[key]) for key in keys}
    return (np.float32(value) - np.float32(getattr(space, "start", 0))).tolist()


def lists_in(td):
    return td.tolist() if torch.is_tensor(td) else {key: lists_in(x) for key, x in td.items()}


@given(SPACES, st.integers(1, 3))
def test_any_space_reaches_the_batch_as_the_env_gave_it(space, rows):
    env = GymEnv("Echo-v0", num_envs=rows, observation_space=space, action_space=spaces.Discrete(2))
    env.set_seed(0)
    steps = rollout(env, 2)
    for row, echo in enumerate(env.gym_env.envs):
        for time, value in enumerate(echo.unwrapped.seen[1:]):
            assert lists_in(steps["next", "observation"][row, time]) == as_lists(space, value)


class OldStep(Scripted):
    def step(self, action):
        return 0, 0.0, False, {}


class OldReset(Scripted):
    def reset(self, *, seed=None, options=None):
        return np.zeros(2)


@pytest.mark.parametrize("options", [{}, {"num_envs": 2, "max_episode_steps": 5}])
@pytest.mark.parametrize(
    ("id", "message"), [(OldStep, "step returns 4 values"), (OldReset, r"\(observation, info\)")]
)
def test_the_old_api_is_named(id, message, options):
    with pytest.raises(UsageError, match=message):
        rollout(GymEnv(id, **options), 1)


TWO = spaces.MultiDiscrete([2, 3], start=[5, 0])
MASKS = {
    "flat": np.array([0, 1, 0, 0, 1], np.float32),
    "parts": (np.array([0, 1], np.int8), np.array([0, 0, 1], np.int8)),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("form", MASKS)
def test_a_mask_is_kept_to_in_every_form(way, form):
    info = {"action_mask": MASKS[form]}
    steps = played(way, actions=TWO, info=info, first_info=info, steps=3)
    assert steps["action"].tolist() == [[1, 2]] * 3


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", ["late", "dict", "binary"])
def test_a_mask_is_kept_to_or_refused_but_never_ignored(way, case):
    actions, mask = {
        "late": (spaces.Discrete(9), np.arange(9) == 4),
        "dict": (spaces.Dict(go=spaces.Discrete(9), force=GRID), {"go": np.arange(9) == 4}),
        "binary": (spaces.MultiBinary(2), [0, 1]),
    }[case]
    play = functools.partial(played, way, actions=actions, info={"action_mask": mask}, steps=4)
    play(action_mask=False)
    with pytest.raises(UsageError, match=r"an action mask.*set env\.action_mask"):
        play()
    if case == "binary":
        with pytest.raises(UsageError, match=r"masks need Discrete|cannot be kept to"):
            play(action_mask=True)
    else:
        key = ("action", "go") if case == "dict" else "action"
        assert play(action_mask=True)[key][1:].tolist() == [4] * 3


@pytest.mark.parametrize("team", [False, True])
def test_a_loaded_policy_takes_what_training_took(team):
    def make():
        info = {"action_mask": MASKS["flat"]}
        script = {"actions": TWO, "terminated": True, "info": info, "first_info": info}
        return (ScriptedTeam if team else Scripted)(BYTES, [1, 2], **script)

    env = {"name": "pettingzoo" if team else "gym", "id": make, "num_envs": 2}
    policy = rl_train.load_policy(rl_train.train({**TINY, "frames": 32, "env": env}, quiet=True))

    def act(observation, mask):
        if not team:
            return policy({"observation": observation, "action_mask": mask}).tolist()
        inputs = {"observation": [observation] * 2, "action_mask": [mask] * 2}
        return policy({"red": inputs})["red"]["action"][1].tolist()

    for mask in MASKS.values():
        assert act(np.array([2.0, 1.0])[::-1], mask) == [6, 2]
    assert act([[1], [2]], ([1, 0], [0, 1, 0])) == [5, 1]
    with pytest.raises(UsageError, match=r"observation' holds 0\.25"):
        act([0.25, 0.75], MASKS["flat"])


def test_a_loaded_policy_takes_a_dict_observation_with_its_mask_in_it():
    space = spaces.Dict(a=BYTES, b=spaces.Discrete(2), action_mask=spaces.MultiBinary(2))
    raw = {"a": np.ones(2, np.uint8), "b": 1, "action_mask": np.array([0, 1], np.int8)}
    env = {"id": lambda: Scripted(space, raw, terminated=True), "num_envs": 2}
    policy = rl_train.load_policy(rl_train.train({**TINY, "frames": 32, "env": env}, quiet=True))
    assert (policy(raw), policy(raw | {"action_mask": [1, 0]})) == (1, 0)
    with pytest.raises(UsageError, match="holds 2, which is not one of the choices"):
        policy(raw | {"b": torch.tensor(2)})


class Reuses(gymnasium.Env):
    """Counts up from its seed, in an array that all its copies share."""

    observation_space, action_space = spaces.Box(0, 99, (1,)), spaces.Discrete(2)
    buffer = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.buffer[:] = self.count = self.first = self.first if seed is None else seed
        return self.buffer, {}

    def step(self, action):
        self.buffer[:] = self.count = self.count + 1
        return self.buffer, 0.0, self.count % 3 == 0, False, {}


def test_a_reused_array_is_read_before_it_is_overwritten():
    env = GymEnv(Reuses, num_envs=2, action_mask=False)
    env.set_seed(0)
    steps = rollout(env, 4, break_when_any_done=False)
    assert steps["observation"][..., 0].tolist() == [[0, 1, 2, 0], [1, 2, 1, 2]]
    assert steps["next", "observation"][..., 0].tolist() == [[1, 2, 3, 1], [2, 3, 2, 3]]


class Eats(GymCounter):
    def __init__(self, food):
        super().__init__()
        self.food = food

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.food["left"].pop(), *rest


class Tips(gymnasium.RewardWrapper):
    def __init__(self, env, tips):
        super().__init__(env)
        self.tips = tips

    def reward(self, reward):
        return reward + self.tips.pop()


def test_copies_do_not_share_their_options():
    food, tips = {"left": [1, 2, 3, 4]}, [10, 20, 30, 40]
    env = GymEnv(Eats, num_envs=2, food=food, wrappers=[{"name": Tips, "tips": tips}])
    assert rollout(env, 2)["next", "reward"][..., 0].tolist() == [[44, 33]] * 2
    assert (len(food["left"]), len(tips)) == (4, 4)


@pytest.mark.parametrize(
    ("key", "one", "other"),
    [
        ("space", spaces.Discrete(3), spaces.Discrete(3, start=1)),
        ("space", spaces.Dict(a=GRID), spaces.Dict(a=BYTES)),
        ("actions", spaces.Box(0, 1), spaces.Box(0, 2)),
    ],
)
def test_copies_whose_spaces_differ_are_refused(key, one, other):
    each = iter([one, other])
    with pytest.raises(UsageError, match="differ in their"):
        GymEnv(lambda: Scripted(**{key: next(each)}), num_envs=2)


def test_serial_envs_must_be_alike_and_apart():
    def make(high):
        return lambda: GymWrapper(Scripted(actions=spaces.Box(0, np.float32(high))))

    with pytest.raises(UsageError, match="env 1 has"):
        SerialEnv(2, [make([1, 2]), make([2, 1])])
    env = make([1])()
    with pytest.raises(UsageError, match="would share one env"):
        SerialEnv(2, lambda: env)


def test_a_spawned_copy_finds_the_users_files(monkeypatch):
    Path("maze.py").write_text(
        "import gymnasium\n"
        "class Maze(gymnasium.Env):\n"
        "    observation_space = action_space = gymnasium.spaces.Discrete(2)\n"
        "    def reset(self, seed=None, options=None): return 0, {}\n"
        "    def step(self, action): return 1, 3.0, False, False, {}\n"
    )
    Path("twice.py").write_text(
        "import gymnasium\n"
        "class Twice(gymnasium.RewardWrapper):\n"
        "    def reward(self, reward): return 2 * reward\n"
    )
    spawn = multiprocessing.get_context("spawn")
    monkeypatch.setattr(multiprocessing, "get_context", lambda method=None: spawn)
    options = {"num_envs": 1, "vectorization_mode": "async", "wrappers": ["twice.py:Twice"]}
    with contextlib.closing(GymEnv("maze.py:Maze", **options)) as env:
        assert isinstance(env.gym_env.processes[0], spawn.Process)
        assert rollout(env, 1)["next", "reward"].item() == 6


def test_a_masked_envs_state_from_the_first_release_goes_on():
    stored = Path(__file__).with_name("stored_states") / "0.1.0-taxi.pickle"
    state, observations, masks = pickle.loads(stored.read_bytes())
    env = GymEnv("Taxi-v4", num_envs=2)
    env.load_state_dict(state)
    now = env.reset(TensorDict(_reset=torch.zeros(2, 1, dtype=torch.bool), batch_size=[2]))
    assert (now["observation"].tolist(), now["action_mask"].tolist()) == (observations, masks)


def test_a_vector_form_that_takes_no_time_limit(monkeypatch):
    def vector(num_envs):
        return gymnasium.vector.SyncVectorEnv([functools.partial(GymCounter, 99)] * num_envs)

    spec = EnvSpec(
        "Long-v0", lambda: GymCounter(99), max_episode_steps=4, vector_entry_point=vector
    )
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert rollout(GymEnv("Long-v0", num_envs=2), 9).shape == (2, 4)
    with pytest.raises(UsageError, match="does not take max_episode_steps"):
        GymEnv("Long-v0", num_envs=2, vectorization_mode="vector_entry_point")


def test_ataris_vector_form_learns_from_clipped_rewards_and_reports_the_score():
    env = GymEnv("ALE/Asterix-v5", num_envs=1, vectorization_mode="vector_entry_point")
    env.set_seed(0)
    steps = rollout(env, 150)
    for key, clipping in (("raw_reward", False), ("reward", True)):
        theirs = gymnasium.make_vec("ALE/Asterix-v5", 1, reward_clipping=clipping)
        theirs.reset(seed=0)
        expected = [theirs.step(action.numpy())[1].item() for action in steps["action"].T]
        assert steps["next", key].flatten().tolist() == expected
        assert max(expected) == (1 if clipping else 50)


def test_ataris_older_ids_are_found_in_a_fresh_process():
    subprocess.run([sys.executable, "-c", "import rl_envs; rl_envs.GymEnv('Pong-v4')"], check=True)


def test_atari_skips_a_range_of_frames():
    env = GymEnv("ALE/Pong-v5", num_envs=1, frameskip=[2, 5])
    rollout(env, 20)
    assert 40 < env.gym_env.envs[0].unwrapped.ale.getEpisodeFrameNumber() < 80


PICTURE = spaces.Box(0, 255, (64, 64, 3), np.uint8)


@pytest.mark.parametrize(
    ("transforms", "shape"),
    [
        ([Resize(8192), GrayScale()], (8192, 8192, 1)),
        ([Resize(4000, 3000), CatFrames(1024)], (3000, 4000, 3072)),
    ],
)
def test_specs_are_worked_out_without_making_an_observation(transforms, shape):
    spec = GymWrapper(Scripted(PICTURE)).observation_spec.batched(65_536)
    for transform in transforms:
        spec = transform.transform_spec(spec, [()])
    assert spec["observation"].shape == (65_536, *shape)


def test_sizes_that_no_machine_has_are_refused():
    with pytest.raises(UsageError, match=r"after (Resize|CatFrames), needs .* env\.transforms"):
        TransformedEnv(
            GymEnv(lambda: Scripted(PICTURE), num_envs=64), [Resize(8192), CatFrames(1024)]
        )
    large = spaces.Box(0, 255, (4000, 4000), np.uint8)
    with pytest.raises(UsageError, match=r"65,536 copies.* lower num_envs"):
        GymEnv(lambda: Scripted(large, first=0), num_envs=65_536)


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_a_flag_of_several_values_is_named(zeros):
    class TwoFlags(gymnasium.Wrapper):
        def step(self, action):
            observation, reward, _, *rest = super().step(action)
            return observation, reward, zeros(2), *rest

    with pytest.raises(UsageError, match=r"the env's terminated has shape \[2\]"):
        rl_core.rollout(GymWrapper(TwoFlags(gymnasium.make("CartPole-v1"))), 1)
