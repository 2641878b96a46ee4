"""An env of the user's own may stop keeping to its specs after its first step."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from toys import Counter

from rl_core import Categorical, Composite, SerialEnv, UsageError, array_stepper
from rl_core.nn import ActorCritic
from rl_envs import GymEnv
from rl_train import Collector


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
        rooms = iter([torch.zeros(2, dtype=torch.int64), value])

        class Rooms(SerialEnv):
            def step(self, td):
                return super().step(td).set(("next", "room"), next(rooms).unsqueeze(0))

        env = Rooms(1, Counter)
        next(iter(Collector(env, ActorCritic(env.observation_spec, env.action_spec), steps=2)))

    check(torch.tensor([1.0, 2.0]))
    with pytest.raises(UsageError, match=r"'next\.room' holds 0\.5"):
        check(torch.tensor([0.5, 2.0]))
    with pytest.raises(UsageError, match=r"has shape \[1, 1\], and had \[1, 2\]"):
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


def test_the_update_gets_the_state_of_a_torchrl_gru():
    from tensordict.nn import TensorDictModule, TensorDictSequential
    from torchrl import modules

    env = GymEnv("CartPole-v1", num_envs=2, vectorization_mode="sync")
    layers = TensorDictSequential(
        modules.GRUModule(input_size=4, hidden_size=4, in_key="observation", out_key="hidden"),
        TensorDictModule(torch.nn.Linear(4, 2), ["hidden"], ["logits"]),
    )
    actor = modules.ProbabilisticActor(
        layers, ["logits"], distribution_class=torch.distributions.Categorical
    )
    batch = next(iter(Collector(env, actor, steps=40))).flatten()
    again = layers(batch.select(*layers.in_keys, strict=False))
    torch.testing.assert_close(again["logits"], batch["logits"])
