"""The state of a run's components, besides the module's weights."""

import inspect
import logging
import os
import pickle
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torch.nn.parameter import is_lazy

from rl_core import distributed, optional
from rl_core.distributed import local_part
from rl_train._processes.sharded import has_shards
from rl_train._recipe.by_hand import named_parts

log = logging.getLogger("rl_train")


def gather(components: Mapping[str, Any]) -> dict[str, Any]:
    """The state of whatever has a `state_dict`. An env that cannot be saved has an empty one.

    So has a collector whose own envs cannot be.
    """
    weights = _places(components["module"].state_dict())
    states = {}
    for name, component in _stateful(components):
        state = component.state_dict()
        if isinstance(component, nn.Module):  # a loss holds the module, which is saved apart
            own = ((key, x) for key, x in state.items() if not _places({key: x}) & weights)
            state = {key: x for key, x in own if not is_lazy(x)}
        states[name] = _plain(state)
    return states


def restore(components: Mapping[str, Any], states: Mapping[str, Any], *, episodes: bool) -> bool:
    """Load `gather`'s result, and say whether the env's episodes go on from where they were."""
    continues = episodes and bool(states.get("env")) and states.get("collector") != {}
    if continues:
        try:
            components["env"].load_state_dict(_revived(states["env"]))
        except Exception as error:  # such as a simulator's pickle from another version of it
            log.warning("the env's saved state cannot be loaded: %r", error)
            continues = False
    skipped = {"env"} if continues else {"env", "collector"}
    for name, component in _stateful(components):
        if name in states and name not in skipped:
            try:
                _load(component, _revived(states[name]))
            except AttributeError as error:
                error.add_note(
                    f"The state of {name} is loaded before rl_run_start, so its load_state_dict "
                    "can use only what __init__ has made."
                )
                raise
    return continues


def _load(component: Any, state: Any) -> None:
    """An `nn.Module` was saved without the weights that it shares with the run's module."""
    if not isinstance(component, nn.Module):
        component.load_state_dict(state)
    elif "strict" in inspect.signature(component.load_state_dict).parameters:
        component.load_state_dict(state, strict=False)
    else:
        component.load_state_dict({**component.state_dict(), **state})


def unpicklable(states: Mapping[str, Any]) -> str:
    """The first component whose state cannot be pickled."""
    for name, state in states.items():
        try:
            with Path(os.devnull).open("wb") as nowhere:
                torch.save(state, nowhere, cloudpickle)
        except (pickle.PicklingError, AttributeError, TypeError):
            return repr(name)
    return "another rank's component"


def load_on_all_ranks(module: nn.Module, load: Callable[[], object]) -> None:
    """`load` fills the module from the disk, which only rank 0 need have unless it is sharded."""
    if has_shards(module):
        load()
        return

    def first() -> dict[str, Any]:
        load()
        state = module.state_dict() if distributed.world_size() > 1 else {}
        return {key: x.cpu() if isinstance(x, torch.Tensor) else x for key, x in state.items()}

    state = distributed.on_rank_zero(first)
    if distributed.rank():
        module.load_state_dict(state)


def _stateful(components: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    parts = ((name, x) for name, x in named_parts(components) if name != "module")
    return ((name, x) for name, x in parts if optional.Part(x).load_state_dict)


def _places(state: Mapping[str, Any]) -> set[tuple[int, int]]:
    tensors = (local_part(x) for x in state.values() if torch.is_tensor(x) and not is_lazy(x))
    return {(x.data_ptr(), x.numel()) for x in tensors if x.layout == torch.strided}


def _plain(value: Any) -> Any:
    """With TensorDicts as dicts, so that a checkpoint does not depend on how they pickle."""
    if isinstance(value, TensorDictBase):
        entries = {key: _plain(item) for key, item in value.items()}
        return {"__tensordict__": list(value.batch_size), "entries": entries}
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if type(value) is list else value


def _revived(value: Any) -> Any:
    if type(value) is dict and "__tensordict__" in value:
        return TensorDict(_revived(value["entries"]), value["__tensordict__"])
    if type(value) is dict:
        return {key: _revived(item) for key, item in value.items()}
    return [_revived(item) for item in value] if type(value) is list else value
