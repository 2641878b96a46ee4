"""A policy and a value function over TensorDicts."""

import copy
import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from annotated_types import Interval, MaxLen
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import InteractionType, interaction_type
from torch import Tensor, nn

from rl_core._errors import UsageError
from rl_core._plugins.options import checked
from rl_core._specs import Composite, Spec
from rl_core._stock import is_unmodified
from rl_core.nn import _layers
from rl_core.nn._arrays import ArrayPolicy, array_policy
from rl_core.nn._distributions import ActionDistribution, TanhNormal
from rl_core.nn._encoder import STOCK_PARTS, ObservationEncoder, selected
from rl_core.nn._extractor import Encoder
from rl_core.nn._heads import ActionHead
from rl_core.nn._statistics import update_statistics

Sizes = Annotated[Sequence[Annotated[int, Interval(ge=1, le=16_384)]], MaxLen(64)]


class Actor(nn.Module):
    """A policy. It samples, or takes the mode under tensordict's deterministic interaction type.

    Args:
        encoder: Maps a TensorDict to features, and has `in_keys`.
        network: Maps features to `head.in_features` outputs.
        head: Makes the distribution.
        value_head: Maps the same features to `state_value`, which `get_dist` then writes so
            that a trunk shared with the critic runs once.
    """

    _asking = False

    def __init__(
        self,
        encoder: Any,
        network: nn.Module,
        head: ActionHead,
        *,
        value_head: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.encoder, self.network, self.head = encoder, network, head
        self.value_head = value_head
        self.in_keys: list[NestedKey] = [*encoder.in_keys, "action_mask"]
        self.out_keys: list[NestedKey] = [*head.out_keys, "action", "action_log_prob"]

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        return self._act(self.encoder(td), td)

    def _act(self, features: Tensor, td: TensorDictBase) -> TensorDictBase:
        head = self.head
        params = head(self.network(features))
        if (dist := self._own_dist(td)) is None:
            dist = head.dist(params, td)
        elif not self._overrides("build_dist_from_params"):  # which must give this one back
            source = dist.normal if isinstance(dist, TanhNormal) else dist
            params = {key: getattr(source, key, value) for key, value in params.items()}
        explore = interaction_type() in (None, InteractionType.RANDOM)
        action = dist.sample() if explore else dist.mode
        td.set("action", action).set("action_log_prob", dist.log_prob(action))
        for key, value in head.record(dist, params).items():
            td.set(key, value)
        return td

    def _overrides(self, method: str) -> bool:
        return not is_unmodified(self, Actor, methods=[method])

    def _own_dist(self, td: TensorDictBase) -> ActionDistribution | None:
        """Whoever overrides `get_dist` must act with the distribution that the loss will score."""
        if self._asking or not self._overrides("get_dist"):  # an override may itself call `forward`
            return None
        self._asking = True
        try:
            return self.get_dist(td.copy())
        finally:
            self._asking = False

    def get_dist(self, td: TensorDictBase) -> ActionDistribution:
        features = self._features(td)
        if self.value_head is not None:
            td.set("state_value", self.value_head(features))
        return self.head.dist(self.head(self.network(features)), td)

    def _features(self, td: TensorDictBase) -> Tensor:
        return self.encoder(td)

    def build_dist_from_params(self, td: TensorDictBase) -> ActionDistribution:
        return self.head.dist(td, td)


class Critic(nn.Module):
    """Writes `state_value`, which is `network(encoder(td))`."""

    def __init__(self, encoder: Any, network: nn.Module) -> None:
        super().__init__()
        self.encoder, self.network = encoder, network
        self.in_keys: list[NestedKey] = list(encoder.in_keys)
        self.out_keys: list[NestedKey] = ["state_value"]

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        return td.set("state_value", self.network(self.encoder(td)))


class ActorCritic(nn.Module):
    """An MLP policy and value function, sized from an env's specs. Images get convolutions first.

    Calling it acts. Losses take its `actor_network` and `critic_network`. Weights start
    orthogonal, and small in the actor's last layer, so that the first policy is near uniform,
    or is a normal that lies inside the action's range.

    Args:
        observation_spec: The env's; the networks read its entry `observation`.
        action_spec: The env's.
        actor_keys: The entries of a dict observation that the actor reads, by default all. A loaded
            or exported policy takes only these. "!name" leaves one out.
        critic_keys: The same for the critic, which may know what a real robot could not. If they
            differ from the actor's, the critic shares no layer with it, and has no memory.
        encoder: A feature extractor of your own, which the actor and the critic share. It maps
            `[batch, *shape]` observations to `[batch, features]`.
        hidden: The layer sizes of the actor, and of the critic.
        critic_hidden: Those of the critic, if they differ.
        shared: The layer sizes of a trunk that comes before both.
        activation: What follows each hidden layer: "tanh", "relu", "elu", "gelu" or "silu", or any
            class, as in "torch.nn:Mish".
        norm: With "layer", each hidden layer is normalised before its activation.
        normalize_observations: Standardise observations by running moments, which are saved
            with the weights.
        distribution: For continuous actions: a normal, which the env clips to its bounds, or a
            tanh-normal, which stays inside them.
        log_std_init: The logarithm of continuous actions' first standard deviation.
        ortho_init: If false, the MLPs' weights start as torch's layers draw them, which is smaller.
    """

    @checked
    def __init__(
        self,
        observation_spec: Composite,
        action_spec: Spec,
        *,
        actor_keys: Sequence[str] | None = None,
        critic_keys: Sequence[str] | None = None,
        encoder: Encoder | None = None,
        hidden: Sizes = (64, 64),
        critic_hidden: Sizes | None = None,
        shared: Sizes = (),
        activation: str | _layers.Activation = "tanh",
        norm: Literal["layer"] | None = None,
        normalize_observations: bool = False,
        distribution: Literal["normal", "tanh-normal"] = "normal",
        log_std_init: Annotated[float, Interval(ge=-20, le=5)] = 0.0,
        ortho_init: bool = True,
    ) -> None:
        super().__init__()
        actions = action_spec if isinstance(action_spec, Composite) else {"action": action_spec}
        for key, spec in (("observation", observation_spec), ("action", actions)):
            if key not in spec:
                raise UsageError(f"this module needs one agent's {key!r}; the env has {[*spec]}")
        batch_dims = len(observation_spec.shape)
        whole = observation_spec["observation"].unbatched(batch_dims)
        seen, privileged = selected(whole, actor_keys), selected(whole, critic_keys)
        critic_encoder = None
        if _paths(seen) != _paths(privileged):
            if shared:
                raise UsageError("an actor and a critic that read different keys share no layers")
            critic_encoder = ObservationEncoder(
                privileged, normalize=normalize_observations, encoder=copy.deepcopy(encoder)
            )
        observations = ObservationEncoder(seen, normalize=normalize_observations, encoder=encoder)
        head = ActionHead(
            actions["action"].unbatched(batch_dims),
            distribution=distribution,
            log_std_init=log_std_init,
        )

        def mlp(*sizes: int, gain: float, activate: bool = False) -> nn.Module:
            network = _layers.MLP(
                sizes[0],
                sizes[-1],
                num_cells=sizes[1:-1],
                activation_class=_layers.activation(activation),
                activate_last_layer=activate,
                norm_class=nn.LayerNorm if norm else None,
            )
            return _layers.init_orthogonal(network, gain) if ortho_init else network

        trunk: nn.Module = observations
        width = observations.out_features
        if shared:
            trunk = _Trunk(observations, mlp(width, *shared, gain=math.sqrt(2), activate=True))
            width = shared[-1]
        trunk, width, actor = self._add_memory(trunk, width)
        policy = mlp(width, *hidden, head.in_features, gain=0.01)
        head.init_bias(policy)
        width = width if critic_encoder is None else critic_encoder.out_features
        value = mlp(width, *(hidden if critic_hidden is None else critic_hidden), 1, gain=1.0)
        learnt = critic_encoder is None and any(True for _ in trunk.parameters())
        self.actor_network = actor(trunk, policy, head, value_head=value if learnt else None)
        self.critic_network = Critic(critic_encoder or trunk, value)
        self.in_keys = self.actor_network.in_keys
        self.out_keys = self.actor_network.out_keys
        for name in ("get_dist", "build_dist_from_params"):
            if not is_unmodified(self, ActorCritic, methods=[name]):
                # Losses are given the actor alone, and would otherwise never see the override.
                override = _Override(self, name)
                setattr(self, name, override)
                setattr(self.actor_network, name, override)

    def _add_memory(self, encoder: nn.Module, width: int) -> tuple[nn.Module, int, type[Actor]]:
        """Where a subclass adds memory to the trunk, with the actor that knows of it."""
        return encoder, width, Actor

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        return self.actor_network(td)

    def array_policy(self) -> ArrayPolicy | None:
        """The policy in NumPy, if its observation is a vector and its action is in one part."""
        actor = self.actor_network
        encoder: Any
        encoder, *trunk = actor.encoder if isinstance(actor.encoder, _Trunk) else [actor.encoder]
        if not is_unmodified(actor, Actor) or not is_unmodified(encoder, ObservationEncoder):
            return None
        before = [actor.encoder, *encoder.modules()]
        if not encoder.is_vector or not all(is_unmodified(x, _Trunk, *STOCK_PARTS) for x in before):
            return None
        return array_policy(encoder.parts[0].moments, [*trunk, actor.network], actor.head)

    def get_dist(self, td: TensorDictBase) -> ActionDistribution:
        return self.actor_network.get_dist(td)

    def build_dist_from_params(self, td: TensorDictBase) -> ActionDistribution:
        return self.actor_network.build_dist_from_params(td)

    def update_statistics(self, batch: TensorDictBase) -> None:
        """Add the real observations of `batch` to the normaliser, if there is one."""
        update_statistics(batch, *self.children())


def _paths(spec: Spec) -> list[tuple[str, ...]]:
    return [path for path, _ in Composite(observation=spec).leaves()]


class _Trunk(nn.Sequential):
    def __init__(self, encoder: ObservationEncoder, network: nn.Module) -> None:
        super().__init__(encoder, network)
        self.in_keys = encoder.in_keys


class _Override:
    """A method that a subclass of `ActorCritic` overrides, for both the module and its actor."""

    def __init__(self, owner: ActorCritic, name: str) -> None:
        self.owner, self.name, self.inside = owner, name, False

    def __call__(self, *args: object, **options: object) -> ActionDistribution:
        actor = self.owner.actor_network
        if self.inside:  # the override is calling the method that it extends
            return getattr(type(actor), self.name)(actor, *args, **options)
        self.inside = True
        try:
            return getattr(type(self.owner), self.name)(self.owner, *args, **options)
        finally:
            self.inside = False
