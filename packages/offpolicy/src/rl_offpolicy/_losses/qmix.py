"""Q-learning on a side's value, which is made of its agents' values."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, unravel_key
from torch import Tensor, nn
from torch.nn import functional

from rl_core import Module, Side, UsageError, checked, refuse
from rl_core.batch import SHARED_KEYS, blank, real_steps
from rl_offpolicy import _migrations
from rl_offpolicy._losses.base import ROW_KEYS, keys_of_steps, recipe_defaults
from rl_offpolicy._losses.dqn import DQNLoss
from rl_offpolicy._modules.centralized import CHOICE_KEYS
from rl_offpolicy._modules.networks import allowed_only, best_choice
from rl_offpolicy._modules.q_networks import STATE, RecurrentQNetwork
from rl_offpolicy._seats import seat_table
from rl_offpolicy._transitions import Transitions, by_row

_EXPLORATION: dict[str, Any] = {"annealing_num_steps": 10_000, "eps_end": 0.05}
_ASK = 'say who wins together, as in env.sides = { red = ["red_0", "red_1"], blue = ["blue_0"] }'
_ENOUGH_REWARDS = 256  # so many sampled steps must have had a reward, to show that all cancel
_Agents = dict[str, Tensor]
"""Entries of `[rows, agents, ...]`; or once they are seated, of `[rows, sides, seats, ...]`."""


class _SideLoss(DQNLoss):
    """DQN on the value of a side, whose episode terminates when none of its agents is left.

    A side's reward is its agents' mean. While they have always been paid alike, that is one reward
    for all, so the mean leaves out the agents that are not there.
    """

    extra_keys = ("mask",)
    learns_whole_side = True
    paid_alike: Tensor
    _seats: Tensor | None
    _rewarded: Tensor

    @checked
    def __init__(self, value_network: Module, *, side: Side | None = None, **options: Any) -> None:
        super().__init__(value_network, side=side, **options)
        if side and side.others and not side.seats:
            refuse(f"this loss must know the sides of the teams {', '.join(side.teams)}; {_ASK}")
        self._knows_sides = bool(side and side.seats)
        others = side.others if side and side.seats else []
        networks = {team: side.module.value_network[team] for team in others if side}
        self.other_networks = nn.ModuleDict(networks)
        if any(isinstance(network, RecurrentQNetwork) for network in networks.values()):
            self.minibatch_unit = "sequence"
        self.target_other_networks = self.make_target(self.other_networks)
        self._inputs_of_others = {
            team: [*(key for key in network.in_keys if key != "is_init"), "mask", "action_mask"]
            for team, network in networks.items()
        }
        self._shared_inputs: list[NestedKey] = []
        self._choice_keys: list[str] = []
        table = seat_table(side) if side else []
        self._count_of_agents = sum(side.teams.values()) if side else 0
        self.register_buffer("_seats", torch.tensor(table) if table[1:] else None, persistent=False)
        self.register_buffer("paid_alike", torch.tensor(True))
        self.register_load_state_dict_pre_hook(_migrations.add_paid_alike)
        # How many sampled steps had a reward for an agent, and how many had one for the side.
        self.register_buffer("_rewarded", torch.zeros(2, dtype=torch.int64), persistent=False)

    @property
    def in_keys(self) -> list[NestedKey]:
        """Every entry that the loss may read, those of the side's other teams included."""
        keys = [*super().in_keys, *self._shared_inputs]
        keys += [unravel_key(("next", key)) for key in self._shared_inputs]
        for team, inputs in self._inputs_of_others.items():
            paths = ((key,) if isinstance(key, str) else key for key in keys_of_steps(inputs))
            keys += [
                ("next", "others", team, *x[1:]) if x[0] == "next" else ("others", team, *x)
                for x in paths
                if x != ("next", STATE)
            ]
        return keys

    def terms(self, steps: Transitions) -> dict[str, Tensor]:
        if not steps.of_team:
            raise UsageError(f"{type(self).__name__} needs a team's batch, with an axis of agents")
        teams = [self._of_team(steps, self.value_network, self.target_value_network)]
        for team, inputs in self._inputs_of_others.items():
            theirs = Transitions(_view_of(steps.batch, team), inputs, self.gamma)
            networks = self.other_networks[team], self.target_other_networks[team]
            teams.append(self._of_team(theirs, *networks))
        now, following = (self._seated(each) for each in zip(*teams, strict=True))
        sides = Transitions(self._as_agents(steps.batch, now, following), (), self.gamma)
        with torch.no_grad():
            ahead = self._mix(following, steps, is_next=True)
        value = self._mix(now, steps, is_next=False)
        return self.td_loss(sides, value, sides.target(ahead)) | {"count": sides.count}

    def _mix(self, agents: _Agents, steps: Transitions, *, is_next: bool) -> Tensor:
        """Each side's value in each row, along one axis. With `is_next`, it is the target's."""
        raise NotImplementedError

    def _of_team(self, steps: Transitions, online: Any, slow: Any) -> tuple[_Agents, _Agents]:
        """What the agents did, and what they would do next. An absent one's value is 0."""
        values, judge, ahead = (x["action_value"] for x in self._outputs(steps, online, slow))
        stays = steps.next["mask"][:, 0] if "mask" in steps.next else ~steps.terminated
        real = real_steps(steps.batch, steps.shape)
        here = steps.now["mask"][:, 0] if "mask" in steps.now else torch.ones_like(stays)
        now = self._choices(values, steps.action.long(), here, steps.now)
        now |= {"reward": steps.reward, "real": here if real is None else real.reshape(-1)}
        following = self._choices(ahead, best_choice(judge, steps.next), stays, steps.next)
        rows = (-1, steps.shape[-1])
        return (
            {key: entry.unflatten(0, rows) for key, entry in now.items()},
            {key: entry.unflatten(0, rows) for key, entry in following.items()},
        )

    def _choices(self, values: Tensor, action: Tensor, here: Tensor, td: TensorDictBase) -> _Agents:
        entries = {"value": values.gather(1, action.unsqueeze(1)).squeeze(1).where(here, 0)}
        if self._choice_keys:
            entries["action_value"], entries["action"] = blank(values, here), blank(action, here)
            entries["action_mask"] = allowed_only(torch.zeros_like(values), td) == 0
        return entries | {"here": here}

    def _seated(self, teams: Sequence[_Agents]) -> _Agents:
        """The teams' agents by side. An empty seat, or a choice that a team lacks, holds zeros."""
        seated = {}
        for key in teams[0]:
            parts = [team[key] for team in teams]
            if parts[0].ndim == 3:
                most = max(x.shape[-1] for x in parts)
                parts = [functional.pad(x, (0, most - x.shape[-1])) for x in parts]
            if self._seats is None:
                seated[key] = (torch.cat(parts, 1) if parts[1:] else parts[0]).unsqueeze(1)
            else:
                empty = torch.full_like(parts[0][:, :1], key == "action_mask")
                seated[key] = torch.cat([*parts, empty], 1)[:, self._seats]
        return seated

    @torch.no_grad()
    def _reward(self, now: _Agents) -> Tensor:
        """Each side's reward. It also notes whether rewards are alike, and whether they cancel."""
        rewards, real = now["reward"], now["real"]
        highest = rewards.where(real, -torch.inf).amax(-1)
        lowest = rewards.where(real, torch.inf).amin(-1)
        self.paid_alike.logical_and_((highest <= lowest).all())
        sizes: Tensor | int = rewards.shape[-1]
        if self._seats is not None:
            sizes = (self._seats < self._count_of_agents).sum(-1)
        total = rewards.sum(-1)
        if not self._knows_sides:
            gross = rewards.abs().sum(-1)
            paid, earned = gross > 0, total.abs() > 1e-5 * gross
            self._rewarded.add_(torch.stack([paid.sum(), earned.sum()]))
        return total / real.sum(-1).clamp(min=1).where(self.paid_alike, sizes)

    def _as_agents(self, batch: TensorDictBase, now: _Agents, following: _Agents) -> TensorDictBase:
        """A batch in which each side is one agent. A lone side has no axis."""
        column = (*batch.shape, *([] if self._seats is None else [len(self._seats)]), 1)
        sides = batch.select("priority_weight", "steps_to_next_obs", strict=False)
        ended, reward = ~following["here"].any(-1), self._reward(now).view(column)
        sides["mask"] = now["real"].any(-1).view(column)
        sides["action"] = reward  # `Transitions` needs one, which nothing reads
        outcome = {"reward": reward, "terminated": ended.view(column)}
        return sides.set("next", TensorDict(outcome, batch.shape))

    def after_batch(self, metrics: Mapping[str, float]) -> None:
        """Call this after each batch's updates. It also finds rivals that were taken for a side."""
        super().after_batch(metrics)
        paid, earned = (0, 0) if self._knows_sides else self._rewarded.tolist()
        if paid >= _ENOUGH_REWARDS and not earned:
            refuse(f"this team's rewards always add up to 0, so its agents are rivals; {_ASK}")


def _view_of(td: TensorDictBase, team: str) -> TensorDictBase:
    """Another team's view, from the `others` of a team's."""
    entries = dict(td.select(*ROW_KEYS, strict=False).items()) | dict(td["others", team].items())
    following = TensorDict(dict(td["next", "others", team].items()), td.batch_size)
    return TensorDict({**entries, "next": following}, td.batch_size)


class VDNLoss(_SideLoss):
    """Value decomposition (Sunehag et al. 2017, arXiv:1706.05296): DQN on a side's sum.

    Args:
        value_network: Writes each agent's `action_value`.
        groups: If given, the env's, which must be teams.
    """

    recipe_defaults = recipe_defaults("q-value", **_EXPLORATION)

    @checked
    def __init__(
        self, value_network: Module, *, groups: Sequence[Any] | None = None, **options: Any
    ) -> None:
        if groups is not None and not all(groups):
            raise UsageError('VDN needs an env with teams; for one agent, take the loss "dqn"')
        super().__init__(value_network, **options)

    def _mix(self, agents: _Agents, steps: Transitions, *, is_next: bool) -> Tensor:
        return agents["value"].sum(-1).flatten()


class QMixerLoss(_SideLoss):
    """QMIX (Rashid et al. 2018, arXiv:1803.11485): DQN on a learnt mix of a side's values.

    Args:
        value_network: Writes each agent's `action_value`.
        mixer_network: Reads the agents' `chosen_action_value`, of `[rows, agents, 1]`, and writes
            the side's in its place, as `[rows, 1]`. It may read `state`, the team's entries, and
            the side's `action_value`, `action` and `action_mask`. If several sides share the team,
            the side's entries have an axis of sides after that of the rows.
    """

    recipe_defaults = recipe_defaults("q-value", mixer="qmix", **_EXPLORATION)

    @checked
    def __init__(self, value_network: Module, mixer_network: Module, **options: Any) -> None:
        super().__init__(value_network, **options)
        for key in mixer_network.in_keys:
            if key in CHOICE_KEYS:
                self._choice_keys.append(str(key))
            elif (key if isinstance(key, str) else key[0]) in SHARED_KEYS:
                self._shared_inputs.append(key)
            elif key not in (*self._inputs, "chosen_action_value"):
                self._inputs.append(key)
        self.mixer_network = mixer_network
        self.target_mixer_network = self.make_target(cast(nn.Module, mixer_network))

    def _mix(self, agents: _Agents, steps: Transitions, *, is_next: bool) -> Tensor:
        inputs, whole = (steps.next, steps.batch["next"]) if is_next else (steps.now, steps.batch)
        td, anyone = by_row(inputs, steps.shape[-1]), agents["here"].flatten(1).any(1)
        for key in (key for key in self._shared_inputs if key in whole):
            td[key] = blank(whole[key].flatten(0, whole.ndim - 1), anyone)
        entries = {key: agents[key] for key in self._choice_keys}
        for key, x in (entries | {"chosen_action_value": agents["value"].unsqueeze(-1)}).items():
            td[key] = x.squeeze(1) if self._seats is None else x
        mixer = self.target_mixer_network if is_next else self.mixer_network
        return mixer(td)["chosen_action_value"].flatten()
