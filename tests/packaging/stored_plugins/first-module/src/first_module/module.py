from torch import nn

from rl_core.nn import ActionHead, Actor, Critic, ObservationEncoder


class ActorCritic(Actor):
    """An actor and a critic with layer normalisation.

    A recipe passes the env's specs to any component that has these parameter names, and gives
    the loss this module as its `actor_network`, with its `critic_network`.

    Args:
        width: The size of the hidden layer.
    """

    def __init__(self, observation_spec, action_spec, width: int = 64):
        batch_dims = len(observation_spec.shape)
        encoder = ObservationEncoder(observation_spec["observation"].unbatched(batch_dims))
        head = ActionHead(action_spec.unbatched(batch_dims))

        def network(outputs):
            first = nn.Linear(encoder.out_features, width)
            return nn.Sequential(first, nn.LayerNorm(width), nn.ReLU(), nn.Linear(width, outputs))

        super().__init__(encoder, network(head.in_features), head)
        self.critic_network = Critic(encoder, network(1))
