"""Collecting in NumPy, where the env offers to: making TensorDicts is most of a step's cost."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from rl_core import Env, Module, array_stepper, optional
from rl_core.nn import is_unmodified
from rl_train._collect.compiled import CompiledPolicy
from rl_train._flat import Path, walk

Arrays = dict[Any, Any]


def collect_arrays(
    env: Env,
    module: Any,
    td: TensorDictBase,
    batch: TensorDictBase,
    start: int,
    compiled: CompiledPolicy | None,
) -> TensorDictBase | None:
    """Fill `batch` from step `start` on, and return the next input; None if it cannot be done."""
    if start == batch.shape[1] or (step := array_stepper(env)) is None:
        return None
    nodes = batch.exclude("next"), batch["next"].exclude("info")
    entries = [x for node in nodes for x in node.values()]
    if not all(map(_is_array, entries)):
        return None
    act: Callable[[Arrays], Arrays] = functools.partial(_in_torch, module, td.batch_size)
    shortcut = None
    if compiled is not None and (inputs := compiled.inputs_for(td)):
        act = _CompiledOnArrays(compiled, inputs, act)
    elif "action_mask" not in td and (shortcut := _array_policy(module)):
        act = shortcut

    def by_time(node: TensorDictBase) -> Arrays:
        return {k: x.numpy().swapaxes(0, 1) for k, x in node.items() if isinstance(x, torch.Tensor)}

    steps, outcomes = by_time(batch), by_time(batch["next"])
    for key in optional.Env(env).info_keys:
        outcomes["info", key] = batch["next", "info", key].numpy().swapaxes(0, 1)
    if "mask" in steps:
        outcomes["mask"] = steps["mask"]
    now: Arrays = {key: value.numpy() for key, value in td.items()}
    for time in range(start, batch.shape[1]):
        written = act(now)
        now.update(written)
        carried = {key[1]: now.pop(key) for key in written if type(key) is tuple}  # a memory
        for key, value in now.items():
            steps[key][time] = value
        outcome, now = step(now["action"])
        now |= carried
        for key, value in (outcome | carried).items():
            outcomes[key][time] = value
    if shortcut and "action_log_prob" in batch:
        dist = module.build_dist_from_params(batch)
        batch["action_log_prob"].copy_(dist.log_prob(batch["action"]))
    return TensorDict({key: torch.tensor(value) for key, value in now.items()}, td.batch_size)


def _is_array(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu and value.dtype is not torch.bfloat16


class _CompiledOnArrays:
    def __init__(
        self, policy: CompiledPolicy, inputs: dict[Any, Any], eager: Callable[[Arrays], Arrays]
    ) -> None:
        self._policy, self._eager = policy, eager
        self._inputs = [(key, x.numpy()) for (key,), x in inputs.items()]
        self._outputs: Arrays = {}

    def __call__(self, now: Arrays) -> Arrays:
        for key, place in self._inputs:
            place[...] = now[key]
        if not self._policy.act():
            return self._eager(now)
        self._outputs = self._outputs or _as_arrays(self._policy.outputs)
        return self._outputs | {"action": self._outputs["action"].copy()}  # an env may keep it


def _in_torch(module: Module, batch_size: torch.Size, now: Arrays) -> Arrays:
    inputs = {key: torch.from_numpy(now[key]) for key in sorted(now)}
    outputs: Any = module(TensorDict(inputs, batch_size)).items()
    written: Arrays = {}
    for key, value in outputs:
        if key == "next":
            written |= _as_arrays(walk(value, (key,))[0])
        elif value is not inputs.get(key) and isinstance(value, torch.Tensor):
            written[key] = value.numpy(force=True)
    return written


def _as_arrays(entries: dict[Path, Any]) -> Arrays:
    """By name, or by path for those under `next`."""
    tensors = ((key, x) for key, x in entries.items() if isinstance(x, torch.Tensor))
    return {key if key[1:] else key[0]: x.numpy(force=True) for key, x in tensors}


def _array_policy(module: Module) -> Callable[[Arrays], Arrays] | None:
    """The module's own, unless a subclass, a patch or a hook has changed `forward`."""
    author = next((x for x in type(module).__mro__ if "array_policy" in vars(x)), None)
    if not (author and hasattr(author, "forward") and is_unmodified(module, type(module))):
        return None
    is_stock = is_unmodified(module, author, methods=["forward"])
    policy = optional.Module(module).array_policy() if is_stock else None
    return None if policy is None else lambda now: policy(now["observation"])
