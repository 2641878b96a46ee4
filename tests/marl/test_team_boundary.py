"""What a multi-agent simulator hands us, where it bends or breaks its contract."""

import copy

import numpy as np
import pettingzoo
import pytest
import torch
from pettingzoo.env_registry.spec import EnvSpec
from runs import TINY
from scripted import ScriptedTeam
from tensordict import assert_allclose_td
from toy_teams import Skirmish

import rl_train
from rl_core import UsageError, rollout
from rl_marl import PettingZooEnv, PettingZooWrapper, VmasEnv


class Lingering(ScriptedTeam):
    """The agents terminate at the steps in `ends`, and stay in `agents`."""

    def __init__(self, ends):
        super().__init__(reward=1.0)
        self.ends = ends

    def reset(self, seed=None, options=None):
        self.time = 0
        return super().reset()

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        result = super().step(actions)
        result[2] = {x: self.time == end for x, end in zip(self.agents, self.ends, strict=True)}
        return result


@pytest.mark.parametrize("ends", [(3, 3), (1, 3)])
def test_agents_that_terminate_but_stay_listed(ends):
    steps = rollout(PettingZooWrapper(Lingering(ends)), 6, break_when_any_done=False)
    assert steps["next", "terminated"].flatten().tolist() == [False, False, True] * 2
    assert steps["next", "red", "reward"].sum(0).flatten().tolist() == [2 * x for x in ends]
    assert steps["red", "mask"].sum(0).flatten().tolist() == [2 * x for x in ends]
    assert steps["next", "red", "terminated"][ends[0] - 1, 0]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda env, result: result[0].pop("red_1"), "no observation for its agent 'red_1'"),
        (lambda env, result: env.agents.append("blue"), "'blue' is not in its possible_agents"),
        (lambda env, result: result.pop(), r"step must return \(observations, rewards, term"),
    ],
)
def test_a_broken_contract_is_named(spoil, message):
    class Spoilt(ScriptedTeam):
        def step(self, actions):
            spoil(self, result := super().step(actions))
            return result

    with pytest.raises(UsageError, match=message):
        rollout(PettingZooWrapper(Spoilt()), 1)


class Undeclared(Skirmish):
    def __init__(self):
        super().__init__()
        del self.state_space


def test_a_state_with_no_space_is_used(caplog):
    steps = rollout(PettingZooEnv(Undeclared), 3)
    assert steps["next", "state"][:, 0].tolist() == [1, 2, 3]
    assert not caplog.text
    # The release dropped such a state, and wrote `return_state = true` in its runs' recipes.
    assert "state" not in PettingZooEnv(Undeclared, return_state=True).observation_spec
    assert "no state_space" in caplog.text


@pytest.mark.parametrize("id", ["mine/spread-v0", "spread-v0"])
def test_registered_options_are_used(id, monkeypatch):
    spec = EnvSpec(id, "mpe2.simple_spread_v4:parallel_env", kwargs={"N": 5}, max_cycles=7)
    monkeypatch.setitem(pettingzoo.parallel_registry, id, spec)
    assert rollout(PettingZooEnv(id), 99)["agent"].shape == (7, 5)
    assert rollout(PettingZooEnv(id, N=2, max_cycles=3), 99)["agent"].shape == (3, 2)


def test_pettingzoo_copies_do_not_share_their_options():
    ends = [2, 2]
    PettingZooEnv(Lingering, ends=ends).pettingzoo_env.ends.clear()
    assert ends == [2, 2]


@pytest.mark.parametrize(
    "make", [lambda: VmasEnv("navigation", num_envs=2), lambda: PettingZooEnv(Skirmish)]
)
def test_a_deep_copy_repeats_from_its_own_seed(make):
    def play(env):
        env.set_seed(3)
        torch.manual_seed(0)
        return rollout(env, 3)

    env = make()
    assert_allclose_td(play(copy.deepcopy(env)), play(env))


def test_vmas_wheel_trains():
    env = {"name": "vmas", "scenario": "wheel", "num_envs": 2, "max_steps": 4}
    run = rl_train.train({**TINY, "frames": 32, "env": env}, quiet=True)
    assert np.isfinite(run.metrics["return_mean"])


@pytest.mark.parametrize(
    ("make", "key"),
    [
        (lambda: VmasEnv("navigation", n_agents=10_000), "n_agents"),
        (lambda: PettingZooEnv("mpe2.simple_spread_v4", N=10_000), "N"),
        (lambda: PettingZooEnv("mpe/simple_tag-v4", num_good=10_000), "num_good"),
    ],
)
def test_a_crowd_is_refused(make, key):
    with pytest.raises(UsageError, match=f"^{key} = 10000: the limit is 1,024"):
        make()
