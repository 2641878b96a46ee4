"""Policies that explore, sized from an env's specs. Their networks are what the losses take."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import torch
from annotated_types import Interval
from tensordict import TensorDictBase
from torch import Tensor, nn

from rl_core import Composite, Spec, UsageError, checked
from rl_core.nn import TeamNetworks
from rl_offpolicy._modules.blueprint import Blueprint, Critic
from rl_offpolicy._modules.explorer import EPSILON, Explorer
from rl_offpolicy._modules.networks import (
    ChoiceActor,
    GaussianActor,
    Head,
    best_choice,
    gumbel_like,
)

_Members = Annotated[int, Interval(ge=1, le=1000)]
_Share = Annotated[float, Interval(ge=0, le=1)]
_Return = Annotated[float, Interval(ge=-1e12, le=1e12)]
_FLAT = 0.85  # the tanh of a centred normal with this scale is close to uniform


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
        mixer: For QMIX, what makes a side's value of its agents': "qmix", or a class like
            `rl_marl.QMixer`. It sees the env's global `state`, or else all the side's observations.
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
            lambda plan: plan.q_network(memory, state_size, dueling, support, state_value)
        )
        if mixer is not None:
            mixers = {
                team: plan.mixing(mixer, mixing_embed_dim)
                for team, plan in self._blueprints.items()
                if plan.side is None or plan.side.is_first
            }
            self.mixer_network = TeamNetworks(mixers)  # a side's is under its first team
        masks, actions = (
            [(team, key) if team else key for team in self._blueprints]
            for key in ("action_mask", "action")
        )
        self.in_keys = list(dict.fromkeys([*self.value_network.in_keys, *masks]))
        self.out_keys = [*self.value_network.out_keys, *actions]

    @property
    def epsilon(self) -> Tensor:
        """The present chance of a random choice."""
        done = (self._frames_since(EPSILON) / self.annealing_num_steps).clamp(max=1)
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
        action_spec: The env's, which must be continuous and bounded. With `centralized_critic` it
            may be one choice, which is then explored by sampling from the softmax of `logits`.
        num_qvalue_nets: How many Q-functions.
        centralized_critic: A team's Q-functions see its side's actions, and the env's global
            `state` or else its side's observations, rather than one agent's own.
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

        def critics(plan: Blueprint) -> nn.Module:
            if plan.choices and centralized_critic and critic is None:
                return plan.choice_critics(num_qvalue_nets, centralized=True)
            return plan.critics(num_qvalue_nets, centralized_critic, critic)

        self.qvalue_network = self._for_each_team(critics)
        self.actor_network = self._for_each_team(Blueprint.deterministic_actor)
        self.in_keys, self.out_keys = self.actor_network.in_keys, self.actor_network.out_keys

    @property
    def value_network(self) -> Any:
        """The Q-functions, by the name that `DDPGLoss` has for them."""
        return self.qvalue_network

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        return self._run(self.actor_network, td)

    def _act(self, network: Any, td: TensorDictBase) -> TensorDictBase:
        action = network(td)["action"]
        if not self._explores():
            return td
        if isinstance(network, ChoiceActor):
            logits = td["logits"].masked_fill(self._warming_up(), 0)
            return td.set("action", best_choice(logits + gumbel_like(logits), td))
        bounds, noise = network.range, self._held(torch.randn_like(action), td)
        noisy = torch.addcmul(action, bounds.radius, noise, value=self.sigma)
        share = torch.special.ndtr(noise) if self.noise_hold > 1 else torch.rand_like(action)
        chosen = torch.lerp(bounds.low, bounds.high, share).where(self._warming_up(), noisy)
        return td.set("action", chosen.clamp(bounds.low, bounds.high))


class StochasticActorCritic(Explorer):
    """A stochastic policy and an ensemble of Q-functions: for SAC and its kin, and IQL.

    Args:
        observation_spec: The env's; the networks read its entry `observation`.
        action_spec: The env's. One that is continuous and bounded gets a tanh-normal policy, and
            one choice a categorical policy, which keeps to `action_mask`.
        num_qvalue_nets: How many Q-functions.
        centralized_critic: A team's Q-functions see its side's actions, and the env's global
            `state` or else its side's observations, rather than one agent's own.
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
                lambda plan: Head(*plan.network(1, for_policy=False), "state_value")
            )
        self.in_keys, self.out_keys = self.actor_network.in_keys, self.actor_network.out_keys

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        return self._run(self.actor_network, td)

    def _act(self, network: Any, td: TensorDictBase) -> TensorDictBase:
        if not ((self.init_random_frames or self.noise_hold > 1) and self._explores()):
            return network(td)
        trained = ~self._warming_up()
        if not isinstance(network, GaussianActor):
            td.set("logits", network.get_dist(td).scores.where(trained, 0))
            dist = network.build_dist_from_params(td)
            action = dist.sample()
            return td.set("action", action).set("action_log_prob", dist.log_prob(action))
        normal = network.get_dist(td).normal
        loc, scale = normal.loc.where(trained, 0), normal.scale.where(trained, _FLAT)
        dist = network.dist(loc, scale, td)
        if self.noise_hold == 1:
            return network.write(td, dist, dist.sample())
        dist.pre_tanh = torch.addcmul(loc, scale, self._held(torch.randn_like(loc), td))
        return network.write(td, dist, network.dist(dist.pre_tanh, scale, td).mode)
