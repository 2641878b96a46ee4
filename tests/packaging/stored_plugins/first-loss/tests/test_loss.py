from first_loss.loss import PenaltyLoss
from rl_core import Categorical, Composite, Unbounded
from rl_core.nn import ActorCritic
from rl_core.testing import check_loss, example_batch


def test_it_keeps_the_protocol():
    observation_spec = Composite(observation=Unbounded(4))
    module = ActorCritic(observation_spec, Categorical(3))
    loss = PenaltyLoss(module.actor_network, module.critic_network)
    check_loss(loss, example_batch(module, observation_spec))
