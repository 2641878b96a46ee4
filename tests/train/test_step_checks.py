"""An env of the user's own may stop keeping to its specs after its first step."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from toys import Counter

from rl_core import Categorical, Composite, SerialEnv, UsageError, array_stepper
from rl_core.nn import ActorCritic
from rl_train import Collector
from rl_train._collect.checks import check_later_step


def test_an_observed_choice_out_of_range_is_named():
    class Rooms(Counter):
        def __init__(self):
            super().__init__()
            self.observation_spec = Composite(observation=Categorical(3))

        def observe(self):
            return torch.tensor(3 * self.count)

    env = SerialEnv(1, Rooms)
    with pytest.raises(UsageError, match=r"'next\.observation' holds 3"):
        next(iter(Collector(env, ActorCritic(env.observation_spec, env.action_spec), steps=1)))


def test_a_later_value_is_not_broadcast_or_rounded():
    def check(value):
        check_later_step([("next", "room")], [torch.zeros(2, dtype=torch.int64)], [value])

    check(torch.tensor([1.0, 2.0]))
    with pytest.raises(UsageError, match=r"'next\.room' holds 0\.5"):
        check(torch.tensor([0.5, 2.0]))
    with pytest.raises(UsageError, match=r"has shape \[1\], and had \[2\]"):
        check(torch.tensor([1]))


def test_a_later_array_is_not_broadcast():
    class Shrinks(Counter):
        def array_step(self, action):
            outcome = self.step(TensorDict(action=torch.tensor(action)))["next"].numpy()
            return outcome | {"observation": outcome["observation"][: 3 - self.count]}

    step = array_stepper(Shrinks())
    step(np.array(1))
    with pytest.raises(UsageError, match=r"'observation' has shape \[1\], expected \[2\]"):
        step(np.array(1))
