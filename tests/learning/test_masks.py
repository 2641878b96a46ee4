"""An action mask is kept to, wherever and whenever the env gives it."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from runs import TINY, rows
from worked_tasks import TeamTasks

import rl_core
import rl_train
from rl_core import UsageError
from rl_envs import GymEnv, GymWrapper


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
