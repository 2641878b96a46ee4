import copy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from runs import TINY, rows, untimed
from toys import Counter, Echo, GymCounter

import rl_core.nn
import rl_train
from rl_core import SerialEnv, UsageError, rollout
from rl_core.testing import check_env
from rl_envs import (
    CatFrames,
    GrayScale,
    GymEnv,
    GymWrapper,
    Resize,
    RewardClipping,
    RewardSum,
    StepCounter,
    Transform,
    TransformedEnv,
)


def press(td):
    return td.set("action", torch.ones(td.batch_size, dtype=torch.int64))


def play(env, steps, policy=None):
    env.set_seed(0)
    torch.manual_seed(0)
    return rollout(env, steps, policy, break_when_any_done=False)


def counters(lengths, mode):
    makers = [lambda x=x: GymCounter(x) for x in lengths]
    if mode == "serial":
        return SerialEnv(len(lengths), [lambda x=x: Counter(x) for x in lengths])
    return GymWrapper(gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=mode))


@given(
    lengths=st.lists(st.integers(1, 6), min_size=1, max_size=3),
    mode=st.sampled_from(["serial", "Disabled", "SameStep", "NextStep"]),
    size=st.integers(1, 4),
    limit=st.none() | st.integers(1, 5),
    policy=st.sampled_from([None, press]),
)
def test_each_row_equals_a_naive_account_of_its_own_episode(lengths, mode, size, limit, policy):
    def stack(count, episode):
        return [x for i in range(count - size + 1, count + 1) for x in (max(i, 0), episode)]

    limit = None if mode == "NextStep" else limit
    transforms = [RewardClipping(0, 0.5), RewardSum(), StepCounter(limit), CatFrames(size)]
    env = TransformedEnv(counters(lengths, mode), transforms)
    for length, row in zip(lengths, play(env, 14, policy), strict=True):
        episode, count, total = 0, 0, 0.0
        for step in row:
            if not step.get("mask", True):
                continue
            assert step["observation"].tolist() == stack(count, episode)
            assert (step["step_count"], step["episode_reward"]) == (count, total)
            count, total = count + 1, total + int(step["action"]) / 2
            following = step["next"]
            assert following["observation"].tolist() == stack(count, episode)
            assert (following["step_count"], following["episode_reward"]) == (count, total)
            assert following["raw_reward"] == step["action"] == 2 * following["reward"]
            assert following["done"] == (count in (length, limit))
            if count == limit:
                assert following["truncated"]
                assert count == length or not following["terminated"]
            if following["done"]:
                episode, count, total = episode + 1, 0, 0.0


def test_torchrl_gives_the_same():
    from torchrl import envs

    theirs = envs.TransformedEnv(
        envs.GymEnv("CartPole-v1", categorical_action_encoding=True),
        envs.Compose(
            envs.RewardClipping(0, 0.5),
            envs.RewardSum(),
            envs.StepCounter(7),
            envs.CatFrames(3, dim=-1, in_keys=["observation"]),
        ),
    )
    theirs.base_env._env.reset(seed=0)
    expected = theirs.rollout(20, press, break_when_any_done=False)
    transforms = [RewardClipping(0, 0.5), RewardSum(), StepCounter(7), CatFrames(3)]
    ours = TransformedEnv(GymEnv("CartPole-v1"), transforms)
    ours.set_seed(0)
    ours.reset()
    actual = rollout(ours, 20, press, break_when_any_done=False)
    for key in ("observation", "step_count", "episode_reward"):
        torch.testing.assert_close(actual[key], expected[key])
    for key, value in expected["next"].items():
        torch.testing.assert_close(actual["next", key], value)


def test_a_limit_works_on_cartpole_whose_own_vector_form_cannot_be_cut():
    env = TransformedEnv(GymEnv("CartPole-v1", num_envs=4), StepCounter(5))
    assert (play(env, 10)["next", "truncated"][..., 0] == (torch.arange(10) % 5 == 4)).all()
    insisted = GymEnv("CartPole-v1", num_envs=4, vectorization_mode="vector_entry_point")
    with pytest.raises(UsageError, match="max_episode_steps"):
        TransformedEnv(insisted, StepCounter(5))


def pictures(shape, dtype=np.uint8):
    space = spaces.Box(0, 255 if dtype is np.uint8 else 1, shape, dtype)
    return GymWrapper(Echo(space, spaces.Discrete(2)))


@pytest.mark.parametrize("first", [False, True])
def test_grey_and_resize_agree_with_pillow(first):
    def seen(*transforms):
        env = TransformedEnv(pictures((3, 30, 40) if first else (30, 40, 3)), transforms)
        env.set_seed(0)
        image = env.reset()["observation"]
        assert image.dtype == torch.uint8
        return (image.movedim(0, -1) if first else image).numpy()

    original = Image.fromarray(seen())
    assert np.abs(seen(GrayScale())[..., 0] - np.array(original.convert("L"), int)).max() <= 1
    smaller = np.array(original.resize((16, 9), Image.Resampling.BILINEAR), int)
    assert np.abs(seen(Resize(16, 9)) - smaller).max() <= 1


@pytest.mark.parametrize(
    ("source", "transforms", "shape"),
    [
        ([(30, 40, 3)], [GrayScale(), Resize(12), CatFrames(4)], (12, 12, 4)),
        ([(3, 30, 40)], [CatFrames(2), Resize(12, 10)], (6, 10, 12)),
        ([(30, 40)], [Resize(12), CatFrames(4)], (12, 12, 4)),
        ([(9, 9, 3), np.float32], [GrayScale(), Resize(20)], (20, 20, 1)),
        ("FrozenLake-v1", [CatFrames(3), StepCounter(4)], (2, 3)),
        ("Pendulum-v1", [CatFrames(2), RewardClipping(-1)], (2, 6)),
        ("CartPole-v1", [CatFrames(2), RewardSum(), StepCounter()], (2, 8)),
    ],
)
def test_specs_stay_true(source, transforms, shape):
    env = GymEnv(source, num_envs=2) if isinstance(source, str) else pictures(*source)
    env = TransformedEnv(env, transforms)
    assert env.observation_spec["observation"].shape == shape
    check_env(env, steps=25)


def test_only_the_images_of_a_dict_are_resized():
    space = spaces.Dict(camera=spaces.Box(0, 255, (20, 20, 3), np.uint8), speed=spaces.Box(0, 1))
    env = TransformedEnv(GymWrapper(Echo(space, spaces.Discrete(2))), Resize(8))
    assert env.reset()["observation", "camera"].shape == (8, 8, 3)
    check_env(env, steps=10)


@pytest.mark.parametrize("name", ["vmas", "pettingzoo"])
def test_teams(name):
    options = (
        {"scenario": "navigation", "num_envs": 2}
        if name == "vmas"
        else {"id": "mpe2.simple_spread_v4"}
    )
    transforms = [CatFrames(2), RewardClipping(-0.1, 0.1), RewardSum(), StepCounter(3)]
    env = TransformedEnv(rl_core.make("env", name, **options), transforms)
    check_env(env, steps=7)
    team = rollout(env, 9)["next", env.groups[0]]
    time = len(env.batch_size)
    assert team.shape[time] == 3
    assert team["truncated"].select(time, -1).all()
    torch.testing.assert_close(team["episode_reward"], team["reward"].cumsum(time))


def test_an_env_that_reads_its_state_from_the_input_gets_its_own_observation_back():
    class Doubler(Counter):
        def step(self, td):
            seen = td["observation"]
            return super().step(td).set(("next", "observation"), 2 * seen + 1)

    steps = play(TransformedEnv(Doubler(9), CatFrames(2)), 3)
    assert steps["next", "observation"][-1].tolist() == [3, 3, 7, 7]


def test_a_transform_of_ones_own_needs_only_reset():
    class Negate(Transform):
        def reset(self, entries):
            return {"observation": -entries["observation"]}

    plain, negated = (
        play(TransformedEnv(counters([2, 3], "Disabled"), x), 7) for x in ([], Negate())
    )
    assert torch.equal(negated["next", "observation"], -plain["next", "observation"])
    assert torch.equal(negated["observation"], -plain["observation"])


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        ([{"name": "grayscale"}], "needs an image with 3 channels"),
        ([{"name": "frame-stack"}], r"needs env.transforms\[0\].N"),
        ([{"name": "frame-stack", "N": 0}], "greater than or equal to 1"),
        ([{"name": "frame-stack", "N": 2, "dim": -2}], "cannot join"),
        ([{"name": "frame-stack", "N": 2, "in_keys": ["observations"]}], "mean 'observation'"),
        ([{"name": "framestack", "N": 2}], "Did you mean 'frame-stack'"),
        ([{"N": 2}], "needs a name"),
        (["reward-clip"], "needs clamp_min, clamp_max or both"),
    ],
)
def test_mistakes_in_a_recipe_are_named(transforms, message):
    with pytest.raises(UsageError, match=message):
        rl_train.train({**TINY, "env": {"id": "CartPole-v1", "transforms": transforms}})


def test_a_run_reports_raw_returns_and_resumes_exactly(tmp_path):
    recipe = copy.deepcopy(TINY)
    recipe["env"]["transforms"] = [
        {"name": "frame-stack", "N": 3},
        {"name": "reward-clip", "clamp_max": 0.1},
        {"name": "step-counter", "max_steps": 13},
    ]
    whole = rl_train.train(recipe, out="whole", quiet=True)
    assert all(row["return_mean"] == row["length_mean"] <= 13 for row in rows(tmp_path / "whole"))
    assert rl_train.evaluate(whole, episodes=3)["return_mean"] > 5
    rl_train.train(recipe | {"frames": 128}, out="parts", quiet=True)
    rl_train.resume("parts", frames=256, quiet=True)
    assert untimed(tmp_path / "parts") == untimed(tmp_path / "whole")


def test_ppo_learns_from_transformed_pixels_that_stay_bytes():
    transforms = ["grayscale", {"name": "resize", "w": 10}]
    recipe = {
        "frames": 2048,
        "env": {"id": "toys:Spot", "size": 16, "transforms": transforms},
        "loss": {"normalize_advantage": True},
        "collector": {"steps": 32},
        "learner": {"minibatch_size": 64},
    }
    run = rl_train.train(recipe, quiet=True)
    assert next(iter(run.components["collector"]))["observation"].dtype == torch.uint8
    assert rl_train.evaluate(run)["return_mean"] > 0.95
    images = torch.randint(256, (5, 10, 10, 1), dtype=torch.uint8)
    program = torch.export.load(rl_train.export(run, "spot.pt2")).module()
    assert torch.equal(program(images), rl_train.load_policy(run)(images))


class Seven(Transform):
    def step(self, entries, before):
        return {"observation": entries["observation"] * 0 + 7, "reward": entries["reward"] * 10}


@pytest.mark.parametrize("mode", ["serial", "Disabled", "SameStep", "NextStep"])
@pytest.mark.parametrize("lengths", [[3], [2, 5]])
def test_a_transform_of_steps_alone_holds_in_rows_that_do_not_restart(mode, lengths):
    steps = play(TransformedEnv(counters(lengths, mode), Seven()), 12, press)
    steps = steps[steps["mask"][..., 0]] if "mask" in steps else steps
    assert torch.equal(steps["observation"][..., :1] == 7, ~steps["is_init"])
    assert torch.equal(steps["next", "reward"], 10 * steps["next", "raw_reward"])


def test_ending_the_episodes_of_an_env_that_restarts_itself_must_be_declared():
    class Stop(Transform):
        def step(self, entries, before):
            tilted = entries["observation"][..., 2:3].abs() > 0.08
            return {flag: entries[flag] | tilted for flag in ("terminated", "done")}

    with pytest.raises(UsageError, match="ends_episodes = True"):
        play(TransformedEnv(GymEnv("CartPole-v1", num_envs=4), Stop()), 50)
    Stop.ends_episodes = True
    steps = play(TransformedEnv(GymEnv("CartPole-v1", num_envs=4), Stop()), 50)
    assert torch.equal(steps["is_init"][:, 1:], steps["next", "done"][:, :-1])


def test_a_stack_with_more_channels_than_pixels_keeps_its_axes():
    images = rl_core.Composite(camera=rl_core.Bounded(0, 255, (10, 10, 3), dtype=torch.uint8))
    spec = rl_core.Composite(observation=images)
    for transform in (CatFrames(4, in_keys=["observation.camera"]), Resize(8)):
        spec = transform.transform_spec(spec, [()])
    assert spec["observation", "camera"].shape == (8, 8, 12)
    encoder = rl_core.nn.ObservationEncoder(spec["observation"])
    assert encoder.parts[0].channels == 12
