"""The running statistics of an env's wrappers, such as Gymnasium's `NormalizeObservation`.

They are reached by `env_method`. Each simulator's `rl_statistics()` gives a dict of arrays, such as
"observation.mean", "observation.var" and "observation.count", and `rl_load_statistics` takes one.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

import rl_core
from rl_core import Env, UsageError, optional, refuse
from rl_train._processes.randomness import own_randomness, seed_globals
from rl_train._recipe.build import Builder

ENV, POLICY = "env.", "policy."
"""In a checkpoint, these begin the names of the env's statistics and of the policy's copy."""
_MEAN, _VAR = f"{ENV}observation.mean", f"{ENV}observation.var"
_ENDLESS = 1e15  # a count against which no new sample weighs anything
_HUGE = 1e12  # a deviation against which no observation weighs anything
_ADVICE = "set module.normalize_observations = true in its place"


class EnvStatistics:
    """The statistics of a run's training envs. A wrapper whose own cannot be kept is refused."""

    def __init__(self, builder: Builder) -> None:
        own = optional.Env(builder["env"]).env_method
        self._call = optional.Collector(builder["collector"]).env_method or own
        self._sources: dict[str, tuple[Tensor, Tensor, Tensor]] = {}
        with own_randomness(builder.device):
            copies = _of_each_copy(own)
        for fault in (x["fault"] for x in copies[:1] if "fault" in x):
            refuse(f"{fault}; use Gymnasium's NormalizeObservation, or {_ADVICE}")
        self._latest = _pooled(copies)
        if _MEAN not in self._latest:
            return
        if "dataset" in builder.plan.parts["learner"].values:
            refuse(f"the env normalises its observations, but not the dataset's; {_ADVICE}")
        with own_randomness(builder.device):
            env = builder.make("env", num_envs=1, evaluation=True)
            with contextlib.closing(env):
                self._sources = _trace(env, self._latest[_MEAN].shape)

    def read(self) -> dict[str, Tensor]:
        """The present ones, pooled over this rank's copies."""
        if self._latest:
            with own_randomness(torch.device("cpu")):
                self._latest = _pooled(_of_each_copy(self._call)) or self._latest
        return dict(self._latest)

    def for_checkpoint(self) -> dict[str, Tensor]:
        """Return the statistics, with a mean, scale and bounds for each input of the policy."""
        saved = self.read()
        for name, (index, low, high) in self._sources.items() if _MEAN in saved else ():
            variance = saved[_VAR] + saved.get(f"{ENV}observation.epsilon", 1e-8)
            mean = saved[_MEAN].flatten()[index].where(index >= 0, 0)
            scale = variance.rsqrt().flatten()[index].where(index >= 0, 1)
            saved[POLICY + name] = torch.stack([mean, scale, low, high]).float()
        return saved

    def load(self, saved: Mapping[str, Tensor]) -> None:
        """Give every copy those of a checkpoint, from which they go on."""
        _refuse_missing(saved, self._latest, "this env")
        if self._latest:
            _load(self._call, saved)


def fix(env: Env, saved: Mapping[str, Tensor]) -> None:
    """Give an env of evaluation the statistics of training, for good."""
    if counts := [key for key in saved if key.startswith(ENV) and key.endswith(".count")]:
        call = optional.Env(env).env_method
        _refuse_missing(saved, _pooled(_of_each_copy(call)), "the env of evaluation")
        _load(call, {**saved, **dict.fromkeys(counts, torch.tensor(_ENDLESS))})


def normalises_observations(env: Env) -> bool:
    return _MEAN in _pooled(_of_each_copy(optional.Env(env).env_method))


def _refuse_missing(saved: Mapping[str, Tensor], own: Mapping[str, Tensor], env: str) -> None:
    if _MEAN in saved and (_MEAN not in own or own[_MEAN].shape != saved[_MEAN].shape):
        raise UsageError(
            f"the policy was trained behind a wrapper that normalises observations, and {env} does "
            "not have the same"
        )


def _of_each_copy(call: Callable[..., list[Any]]) -> list[dict[str, Any]]:
    try:
        return [x for x in call("rl_statistics") if isinstance(x, dict)]
    except (UsageError, AttributeError):  # it has no such method
        return []


def _load(call: Callable[..., list[Any]], saved: Mapping[str, Tensor]) -> None:
    own = {k.removeprefix(ENV): x.double().numpy() for k, x in saved.items() if k.startswith(ENV)}
    with contextlib.suppress(UsageError):  # a scale of rewards is of no use to an env without one
        call("rl_load_statistics", own)


def _pooled(copies: list[dict[str, Any]]) -> dict[str, Tensor]:
    """The moments of all the copies' samples, with one copy's share of the count."""
    keys = copies[0].keys() - {"fault"} if copies else ()
    copies = [x for x in copies if all(np.isfinite(x[key]).all() for key in keys)]
    if not copies:  # after a NaN, which ends the run
        return {}
    each = {key: np.array([x[key] for x in copies], np.float64) for key in keys}
    pooled = {key: values.mean(0) for key, values in each.items()}
    for key in (x for x in each if x.endswith(".var")):
        pooled[key] += each[key.removesuffix("var") + "mean"].var(0)
    return {ENV + key: torch.tensor(value) for key, value in pooled.items()}


def _trace(env: Env, shape: torch.Size) -> dict[str, tuple[Tensor, Tensor, Tensor]]:
    """For each entry that the policy sees: which normalised number each of its numbers is, or -1,
    and the bounds to which it is clipped on the way.

    The wrappers and transforms outside the normaliser may be any code. So the normaliser is given
    statistics that make its output a known code, and the env is played to see where that arrives.
    """
    size = shape.numel()
    codes = torch.arange(1, size + 1, dtype=torch.float64) / (size + 1)

    def observed(output: Tensor) -> dict[str, Tensor]:
        variance = torch.full(shape, _HUGE**2, dtype=torch.float64)
        mean = -_HUGE * output.expand(size).reshape(shape)
        fix(env, {_MEAN: mean, _VAR: variance, f"{ENV}observation.count": torch.zeros(())})
        seed_globals(0)
        env.set_seed(0)
        steps = rl_core.rollout(env, 8, break_when_any_done=False)[0].cpu()
        return {".".join(key): steps[key].double() for key, _ in env.observation_spec.leaves()}

    plain, negated = observed(codes), observed(-codes)
    lowest, highest = (observed(torch.tensor(x, dtype=torch.float64)) for x in (-1e6, 1e6))
    sources = {}
    for name, seen in plain.items():
        if not (moved := seen != negated[name]).any():
            continue
        index = ((seen * (size + 1)).round().long() - 1).clamp(0, size - 1).where(moved, -1)
        arrives = ((seen - codes[index]).abs() + (negated[name] + codes[index]).abs()) < 1e-5
        if not ((arrives | ~moved).all() and (index == index[0]).all()):
            refuse(
                f"a wrapper or transform computes {name!r} from the normalised observation in a "
                f"way that a loaded policy could not repeat; apply that first, or {_ADVICE}"
            )
            return {}
        low = lowest[name][0].where(moved[0], -torch.inf)
        sources[name] = index[0], low, highest[name][0].where(moved[0], torch.inf)
    return sources
