import pytest

from first_module.module import ActorCritic
from rl_core import Bounded, Categorical, Composite, Unbounded
from rl_core.testing import check_module


@pytest.mark.parametrize("action_spec", [Categorical(3), Bounded(-1, 1, shape=(2,))])
def test_it_keeps_the_protocol(action_spec):
    observation_spec = Composite(observation=Unbounded(4))
    check_module(ActorCritic(observation_spec, action_spec), observation_spec, action_spec)
