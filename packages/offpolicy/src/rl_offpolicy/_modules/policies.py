"""Policies that explore, sized from an env's specs. Their networks are what the losses take."""

import copy
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

import torch
from annotated_types import Interval, MaxLen
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

import rl_core.nn
from rl_core import Categorical, Composite, Spec, UsageError, checked, distributed
from rl_core.nn import Encoder, ObservationEncoder
from rl_offpolicy._modules.critics import QEnsemble
from rl_offpolicy._modules.networks import (
    DeterministicActor,
    GaussianActor,
    Head,
    best_choice,
    exploring,
)
from rl_offpolicy._modules.stack import Stack

Frames = Annotated[int, Interval(ge=0, le=10**12)]
_Sizes = Annotated[Sequence[Annotated[int, Interval(ge=1, le=16_384)]], MaxLen(64)]
_Members = Annotated[int, Interval(ge=1, le=1000)]
_Share = Annotated[float, Interval(ge=0, le=1)]
_FLAT = 0.85  # the tanh of a centred normal with this scale is close to uniform


def frames_of(batch: TensorDictBase) -> int:
    """Its steps, and those of the other ranks. Masked ones count, so that all ranks agree."""
    return batch.shape.numel() * distributed.world_size()


class Explorer(nn.Module):
    """What the modules share. Exploration follows the buffer `frames`, and so is in the weights.

    Args:
        encoder: A feature extractor of your own, which maps `[batch, *shape]` observations to
            `[batch, features]`. The policy has it, and the critics have a copy of their own.
        hidden: The layer sizes of each network.
        activation: What follows each hidden layer.
        normalize_observations: Standardise observations by running moments, which are saved
            with the weights.
        init_random_frames: Explore at random for this many frames, to fill the buffer broadly.
    """

    changeable_options = (
        "init_random_frames",
        "eps_init",
        "eps_end",
        "annealing_num_steps",
        "sigma",
    )
    frames: Tensor
    in_keys: list[NestedKey]
    out_keys: list[NestedKey]

    @checked
    def __init__(
        self,
        observation_spec: Composite,
        action_spec: Spec,
        *,
        encoder: Encoder | None = None,
        hidden: _Sizes = (256, 256),
        activation: Literal["tanh", "relu", "elu", "gelu", "silu"] = "relu",
        normalize_observations: bool = False,
        init_random_frames: Frames = 0,
    ) -> None:
        super().__init__()
        actions = action_spec if isinstance(action_spec, Composite) else {"action": action_spec}
        for key, spec in (("observation", observation_spec), ("action", actions)):
            if key not in spec:
                raise UsageError(
                    f"an off-policy module needs one agent's entry {key!r}; the env has {[*spec]}"
                )
        batch_dims = len(observation_spec.shape)
        self._observation = observation_spec["observation"].unbatched(batch_dims)
        self._action = actions["action"].unbatched(batch_dims)
        self._hidden, self._activation = hidden, rl_core.nn.activation(activation)
        self._extractor = (encoder,)  # in a tuple, or a module would be registered a second time
        self._normalize, self._offline = normalize_observations, False
        self.init_random_frames = init_random_frames
        self.register_buffer("frames", torch.zeros((), dtype=torch.int64))

    def update_statistics(self, batch: TensorDictBase) -> None:
        """Move exploration on by the steps of `batch`, and add them to the normalisers."""
        self.frames += frames_of(batch)
        if self._normalize and not self._offline:
            for module in self.modules():
                if isinstance(module, ObservationEncoder):
                    module.update_statistics(batch)

    def _learn_offline(self, chunks: Iterable[TensorDictBase]) -> None:
        """Fix the normalisers by a dataset, and stop the exploration that only feeds a buffer."""
        for rows in chunks:
            self.update_statistics(rows)
        self._offline = True

    def _encoder(self, *, for_policy: bool = False) -> ObservationEncoder:
        (extractor,) = self._extractor if for_policy else copy.deepcopy(self._extractor)
        return ObservationEncoder(self._observation, normalize=self._normalize, encoder=extractor)

    def _network(
        self, outputs: int, *, for_policy: bool = True
    ) -> tuple[ObservationEncoder, Stack]:
        encoder = self._encoder(for_policy=for_policy)
        return encoder, Stack([encoder.out_features, *self._hidden, outputs], self._activation)

    def _critics(self, size: int) -> QEnsemble:
        return QEnsemble(self._encoder(), self._action, self._hidden, self._activation, size)

    def _explores(self) -> bool:
        return exploring() and not self._offline

    def _warming_up(self) -> Tensor:
        return self.frames < self.init_random_frames


class QValuePolicy(Explorer):
    """Takes the allowed choice of highest value, or with probability epsilon any allowed one.

    Args:
        observation_spec: The env's; the network reads its entry `observation`.
        action_spec: The env's, which must be one choice.
        eps_init: Epsilon at first.
        eps_end: Epsilon in the end. Keep it above 0, or the values of unused choices go stale.
        annealing_num_steps: Over how many frames it falls, in a straight line. A tenth of the run
            is usual; take more where rewards are rare.
    """

    @checked
    def __init__(
        self,
        observation_spec: Composite,
        action_spec: Spec,
        *,
        eps_init: _Share = 1.0,
        eps_end: _Share = 0.1,
        annealing_num_steps: Annotated[int, Interval(ge=1, le=10**12)] = 1000,
        **options: Any,
    ) -> None:
        super().__init__(observation_spec, action_spec, **options)
        if not isinstance(self._action, Categorical) or len(self._action.shape):
            raise UsageError(
                f"DQN needs an action that is one choice, not {self._action}; "
                'for continuous actions, take the loss "sac" or "td3"'
            )
        self.eps_init, self.eps_end = eps_init, eps_end
        self.annealing_num_steps = annealing_num_steps
        self.value_network = Head(*self._network(int(self._action.n)), "action_value")
        self.in_keys = [*self.value_network.in_keys, "action_mask"]
        self.out_keys = ["action_value", "action"]

    @property
    def epsilon(self) -> Tensor:
        """The present chance of a random choice."""
        done = (self.frames / self.annealing_num_steps).clamp(max=1)
        return (self.eps_init + done * (self.eps_end - self.eps_init)).where(~self._warming_up(), 1)

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        values = self.value_network(td)["action_value"]
        if self._explores():  # random values make every allowed choice equally likely
            random = torch.rand_like(values[..., :1]) < self.epsilon
            values = torch.rand_like(values).where(random, values)
        return td.set("action", best_choice(values, td))


class DeterministicActorCritic(Explorer):
    """A policy that explores by Gaussian noise, and an ensemble of Q-functions: for DDPG and TD3.

    Args:
        observation_spec: The env's; the networks read its entry `observation`.
        action_spec: The env's, which must be continuous and bounded.
        num_qvalue_nets: How many Q-functions.
        sigma: The noise's deviation, as a share of half the action's range.
    """

    provides = ("qvalue_network",)

    @checked
    def __init__(
        self,
        observation_spec: Composite,
        action_spec: Spec,
        *,
        num_qvalue_nets: _Members = 2,
        sigma: Annotated[float, Interval(ge=0, le=10)] = 0.1,
        **options: Any,
    ) -> None:
        super().__init__(observation_spec, action_spec, **options)
        self.sigma = sigma
        self.qvalue_network = self._critics(num_qvalue_nets)
        size = self._action.shape.numel()
        self.actor_network = DeterministicActor(*self._network(size), self._action)
        self.in_keys, self.out_keys = self.actor_network.in_keys, self.actor_network.out_keys

    @property
    def value_network(self) -> QEnsemble:
        """The Q-functions, by the name that `DDPGLoss` has for them."""
        return self.qvalue_network

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        action, bounds = self.actor_network(td)["action"], self.actor_network.range
        if not self._explores():
            return td
        noisy = torch.addcmul(action, bounds.radius, torch.randn_like(action), value=self.sigma)
        uniform = torch.lerp(bounds.low, bounds.high, torch.rand_like(action))
        chosen = uniform.where(self._warming_up(), noisy)
        return td.set("action", chosen.clamp(bounds.low, bounds.high))


class StochasticActorCritic(Explorer):
    """A tanh-normal policy and an ensemble of Q-functions: for SAC, REDQ, CQL and IQL.

    Args:
        observation_spec: The env's; the networks read its entry `observation`.
        action_spec: The env's, which must be continuous and bounded.
        num_qvalue_nets: How many Q-functions.
        state_value: Also have a `value_network`, as IQL needs.
    """

    provides = ("qvalue_network",)

    @checked
    def __init__(
        self,
        observation_spec: Composite,
        action_spec: Spec,
        *,
        num_qvalue_nets: _Members = 2,
        state_value: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(observation_spec, action_spec, **options)
        self.qvalue_network = self._critics(num_qvalue_nets)
        size = self._action.shape.numel()
        self.actor_network = GaussianActor(*self._network(2 * size), self._action)
        if state_value:
            self.value_network = Head(*self._network(1, for_policy=False), "state_value")
        self.in_keys, self.out_keys = self.actor_network.in_keys, self.actor_network.out_keys

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        actor = self.actor_network
        if not (self.init_random_frames and self._explores()):
            return actor(td)
        normal, trained = actor.get_dist(td).normal, ~self._warming_up()
        dist = actor.dist(normal.loc.where(trained, 0), normal.scale.where(trained, _FLAT), td)
        return actor.act(td, dist, explore=True)
