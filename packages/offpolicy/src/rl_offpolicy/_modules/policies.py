"""Policies that explore, sized from an env's specs. Their networks are what the losses take."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Annotated, Any, Literal

import torch
from annotated_types import Interval, MaxLen
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

import rl_core.nn
from rl_core import Composite, Spec, UsageError, checked, distributed
from rl_core.nn import Encoder, TeamNetworks, update_statistics
from rl_offpolicy._modules.blueprint import Blueprint, Critic
from rl_offpolicy._modules.networks import (
    DeterministicActor,
    GaussianActor,
    Head,
    best_choice,
    exploring,
)
from rl_offpolicy._modules.norms import Norm

Frames = Annotated[int, Interval(ge=0, le=10**12)]
_Sizes = Annotated[Sequence[Annotated[int, Interval(ge=1, le=16_384)]], MaxLen(64)]
_Members = Annotated[int, Interval(ge=1, le=1000)]
_Share = Annotated[float, Interval(ge=0, le=1)]
_Return = Annotated[float, Interval(ge=-1e12, le=1e12)]
_FLAT = 0.85  # the tanh of a centred normal with this scale is close to uniform


def frames_of(batch: TensorDictBase) -> int:
    """Its steps, and those of the other ranks. Masked ones count, so that all ranks agree."""
    return batch.shape.numel() * distributed.world_size()


class Explorer(nn.Module):
    """What the modules share. Exploration follows the buffer `frames`, and so is in the weights.

    In an env with teams, each of a module's networks is a dict with one for each team.

    Args:
        groups: The env's teams.
        share_params: The agents of a team use the same weights.
        agent_id: Each agent of a team also sees its own index, so that agents which share weights
            can take different roles.
        actor_keys: The entries of a dict observation that the policy reads, by default all. A
            loaded or exported policy takes only these. "!name" leaves one out.
        critic_keys: The same for the critics, which may know what a real robot could not.
        encoder: A feature extractor of your own, which maps `[batch, *shape]` observations to
            `[batch, features]`. The policy has it, and the critics have a copy of their own.
        hidden: The layer sizes of each network.
        critic_hidden: Those of the critics, if they differ. Critics gain more from size than
            a policy does. With `dueling`, these are the state value's.
        activation: What follows each hidden layer: "tanh", "relu", "elu", "gelu" or "silu", or any
            class, as in "torch.nn:Mish".
        norm: Normalise each hidden layer, which steadies the critics. Batch norm covers the inputs
            too, and acts by its running moments.
        residual: The layers after the first come in pairs, each of which adds to the output of the
            first. So a pair must end in that size, as in `[128, 256, 128]`.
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
    starts: Tensor | None
    """The `frames` at which the random phase and epsilon last began, unless both began at 0."""
    in_keys: list[NestedKey]
    out_keys: list[NestedKey]

    @checked
    def __init__(
        self,
        observation_spec: Composite,
        action_spec: Spec,
        *,
        groups: Sequence[Any] | None = None,
        share_params: bool = True,
        agent_id: bool = False,
        actor_keys: Sequence[str] | None = None,
        critic_keys: Sequence[str] | None = None,
        encoder: Encoder | None = None,
        hidden: _Sizes = (256, 256),
        critic_hidden: _Sizes | None = None,
        activation: str | Callable[[], nn.Module] = "relu",
        norm: Norm | None = None,
        residual: bool = False,
        normalize_observations: bool = False,
        init_random_frames: Frames = 0,
    ) -> None:
        super().__init__()
        teams = list(groups) if groups and all(groups) else [()]
        if teams == [()] and (agent_id or not share_params):
            raise UsageError("agent_id and share_params are for an env with teams")
        if teams != [()] and norm == "batch":
            raise UsageError('batch norm would count absent agents; for teams, take norm = "layer"')
        actions = action_spec if isinstance(action_spec, Composite) else {"action": action_spec}
        state = dict(observation_spec.items()).get("state")
        self._blueprints: dict[Any, Blueprint] = {}
        for team in teams:
            seen: Any = observation_spec[team] if team else observation_spec
            taken: Any = actions[team] if team else actions
            for key, spec in (("observation", seen), ("action", taken)):
                if key not in spec:
                    raise UsageError(
                        f"an off-policy module needs one agent's entry {key!r}; "
                        f"the env has {[*spec]}"
                    )
            self._blueprints[team] = Blueprint(
                seen["observation"].unbatched(len(seen.shape)),
                taken["action"].unbatched(len(seen.shape)),
                None if state is None else state.unbatched(len(observation_spec.shape)),
                agents=seen.shape[-1] if team else 0,
                waits=bool(team) and "acted" in seen,
                actor_keys=actor_keys,
                critic_keys=critic_keys,
                extractor=copy.deepcopy(encoder) if self._blueprints else encoder,
                hidden=hidden,
                critic_hidden=hidden if critic_hidden is None else critic_hidden,
                activation=rl_core.nn.activation(activation),
                norm=norm,
                residual=residual,
                normalize=normalize_observations,
                share_params=share_params,
                agent_id=agent_id,
            )
        self._offline = False
        self.init_random_frames = init_random_frames
        self.register_buffer("frames", torch.zeros((), dtype=torch.int64))
        self.register_buffer("starts", None)
        self.register_load_state_dict_pre_hook(_expect_starts)

    def update_statistics(self, batch: TensorDictBase) -> None:
        """Move exploration on by the steps of `batch`, and add them to the normalisers."""
        self.frames += frames_of(batch)
        update_statistics(batch, *self.children())

    def restart(self, options: Collection[str]) -> None:
        """Begin exploring anew, as far as a run that starts from these weights asks for that."""
        asked = [name in options for name in ("init_random_frames", "eps_init")]
        if any(asked):
            before = torch.zeros(2, dtype=torch.int64) if self.starts is None else self.starts.cpu()
            self.starts = self.frames.cpu().where(torch.tensor(asked), before).to(self.frames)

    def _for_each_team(self, make: Callable[[Blueprint], nn.Module]) -> Any:
        networks = {team: make(blueprint) for team, blueprint in self._blueprints.items()}
        return networks[()] if () in networks else TeamNetworks(networks)

    def _run(self, network: Any, td: TensorDictBase) -> TensorDictBase:
        return (
            network(td, self._act) if isinstance(network, TeamNetworks) else self._act(network, td)
        )

    def _act(self, network: Any, td: TensorDictBase) -> TensorDictBase:
        """Act for one agent, or for one team."""
        raise NotImplementedError

    def _explores(self) -> bool:
        return exploring() and not self._offline

    def _warming_up(self) -> Tensor:
        return self._frames_since(0) < self.init_random_frames

    def _frames_since(self, start: int) -> Tensor:
        return self.frames if self.starts is None else self.frames - self.starts[start]


def _expect_starts(module: Explorer, state: Mapping[str, Tensor], prefix: str, *_: object) -> None:
    module.starts = module.frames.new_zeros(2) if f"{prefix}starts" in state else None


class QValuePolicy(Explorer):
    """Takes the allowed choice of highest value, or with probability epsilon any allowed one.

    Args:
        observation_spec: The env's; the network reads its entry `observation`.
        action_spec: The env's, which must be one choice.
        eps_init: Epsilon at first. With `init_from`, epsilon goes on unless this is given.
        eps_end: Epsilon in the end. Keep it above 0, or the values of unused choices go stale.
        annealing_num_steps: Over how many frames it falls, in a straight line. A tenth of the run
            is usual; take more where rewards are rare.
        dueling: Give a state's value and the choices' advantages a network each, and add them.
            That learns faster where many choices are about as good.
        num_atoms: Learn each choice's distribution over so many returns, in place of its mean, as
            the loss "distributional-dqn" does.
        v_min: The lowest of those returns, at first. The loss widens the range where it must.
        v_max: The highest, at first.
        memory: "gru" or "lstm" gives each agent a state, and the learner then replays sequences.
        state_size: The size of that state.
        state_value: Also give the best allowed choice's value, which an estimator reads for PQN.
        mixer: For QMIX, what makes a team's value of its agents': "qmix", or a class like
            `rl_marl.QMixer`. It sees the env's global `state`, or else all the team's observations.
        mixing_embed_dim: The size of the mixer's hidden layer.
    """

    provides = ("mixer_network",)

    @checked
    def __init__(
        self,
        observation_spec: Composite,
        action_spec: Spec,
        *,
        eps_init: _Share = 1.0,
        eps_end: _Share = 0.1,
        annealing_num_steps: Annotated[int, Interval(ge=1, le=10**12)] = 1000,
        dueling: bool = False,
        num_atoms: Annotated[int, Interval(ge=2, le=10_000)] | None = None,
        v_min: _Return = -10.0,
        v_max: _Return = 10.0,
        memory: Literal["gru", "lstm"] | None = None,
        state_size: Annotated[int, Interval(ge=1, le=8192)] = 64,
        state_value: bool = False,
        mixer: str | Callable[..., nn.Module] | None = None,
        mixing_embed_dim: Annotated[int, Interval(ge=1, le=8192)] = 32,
        **options: Any,
    ) -> None:
        super().__init__(observation_spec, action_spec, **options)
        self.eps_init, self.eps_end = eps_init, eps_end
        self.annealing_num_steps = annealing_num_steps
        if v_min >= v_max:
            raise UsageError(f"v_min = {v_min} must be less than v_max = {v_max}")
        if options.get("critic_keys") is not None and mixer is None:
            raise UsageError("a Q-network is the policy itself, so it reads only actor_keys")
        support = torch.linspace(v_min, v_max, num_atoms) if num_atoms else None
        self.value_network = self._for_each_team(
            lambda x: x.q_network(memory, state_size, dueling, support, state_value)
        )
        if mixer is not None:
            self.mixer_network = self._for_each_team(lambda x: x.mixing(mixer, mixing_embed_dim))
        masks, actions = (
            [(team, key) if team else key for team in self._blueprints]
            for key in ("action_mask", "action")
        )
        self.in_keys = list(dict.fromkeys([*self.value_network.in_keys, *masks]))
        self.out_keys = [*self.value_network.out_keys, *actions]

    @property
    def epsilon(self) -> Tensor:
        """The present chance of a random choice."""
        done = (self._frames_since(1) / self.annealing_num_steps).clamp(max=1)
        return (self.eps_init + done * (self.eps_end - self.eps_init)).where(~self._warming_up(), 1)

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        return self._run(self.value_network, td)

    def _act(self, network: Any, td: TensorDictBase) -> TensorDictBase:
        values = network(td)["action_value"]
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
        centralized_critic: A team's Q-functions see all its actions, and the env's global `state`
            or else all its observations, rather than one agent's own.
        critic: A Q-network of your own, as for `StochasticActorCritic`.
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
        centralized_critic: bool = False,
        critic: Critic | None = None,
        sigma: Annotated[float, Interval(ge=0, le=10)] = 0.1,
        **options: Any,
    ) -> None:
        super().__init__(observation_spec, action_spec, **options)
        self.sigma = sigma
        self.qvalue_network = self._for_each_team(
            lambda x: x.critics(num_qvalue_nets, centralized_critic, critic)
        )
        self.actor_network = self._for_each_team(
            lambda x: DeterministicActor(*x.network(x.action.shape.numel()), x.action)
        )
        self.in_keys, self.out_keys = self.actor_network.in_keys, self.actor_network.out_keys

    @property
    def value_network(self) -> Any:
        """The Q-functions, by the name that `DDPGLoss` has for them."""
        return self.qvalue_network

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        return self._run(self.actor_network, td)

    def _act(self, network: Any, td: TensorDictBase) -> TensorDictBase:
        action, bounds = network(td)["action"], network.range
        if not self._explores():
            return td
        noisy = torch.addcmul(action, bounds.radius, torch.randn_like(action), value=self.sigma)
        uniform = torch.lerp(bounds.low, bounds.high, torch.rand_like(action))
        chosen = uniform.where(self._warming_up(), noisy)
        return td.set("action", chosen.clamp(bounds.low, bounds.high))


class StochasticActorCritic(Explorer):
    """A stochastic policy and an ensemble of Q-functions: for SAC and its kin, and IQL.

    Args:
        observation_spec: The env's; the networks read its entry `observation`.
        action_spec: The env's. One that is continuous and bounded gets a tanh-normal policy, and
            one choice a categorical policy, which keeps to `action_mask`.
        num_qvalue_nets: How many Q-functions.
        centralized_critic: A team's Q-functions see all its actions, and the env's global `state`
            or else all its observations, rather than one agent's own.
        critic: The class of a Q-network of your own, for continuous actions. It is made with those
            of `in_features`, `action_features` and `out_features` that it names. It is called with
            `[batch, in_features]` and with actions from -1 to 1, and gives `[batch, out_features]`.
        num_quantiles: Each Q-function gives so many quantiles of the return, for the loss "tqc".
        num_atoms: Each gives a distribution over so many returns, for the loss "flash-sac".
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
        centralized_critic: bool = False,
        critic: Critic | None = None,
        num_quantiles: _Members | None = None,
        num_atoms: Annotated[int, Interval(ge=2, le=10_000)] | None = None,
        state_value: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(observation_spec, action_spec, **options)
        if sum(map(bool, (num_quantiles, num_atoms, centralized_critic))) > 1:
            raise UsageError("num_quantiles, num_atoms and centralized_critic exclude each other")

        def critics(plan: Blueprint) -> nn.Module:
            if not plan.choices:
                size = num_qvalue_nets
                return plan.critics(size, centralized_critic, critic, num_quantiles, num_atoms)
            if critic or num_quantiles or num_atoms:
                raise UsageError(
                    "critic, num_quantiles and num_atoms need continuous actions; for choices, "
                    'take the loss "sac", "distributional-dqn" or "pqn"'
                )
            return plan.choice_critics(num_qvalue_nets, centralized_critic)

        self.qvalue_network = self._for_each_team(critics)
        self.actor_network = self._for_each_team(Blueprint.stochastic_actor)
        if state_value:
            self.value_network = self._for_each_team(
                lambda x: Head(*x.network(1, for_policy=False), "state_value")
            )
        self.in_keys, self.out_keys = self.actor_network.in_keys, self.actor_network.out_keys

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        return self._run(self.actor_network, td)

    def _act(self, network: Any, td: TensorDictBase) -> TensorDictBase:
        if not (self.init_random_frames and self._explores()):
            return network(td)
        trained = ~self._warming_up()
        if not isinstance(network, GaussianActor):
            dist = network.build_dist_from_params(
                td.set("logits", network.get_dist(td).scores.where(trained, 0))
            )
            action = dist.sample()
            return td.set("action", action).set("action_log_prob", dist.log_prob(action))
        normal = network.get_dist(td).normal
        dist = network.dist(normal.loc.where(trained, 0), normal.scale.where(trained, _FLAT), td)
        return network.act(td, dist, explore=True)
