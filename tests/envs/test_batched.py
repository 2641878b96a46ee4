"""Batched simulators in each style give the right steps, train, and are evaluated in place."""

from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from runs import assert_same_run, rows
from simulators import Lab, Legged, One, SavedLab, pool, sb3, vector
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import rl_core
import rl_train
from rl_core import UsageError
from rl_envs import BatchedEnv, GymEnv

RECIPE = {
    "frames": 192,
    "env": {"name": "batched", "id": Lab, "num_envs": 4},
    "module": {"hidden": [8]},
    "collector": {"steps": 8},
    "optimizer": {"schedule": "constant"},
}
pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")


@pytest.fixture(autouse=True)
def _none_alive():
    Lab.alive.clear()


@pytest.mark.parametrize(
    ("make", "options", "has_final"),
    [
        (Lab, {}, False),
        (Lab, {"final": "final_obs"}, True),
        (Lab, {"final": "final_observation"}, True),
        (Lab, {"final": "overwritten"}, False),
        (Lab, {"final": "terminal_observation"}, True),
        (Legged, {}, False),
        (Legged, {"final": "final_observation"}, True),
        (sb3, {}, True),
        (vector, {}, True),
    ],
)
def test_each_style_gives_the_tasks_own_steps(make, options, has_final, monkeypatch):
    # As any vector env leaves it under Gymnasium 1.3.
    monkeypatch.setitem(gymnasium.Env.metadata, "autoreset_mode", "NextStep")
    env = BatchedEnv(make, num_envs=3, info_keys=["ti*"], clip_actions=0.5, **options)
    for _ in range(2):  # the second time, a full reset has to end the episodes
        steps = rl_core.rollout(
            env, 11, lambda td: td.set("action", torch.randn(3, 1)), break_when_any_done=False
        )
        row, following = torch.arange(3)[:, None], steps["next"]
        time = torch.arange(11) % (3 + row)
        last = time == 2 + row
        assert torch.equal(steps["observation", "policy"][..., 1], time.float())
        after = time + 1 if has_final else time + ~last
        assert torch.equal(following["observation", "policy"][..., 1], after.float())
        assert torch.equal(following["terminated"][..., 0], last & (row == 1))
        assert torch.equal(following["truncated"][..., 0], last & (row != 1))
        assert torch.equal(following["reward"], steps["action"].clamp(-0.5, 0.5))
        assert torch.equal(following["info", "time"][..., 0], time + 1.0)


def test_a_time_out_of_a_finite_horizon_ends_the_task():
    steps = rl_core.rollout(BatchedEnv(Lab, num_envs=1, finite=True), 3)
    assert steps["next", "terminated"].flatten().tolist() == [False, False, True]


class Endless:
    """Each step pays 1 but the first, which costs 10. Episodes time out after four steps."""

    def __init__(self, num_envs, final):
        self.time, self.final = torch.arange(num_envs) % 4, final

    def reset(self):
        return (self.time == 0).float()[:, None], {}

    def step(self, action):
        reward, self.time = torch.where(self.time == 0, -10.0, 1.0), (self.time + 1) % 4
        info = {"final_obs": torch.zeros(len(reward), 1)} if self.final else {}
        return self.reset()[0], reward, self.time < 0, self.time == 0, info


@pytest.mark.parametrize(("loss", "final"), [("ppo-clip", True), ("ppo-clip", 0), ("td3", 0)])
def test_a_time_out_bootstraps(loss, final):
    """Going on is worth 1 / (1 - 0.5). An ending would give about 1.4, and the restart -0.6."""
    env = {"name": "batched", "id": Endless, "final": final, "num_actions": 1, "clip_actions": 1}
    recipe = {"frames": 2500, "env": env, "loss": {"name": loss}, "module": {"hidden": [16]}}
    changes = {"learner.learning_rate": 0.02, "optimizer.schedule": "linear", "compile": False}
    if loss == "td3":
        changes |= {"loss.gamma": 0.5, "loss.tau": 0.2, "learner.updates_per_frame": 0.2}
    else:
        changes |= {"estimator.gamma": 0.5, "collector.steps": 16}
    policy = rl_train.load_policy(rl_train.train(recipe, overrides=changes, quiet=True))
    assert policy.value([0.0]) == pytest.approx(2, abs=0.15)
    assert policy.value([1.0]) == pytest.approx(-9, abs=0.3)


def sb3_cartpole(num_envs):
    return make_vec_env("CartPole-v1", num_envs)


@pytest.mark.parametrize("make", [pool, sb3_cartpole])
def test_real_envpool_and_sb3_learn_cartpole(make, recwarn):
    recipe = {"frames": 8000, "eval_frames": 4000, "env": {"name": "batched", "id": make}}
    run = rl_train.train(recipe, quiet=True)
    assert rl_train.evaluate(run, episodes=10)["return_mean"] > 100
    assert all(x["return_mean"] == x["length_mean"] for x in rows(run) if x["episodes"])
    assert not [x for x in recwarn if "seed" in str(x.message)]


def test_a_class_on_rsl_rls_vec_env_learns_and_its_policy_takes_no_privileged_group():
    changes = {"env.id": Legged, "env.clip_actions": 1, "frames": 2000, "eval_frames": 1000}
    run = rl_train.train(RECIPE, overrides=changes | {"learner.learning_rate": 0.01}, quiet=True)
    assert run.metrics["eval/return_mean"] > 3
    assert rl_train.load_policy(run)({"policy": [0, 1]}) > 0.7


def test_evaluation_shares_the_simulator_and_no_episode_is_miscounted():
    """All rows' episodes are cut by each evaluation, and must not join those that follow."""
    changes = {"eval_frames": 32, "eval_episodes": 1, "env.info_keys": ["terms.*"]}
    run = rl_train.train(RECIPE, overrides=changes, quiet=True)
    for row in rows(run):
        assert (row["episodes"], row["length_mean"]) == (6, (3 + 3 + 4 + 4 + 5 + 6) / 6)
        assert row["info_sum/terms.one"] == row["length_mean"]
        assert row["eval/length_mean"] == row["eval/info_sum/terms.one"] == 4.5
        assert (row["log/Episode/rows"], row["log/level"], row["eval/log/level"]) == (1.5, 2, 2)
    seeds = run.components["env"].simulator.seeds[1::2]  # those of training
    assert len(set(seeds)) == len(seeds) == 6
    assert rl_train.evaluate(run, episodes=2)["length_mean"] == 3.5


@pytest.mark.parametrize("form", [torch.tensor, float])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_log_that_is_left_standing_counts_once(form, in_place):
    """Isaac Lab writes its log when rows restart, and returns it again in each step after."""

    class Standing(Lab):
        def reset(self, seed=None, options=None):
            self.log = self.extras["log"] = {"length": form(0.0)}
            return super().reset()

        def step(self, action):
            age = self.seen[0, 1].item() + 1
            *result, extras = super().step(action)
            if in_place:
                self.log["length"] *= 0
                self.log["length"] += age
            elif self.truncated[0]:
                self.log = {"length": form(age)}
            return *result, extras | {"log": self.log}

    env = BatchedEnv(Standing, num_envs=1)
    rl_core.rollout(env, 6, break_when_any_done=False)
    assert env.rl_log() == {"length": 2 if in_place else 3}


def test_a_simulator_that_saves_its_state_resumes_exactly_and_is_not_disturbed():
    recipe = RECIPE | {"env": RECIPE["env"] | {"id": SavedLab, "info_keys": ["time"]}}
    whole = rl_train.train(recipe, quiet=True)
    resumed = rl_train.resume(rl_train.train(recipe, overrides={"frames": 64}), frames=192)
    assert_same_run(whole, resumed)
    evaluated = rl_train.train(recipe, overrides={"eval_frames": 32})
    assert [x["return_mean"] for x in rows(evaluated)] == [x["return_mean"] for x in rows(whole)]


def test_runs_ranks_and_evaluation_get_seeds_of_their_own():
    seeds = set()
    for options in ({}, {"seed": 1}, {"rank": 1}, {"evaluation": True}):
        env = BatchedEnv(Lab, **options)
        seeds.add(env.simulator.given_seed)
        env.close()
    assert len(seeds) == 4


def test_envpools_evaluation_follows_its_seed():
    run = rl_train.train({"frames": 1, "env": {"name": "batched", "id": pool}})
    scores = [rl_train.evaluate(run, episodes=20, seed=x)["return_mean"] for x in (0, 1, 0)]
    assert scores[0] == scores[2] != scores[1]


def test_random_first_ages_are_for_training_alone():
    class Aged(Legged):
        def __init__(self, num_envs):
            super().__init__(num_envs)
            self.episode_length_buf += 2

    def first_ages(**options):
        env = BatchedEnv(Aged, num_envs=16, **options)
        rl_core.reset(env)
        return env.simulator.episode_length_buf

    assert not first_ages().any()
    assert not first_ages(init_at_random_ep_len=True, evaluation=True).any()
    assert len((ages := first_ages(init_at_random_ep_len=True)).unique()) > 4
    assert (ages < 3 + torch.arange(16)).all()


def test_a_simulator_that_is_built_keeps_its_count_and_stays_open():
    run = rl_train.train(RECIPE | {"env": {"name": "batched", "id": Lab(3)}})
    assert run.components["env"].batch_size == (3,)
    assert Lab.alive


def test_a_hook_reaches_the_simulator():
    hook = SimpleNamespace(rl_run_start=lambda run: run.set_env_attr("bonus", 100.0))
    assert rl_train.train(RECIPE, hooks=[hook]).metrics["return_mean"] > 290


def test_mjlabs_own_kind_of_space():
    class Own(Lab):
        def __init__(self, num_envs):
            super().__init__(num_envs)
            self.single_action_space = SimpleNamespace(shape=(1,), low=-2.0, high=np.inf)
            self.single_observation_space = SimpleNamespace(spaces={})

    env = BatchedEnv(Own, num_envs=2)
    assert env.action_spec.low.tolist() == [[-2], [-2]]
    assert env.observation_spec["observation", "critic"].shape == (2, 3)


class NeverRestarts(Endless):
    def step(self, action):
        self.time = self.time + 1
        return self.reset()[0], self.time * 0.0, self.time < 0, self.time > 5, {}


class Masked(One):
    def action_masks(self):
        return [True]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env.num_workers": 2}, "only one simulator, so it cannot take env.num_workers"),
        ({"collector.name": "sync"}, "cannot take the collector 'sync'"),
        ({"eval_frames": 64, "eval_env.finite": True}, r"\[eval_env\] together with eval_frames"),
        ({"env.transforms": [{"name": "step-counter", "max_steps": 2}]}, "restarts its own rows"),
        ({"env.fynal": "x"}, "Did you mean 'final'"),
        ({"env.info_keys": ["speed*"]}, "matches no number in the info.*'time'"),
        ({"env.num_actions": 3}, "num_actions is 3, but the simulator takes"),
        ({"env.id": One}, "takes num_envs"),
        ({"env.id": "Isaac-Ant-v0"}, "names a function that makes its simulator"),
        ({"env.init_at_random_ep_len": True}, "needs the simulator's .*episode_length_buf"),
        ({"env.id": Legged, "loss.name": "sac"}, "env.clip_actions"),
        ({"env.id": lambda num_envs: sb3(2)}, "has 2 copies, but num_envs is 4"),
        ({"env.id": lambda num_envs: VecNormalize(sb3(4))}, "statistics of VecNormalize"),
        ({"env.id": lambda num_envs: make_vec_env(Masked, 4)}, "action masks"),
        ({"env.id": lambda num_envs: vector(4, "Disabled")}, "must restart its rows"),
        ({"env.id": Endless, "env.final": False}, "set env.num_actions"),
        ({"env.id": NeverRestarts, "env.final": 0, "env.num_actions": 1}, "does not restart a row"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(UsageError, match=message):
        rl_train.train(RECIPE, overrides=changes)
    assert not Lab.alive


@pytest.mark.parametrize(
    "make",
    [
        lambda: Lab,
        lambda: Lab(2),
        lambda: lambda: Lab(1),
        lambda: Legged,
        lambda: sb3(2),
        lambda: lambda: sb3(2),
        lambda: lambda: vector(2),
        lambda: lambda: pool(2, 0),
    ],
)
def test_the_gym_env_names_this_one(make):
    with pytest.raises(UsageError, match='"batched"'):
        GymEnv(make(), num_envs=2)
