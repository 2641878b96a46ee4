"""Refusing a module or an update that would not fit in memory, before it is made."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from rl_core import check_memory, optional
from rl_train._processes.randomness import random_state, set_random_state
from rl_train._recipe.checked_table import CheckedTable
from rl_train._recipe.tree import leaves

if TYPE_CHECKING:
    from rl_train._recipe.build import Builder

_T = TypeVar("_T")
_SMALL = 2**28  # bytes of weights, up to which a module is simply built
_COPIES_IN_TRAINING = 4  # the weights, their gradients, and Adam's two moments


class _WeightCounter(TorchFunctionMode):
    """Counts the tensors that layers start from. Once they are many, the rest get no memory."""

    def __init__(self) -> None:
        self.bytes, self.largest = 0, torch.Size()

    def __torch_function__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not torch.empty or kwargs.get("device") is not None:
            return func(*args, **kwargs)
        hollow = func(*args, **kwargs | {"device": "meta"})
        self.bytes += hollow.nbytes
        self.largest = max(self.largest, hollow.shape, key=math.prod)
        return hollow if self.bytes > _SMALL else func(*args, **kwargs)


def build_if_it_fits(
    build: Callable[[], _T], part: CheckedTable, device: torch.device, trains: bool
) -> _T:
    """`build()`, which makes a module. A large one is first built without memory, to be sized."""
    before = random_state(device)
    try:
        with _WeightCounter() as counter:
            module = build()
        if counter.bytes <= _SMALL:
            return module
    except Exception:  # it may have failed for want of real tensors; if not, it will fail again
        if counter.bytes <= _SMALL:
            raise
    sizes, sizeless = {*counter.largest}, optional.Module(part.target).changeable_options
    keys = [
        f"module.{key}"
        for key, value in sorted(part.values.items())
        if key not in sizeless and sizes & {*_numbers(value)}
    ]
    check_memory(
        counter.bytes * (_COPIES_IN_TRAINING if trains else 1),
        f"the module {part.label!r}{', with its gradients and optimiser state,' * trains}",
        f"its largest weight has shape {list(counter.largest)}, so "
        + (f"lower {' or '.join(keys)}" if keys else "shrink the observation, in env.transforms"),
        device=device,
    )
    set_random_state(before, device)
    return build()


def _numbers(value: object) -> Iterator[int]:
    for leaf in leaves(value):
        if isinstance(leaf, CheckedTable):
            yield from _numbers(leaf.values)
        elif isinstance(leaf, int):
            yield leaf


def refuse_large_updates(builder: "Builder") -> None:
    """A forward pass keeps about two numbers of each row for each unit, which has one bias."""
    rows, key = _rows_in_a_pass(builder)
    module = builder["module"]
    if optional.Module(module).minibatch_unit == "group":  # its rows are not steps
        return
    biases = [x for name, x in module.named_parameters() if "bias" in name and not is_lazy(x)]
    check_memory(
        2 * rows * sum(x.nbytes for x in biases),
        f"an update on {rows:,} rows",
        f"lower {key}, or set learner.micro_batch_size",
        device=builder.device,
    )


def _rows_in_a_pass(builder: "Builder") -> tuple[int, str]:
    """Estimate an update's rows from the usual options, or give 0; and name the key to lower."""
    tables: Mapping[str, Any] = {x: y.options_in_effect() for x, y in builder.plan.parts.items()}

    def number(key: str) -> float:
        table, _, option = key.partition(".")
        value = tables.get(table, {}).get(option)
        return value if isinstance(value, int) else math.inf

    limits = {key: number(key) for key in ("learner.micro_batch_size", "buffer.batch_size")}
    if "minibatch_size" in tables["learner"]:
        batch = builder["env"].batch_size.numel() * number("collector.steps")
        limits["learner.minibatch_size"] = min(number("learner.minibatch_size"), batch)
    key = min(limits, key=limits.__getitem__)
    return (0 if math.isinf(limits[key]) else int(limits[key])), key
