"""The state of a run's components, besides the module's weights."""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from rl_core import UsageError, distributed, optional
from rl_core.distributed import local_part
from rl_train._processes.sharded import has_shards
from rl_train._recipe.by_hand import named_parts
from rl_train._runs import plain
from rl_train._runs.checkpoints import OBJECTS, SIMULATOR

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
        states[name] = state
    return states


def restore(components: Mapping[str, Any], states: Mapping[str, Any], *, episodes: bool) -> bool:
    """Load `gather`'s result, and say whether the env's episodes go on from where they were."""
    continues = episodes and bool(states.get("env")) and states.get("collector") != {}
    if continues:
        try:
            components["env"].load_state_dict(states["env"])
        except Exception as error:  # such as a simulator's pickle from another version of it
            log.warning("the env's saved state cannot be loaded: %r", error)
            continues = False
    skipped = {"env"} if continues else {"env", "collector"}
    for name, component in _stateful(components):
        if name in states and name not in skipped:
            try:
                _load(component, states[name])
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


def packed(state: Mapping[str, Any]) -> dict[str, Any]:
    """A rank's whole state as plain data, with the pickles of what is not under "pickles"."""
    objects: dict[str, dict[str, object]] = {SIMULATOR: {}, OBJECTS: {}}
    components = {
        name: plain.encode(own, objects[_kind(name)], f"the state_dict of {name!r}, at ")
        for name, own in state["components"].items()
    }
    rest = plain.encode({**state, "components": None}, objects[OBJECTS])
    pickles = {kind: plain.pickled(own) for kind, own in objects.items() if own}
    return rest | {"components": components, "pickles": pickles}


def unpacked(state: Mapping[str, Any]) -> dict[str, Any]:
    """Undo `packed`. If the envs' state cannot be loaded, it is left out, and "lost" says why."""
    components, pickles, lost = state["components"], state["pickles"], state["lost"]
    episodes = {name: components[name] for name in components if _kind(name) == SIMULATOR}
    try:
        episodes = {} if lost else plain.decode(episodes, plain.unpickled(pickles.get(SIMULATOR)))
    except Exception as error:  # its classes may have changed in any way
        episodes, lost = {}, f"the env's saved state cannot be loaded ({error!r})"
    others = {name: own for name, own in components.items() if _kind(name) == OBJECTS}
    try:
        objects = plain.unpickled(pickles.get(OBJECTS))
    except (ImportError, AttributeError) as error:
        raise UsageError(f"this checkpoint needs code that is gone: {error}") from error
    result = plain.decode({**state, "components": others, "lost": lost}, objects)
    return result | {"components": result["components"] | episodes}


def _kind(component: str) -> str:
    return SIMULATOR if component in ("env", "collector") else OBJECTS
