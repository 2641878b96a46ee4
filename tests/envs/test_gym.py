import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from tensordict import TensorDict, assert_allclose_td
from toys import Echo, GymCounter

from rl_core import Env, SerialEnv, UsageError, make, rollout
from rl_core.nn import ActorCritic
from rl_envs import GymEnv, GymWrapper


def counters(mode, copy=True):
    makers = [lambda n=n: GymCounter(n) for n in (2, 3)]
    return GymWrapper(SyncVectorEnv(makers, copy=copy, autoreset_mode=mode))


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("copy", [True, False])
def test_every_autoreset_mode_gives_the_same_real_steps(mode, copy):
    steps = rollout(counters(mode, copy), 9, break_when_any_done=False)
    assert ("mask" in steps) == (mode is AutoresetMode.NEXT_STEP)
    for row, length in enumerate((2, 3)):
        real = steps[row][steps[row]["mask"][:, 0]] if "mask" in steps else steps[row]
        assert len(real) >= 6
        for time, step in enumerate(real):
            episode, count = divmod(time, length)
            end = count == length - 1
            assert step["observation"].tolist() == [count, episode]
            assert step["next", "observation"].tolist() == [count + 1, episode]
            assert step["is_init"] == (count == 0)
            assert step["next", "reward"] == step["action"]
            flags = [step["next", key].item() for key in ("done", "terminated", "truncated")]
            assert flags == [end, end and episode % 2 == 0, end and episode % 2 == 1]


def test_final_observations_of_a_dict_space_in_same_step_mode():
    def echo():
        return Echo(spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Discrete(9)), spaces.Discrete(2))

    vector = SyncVectorEnv([echo, echo], autoreset_mode=AutoresetMode.SAME_STEP)
    steps = rollout(GymWrapper(vector), 6, break_when_any_done=False)
    seen = vector.envs[1].seen
    assert steps["next", "observation", "a"][1, 4].tolist() == seen[5]["a"].tolist()
    assert steps["observation", "a"][1, 5].tolist() == seen[6]["a"].tolist()


@pytest.mark.parametrize("mode", [None, "sync"])
def test_cartpole_follows_the_real_simulator(mode):
    env = make("env", "gym", id="CartPole-v1", num_envs=4, vectorization_mode=mode)
    assert isinstance(env, Env)
    assert env.autoreset == (mode is None)  # the native form restarts its own rows
    steps = rollout(env, 60, break_when_any_done=False).reshape(-1)
    steps = steps[steps["mask"][:, 0]] if mode is None else steps
    assert steps["next", "done"].sum() > 4
    assert steps["observation"][steps["is_init"][:, 0]].abs().max() <= 0.05
    reference = gymnasium.make("CartPole-v1").unwrapped
    for step in steps:
        reference.reset()
        reference.state = step["observation"].double().numpy()
        observation, reward, terminated, *_ = reference.step(step["action"].item())
        assert step["next", "observation"].numpy() == pytest.approx(observation, abs=1e-5)
        assert (step["next", "reward"], step["next", "terminated"]) == (reward, terminated)


def play(env, seed):
    env.set_seed(seed)
    torch.manual_seed(0)
    return rollout(env, 40, break_when_any_done=False)


@pytest.mark.parametrize("mode", [None, "sync"])
def test_seeds_repeat_while_rows_and_episodes_differ(mode):
    env = GymEnv("CartPole-v1", num_envs=3, vectorization_mode=mode)
    first = play(env, 1)
    assert_allclose_td(first, play(env, 1))
    assert not torch.equal(first["observation"], play(env, 2)["observation"])
    starts = first["observation"][first["is_init"][..., 0]]
    assert len(starts.unique(dim=0)) == len(starts) > 3


def test_serial_and_batched_envs_agree():
    batched = GymEnv("CartPole-v1", num_envs=3, vectorization_mode="sync")
    assert_allclose_td(play(batched, 7), play(SerialEnv(3, lambda: GymEnv("CartPole-v1")), 7))


OBSERVATIONS = [
    spaces.Box(-1, 1, (2, 3), np.float64),
    spaces.Box(-np.inf, np.inf, ()),
    spaces.Box(0, 255, (2, 2, 3), np.uint8),
    spaces.Box(0, 1000, (2,), np.uint16),
    spaces.Discrete(4, start=-2),
    spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[1, -1], [0, 7]], dtype=np.int32),
    spaces.MultiBinary([2, 2]),
    spaces.Dict([("z", spaces.Discrete(2)), ("a", spaces.Tuple([spaces.MultiBinary(2)] * 2))]),
]
ACTIONS = [
    spaces.Box(np.array([0.5, -3]), np.array([0.6, -2]), dtype=np.float64),
    spaces.Box(1, 4, (2,), np.int32),
    spaces.Discrete(3, start=5),
    spaces.MultiDiscrete([2, 5], start=[-4, 10]),
    spaces.MultiBinary(3),
    spaces.Tuple([spaces.Discrete(2, start=1), spaces.Box(0, 1, (1,))]),
]


@pytest.mark.parametrize("space", OBSERVATIONS, ids=str)
@pytest.mark.parametrize("num_envs", [None, 3])
def test_observations_fit_their_spec_and_the_policy(space, num_envs):
    env = GymEnv("Echo-v0", num_envs=num_envs, observation_space=space, action_space=ACTIONS[2])
    policy = ActorCritic(env.observation_spec, env.action_spec)
    steps = rollout(env, 12, policy, break_when_any_done=False)
    assert all(env.observation_spec.is_in(step["next"]) for step in steps.unbind(-1))


def test_observed_choices_count_from_zero():
    echo = Echo(spaces.Discrete(4, start=-2), spaces.Discrete(2))
    steps = rollout(GymWrapper(echo), 4)
    assert steps["observation"].tolist() == [value + 2 for value in echo.seen[:4]]


@pytest.mark.parametrize("space", ACTIONS, ids=str)
def test_actions_reach_the_env_inside_its_space(space):
    echo = Echo(spaces.Discrete(2), space)
    env = GymWrapper(echo)
    rollout(env, 60, ActorCritic(env.observation_spec, env.action_spec), break_when_any_done=False)
    assert all(space.contains(action) for action in echo.actions)
    assert len(set(map(str, echo.actions))) > 2


def test_the_stored_action_is_not_clipped():
    echo = Echo(spaces.Discrete(2), spaces.Box(-1, 1, (1,)))
    steps = rollout(GymWrapper(echo), 1, lambda td: td.set("action", torch.tensor([5.0])))
    assert (steps["action"].item(), echo.actions[0].item()) == (5, 1)


@pytest.mark.parametrize(
    ("action", "message"),
    [([0, 2], "not in"), ([0, -1], "not in"), ([0.0, 1.0], "not in"), ([[0], [1]], r"\[2, 1\]")],
)
def test_wrong_actions(action, message):
    with pytest.raises(UsageError, match=message):
        rollout(GymEnv("CartPole-v1", num_envs=2), 1, lambda td: td.set("action", action))


def test_a_partial_reset_is_done_or_refused_but_never_ignored():
    marks = TensorDict(_reset=torch.tensor([[True], [False]]), batch_size=[2])
    for mode in AutoresetMode:
        env = counters(mode)
        rollout(env, 1)
        assert env.reset(marks)["observation"].tolist() == [[0, 1], [1, 0]]
    native = GymEnv("CartPole-v1", num_envs=2)
    native.reset()
    with pytest.raises(UsageError, match="cannot reset only some"):
        native.reset(marks)


def test_a_users_own_module_and_options(tmp_path, monkeypatch):
    source = "import gymnasium\ngymnasium.register('Mine-v0', 'toys:GymCounter')"
    (tmp_path / "my_envs.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert rollout(GymEnv("my_envs:Mine-v0", num_envs=2, length=5), 99).shape == (2, 5)
    assert rollout(GymEnv("CartPole", num_envs=2, max_episode_steps=3), 99).shape == (2, 3)
    assert not GymEnv("CartPole-v1", num_envs=2, disable_env_checker=True).autoreset


@pytest.mark.parametrize(
    ("id", "options", "message"),
    [
        ("CartPol-v1", {}, "Did you mean 'CartPole-v1'?"),
        ("cartpole-v0", {}, "Did you mean 'CartPole-v0'?"),
        ("Pendulum-v0", {}, "Did you mean 'Pendulum-v1'?"),
        ("no_such_module:Env-v0", {}, "No module named 'no_such_module'"),
        ("", {}, "there is no Gymnasium env ''"),
        ("CartPole-v1", {"num_env": 2}, "Did you mean 'num_envs'?"),
        ("CartPole-v1", {"max_episode_steps": 0}, "max_episode_steps = 0"),
        ("Echo-v0", {"observation_space": spaces.Text(3), "action_space": ACTIONS[2]}, "Text"),
    ],
)
def test_mistakes_are_named(id, options, message):
    with pytest.raises(UsageError) as error:
        GymEnv(id, **options)
    assert message in str(error.value)
