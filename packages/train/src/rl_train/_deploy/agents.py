"""Dicts by agent name, as a PettingZoo loop has them, to and from a policy's dicts by team."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rl_core import Spec, UsageError, convert, did_you_mean
from rl_train._deploy.entries import as_the_simulator_counts, at, batch_axes, first_choice, put
from rl_train._flat import Path

GroupMap = Mapping[str, Sequence[str]]


def is_by_agent(given: object, group_map: GroupMap) -> bool:
    """A lone agent may have its team's name. A team's entry is then a dict with "observation"."""
    if not isinstance(given, Mapping) or not group_map:
        return False
    agents = {name for names in group_map.values() for name in names}
    keys = {str(key) for key in given} - {"state"}
    if keys & (agents - group_map.keys()):
        for key in keys - agents:
            raise UsageError(f"the env has no agent {key!r}. {did_you_mean(key, agents)}")
        return True
    by_team = (isinstance(x, Mapping) and "observation" in x for k, x in given.items() if k in keys)
    return keys <= agents and not (keys == group_map.keys() and all(by_team))


class ByAgent:
    """The observations of some of the agents, joined by team. The others count as absent.

    Args:
        given: By agent name, with any global `state`.
        group_map: Each team's agents.
        inputs: The specs of what the policy reads, with the agent axis.
        masks: What converts each team's action mask.
        waiting: The teams in which an agent that is not given has left its side, and so waits.
    """

    def __init__(
        self,
        given: Mapping[Any, Any],
        group_map: GroupMap,
        inputs: Mapping[Path, Spec],
        masks: Mapping[Path, convert.ActionMasks],
        waiting: Collection[str],
    ) -> None:
        seats = {x: (team, i) for team, names in group_map.items() for i, x in enumerate(names)}
        self._seats = {key: seats[str(key)] for key in given if key != "state"}
        self._sizes = {team: len(names) for team, names in group_map.items()}
        self._batch: tuple[int, ...] = ()
        self.tensors = False
        """Whether it was given tensors, and not arrays."""
        values: dict[Path, dict[int, Tensor]] = {
            path: {} for path in inputs if path[0] in group_map
        }
        for key, (team, index) in self._seats.items():
            own = {path[1:]: x.unbatched(1) for path, x in inputs.items() if path[0] == team}
            read = self._read(str(key), given[key], own, masks.get((team, "action_mask")))
            for path, value in read.items():
                values[team, *path][index] = value
        self.by_team: dict[str, Any] = {"state": given["state"]} if "state" in given else {}
        for path, rows in values.items():
            spec: Any = inputs[path].unbatched(1)
            is_set = path[1] == "action_mask" or (path[1] == "mask" and path[0] in waiting)
            filler = torch.full((*self._batch, *spec.shape), is_set, dtype=spec.dtype)
            filler = as_the_simulator_counts(filler, spec)
            each = [rows.get(index, filler) for index in range(self._sizes[path[0]])]
            put(self.by_team, path, torch.stack([x.cpu() for x in each], len(self._batch)))

    def split(self, by_team: Mapping[str, Any]) -> dict[Any, Any]:
        """The share of each agent that was given, in its team's tensors."""

        def share(tree: Any, index: int) -> Any:
            if isinstance(tree, Mapping):
                return {key: share(value, index) for key, value in tree.items()}
            own = tree.select(len(self._batch), index)
            return own if self.tensors else own.numpy(force=True)[()]

        return {key: share(by_team[team], index) for key, (team, index) in self._seats.items()}

    def given(self, team: str) -> Tensor:
        """Flags for the team's agents, as `[agents, 1]`."""
        seats = set(self._seats.values())
        return torch.tensor([[(team, index) in seats] for index in range(self._sizes[team])])

    def _read(
        self,
        agent: str,
        observed: Any,
        specs: Mapping[Path, Spec],
        masks: convert.ActionMasks | None,
    ) -> dict[Path, Tensor]:
        entries = {"observation": observed}
        keeps_mask = any(path[:2] == ("observation", "action_mask") for path in specs)
        if isinstance(observed, Mapping) and "action_mask" in observed and not keeps_mask:
            rest = {key: value for key, value in observed.items() if key != "action_mask"}
            inner = rest["observation"] if list(rest) == ["observation"] else rest
            entries = {"observation": inner, "action_mask": observed["action_mask"]}
        read: dict[Path, Tensor] = {}
        for path, spec in sorted(specs.items(), key=lambda item: item[0][0] != "observation"):
            name = repr(".".join((agent, *path)))
            if path in (("mask",), ("acted",)):
                read[path] = torch.ones((*self._batch, 1), dtype=torch.bool)
            elif path[0] == "action_mask" and masks is not None:
                mask = masks.to_array(at(entries, path[:1]), name, batch=self._batch)
                read[path] = torch.as_tensor(at(mask, path[1:]))
            else:
                value = at(entries, path)
                self._batch, self.tensors = batch_axes(value, spec, name), isinstance(value, Tensor)
                start = first_choice(spec)
                tensor = convert.to_tensor(value, spec, name, batch=self._batch, start=start)
                read[path] = as_the_simulator_counts(tensor, spec)
        return read
