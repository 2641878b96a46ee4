"""What a run learns besides its module's weights, for `init_from` and a loaded policy's critic."""

import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from rl_core import distributed, networks_in, optional
from rl_train._recipe.by_hand import named_parts

log = logging.getLogger("rl_train")
_FIRST = "first/"
# What these hold is data, or belongs to the episodes.
_NOT_LEARNT = (
    "module",
    "env",
    "eval_env",
    "collector",
    "buffer",
    "storage",
    "sampler",
    "opponents",
)


class Learnt:
    """The networks, parameters and buffers of a run's other parts, and their `warm_start_state`.

    A frozen network or a buffer counts once training has changed it. So a teacher is left out, and
    so is a copy of the module's weights, such as a target network, which a new run makes anew.
    Make this when the parts have just been built.
    """

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._module = parts["module"]
        self._parts = {k: x for k, x in named_parts(parts) if k not in _NOT_LEARNT}
        self._declared = {
            f"{name}.{key}"
            for name, part in self._parts.items()
            for key in optional.Part(part).warm_start_state()
        }
        self._copies: set[nn.Module] = set()
        self._copies = {x for _, x, _ in self._holders() if x and _is_copy(x, self._module)}
        self._first = {
            key: _first_value(x) for _, _, own in self._holders() for key, x in own.items()
        }

    def tensors(self) -> dict[str, Tensor]:
        """Copies on the CPU, by name. A setting's first value comes with it."""
        saved: dict[str, Tensor] = {}
        for _, _, own in self._holders():
            if any(x.requires_grad or self._has_changed(key, x) for key, x in own.items()):
                saved |= {key: _on_cpu(x) for key, x in own.items() if not is_lazy(x)}
        settings = {k for _, x, own in self._holders() for k in own if _is_setting(x, own[k])}
        return saved | {
            _FIRST + k: self._first[k] for k in settings & saved.keys() & self._first.keys()
        }

    @torch.no_grad()
    def take(self, saved: Mapping[str, Tensor], source: str, wanted: Callable[[str], bool]) -> None:
        """Take another run's, but for a setting to which this recipe gives another first value."""
        for name, network, own in self._holders():
            own = {key: x for key, x in own.items() if wanted(key)}
            if all(key in saved and _fits(saved[key], x) for key, x in own.items()):
                for key, tensor in own.items():
                    if _is_setting(network, tensor) and _FIRST + key in saved:
                        is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
                        if is_frozen or not torch.equal(saved[_FIRST + key], tensor.cpu()):
                            continue
                    fill(tensor, saved[key])
            elif not distributed.rank() and any(
                x.requires_grad or key in self._declared for key, x in own.items()
            ):
                log.warning("%s has no %s to go on from, so that starts afresh", source, name)

    def _holders(self) -> Iterator[tuple[str, nn.Module | None, dict[str, Tensor]]]:
        """Yield `(name, network, tensors)`, each tensor once. A lone tensor has no network."""
        seen = {id(x) for x in self._module.state_dict(keep_vars=True).values()}
        seen |= {id(x) for copy in self._copies for x in copy.state_dict(keep_vars=True).values()}
        for name, part in sorted(
            self._parts.items(), key=lambda item: not item[0].startswith("loss")
        ):
            for key, tensor in optional.Part(part).warm_start_state().items():
                seen.add(id(tensor))
                yield f"{name}.{key}", None, {f"{name}.{key}": tensor}
            if not (optional.Part(part).load_state_dict or name.startswith("loss")):
                continue
            networks, held = networks_in(part), dict[str, dict[str, Tensor]]()
            for key, tensor in saved_tensors(networks).items():
                if id(tensor) not in seen:
                    seen.add(id(tensor))
                    held.setdefault(key.partition(".")[0], {})[f"{name}.{key}"] = tensor
            children = dict(networks.named_children())
            yield from ((f"{name}.{key}", children.get(key), own) for key, own in held.items())

    def _has_changed(self, key: str, tensor: Tensor) -> bool:
        return key not in self._first or not torch.equal(self._first[key], _first_value(tensor))


def saved_tensors(network: nn.Module) -> dict[str, Tensor]:
    """Return a network's parameters, and those of its buffers that it saves, by name."""
    saved = nn.Module.state_dict(network, keep_vars=True)  # a hook may have one of its own
    return {k: x for k, x in (*network.named_parameters(), *network.named_buffers()) if k in saved}


@torch.no_grad()
def fill(tensor: Tensor, value: Tensor) -> None:
    if is_lazy(tensor):
        tensor.materialize(value.shape)
    tensor.copy_(value)


def _is_setting(network: nn.Module | None, tensor: Tensor) -> bool:
    """Whether its first value is an option's, as a temperature's is, and not drawn at random."""
    return (
        network is None
        and not is_lazy(tensor)
        and not (tensor.requires_grad and tensor.numel() > 1)
    )


def _first_value(tensor: Tensor) -> Tensor:
    """Return a copy to compare a tensor with later. Of a large tensor, only the sum is kept."""
    if is_lazy(tensor):
        return torch.zeros(0)
    return _on_cpu(tensor if tensor.numel() <= 2**16 else tensor.sum())


def _on_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True).contiguous()


def _fits(saved: Tensor, tensor: Tensor) -> bool:
    return is_lazy(tensor) or saved.shape == tensor.shape


def _is_copy(network: nn.Module, module: nn.Module) -> bool:
    """Whether it is frozen, and each of its weights equals one of the module's."""
    weights, sources = [*network.parameters()], [x for x in module.parameters() if not is_lazy(x)]
    return bool(weights) and all(
        not x.requires_grad and any(x.device == y.device and torch.equal(x, y) for y in sources)
        for x in weights
    )
