"""An env's transforms, as a part of a loaded policy."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rl_core import Env, Spec, UsageError
from rl_train._deploy.entries import at
from rl_train._deploy.trained import Trained
from rl_train._flat import Path, as_path
from rl_train._recipe.build import Builder
from rl_train._recipe.plan import Plan
from rl_train._runs.specs import StoredEnv

_FLAGS = ("done", "terminated", "truncated")
_STARTED = "started"


class _Watched(dict[Any, Tensor]):
    """Entries that note which of them are read."""

    def __init__(self, entries: Mapping[Any, Tensor]) -> None:
        super().__init__(entries)
        self.read: set[Path] = set()

    def __getitem__(self, key: Any) -> Tensor:
        self.read.add(as_path(key))
        return super().__getitem__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        self.read.add(as_path(key))
        return super().get(key, default)


class _Stage(NamedTuple):
    """One transform, with the entries that it uses."""

    transform: Any
    reads: set[Path]
    writes: set[Path]
    remembers: set[Path]
    """What it reads of its own writing at the step before."""
    given: dict[Any, Tensor]
    """An example of its input."""


class Transforms:
    """The transforms of an env that lead to what a policy reads.

    Their state is a dict: "started", which is 0 at the start of an episode, and what each transform
    remembers, such as its last frames.

    Args:
        env: A transformed env with one batch axis.
        wanted: The specs of the policy's inputs, after the transforms.
    """

    def __init__(self, env: Any, wanted: Mapping[Path, Spec]) -> None:
        self._raw = {path: spec.unbatched(1) for path, spec in env.raw_observation_spec.leaves()}
        self._columns = {  # the shape of one row's reward and flags, for the root and each team
            (team,) if team else (): (*env.observation_spec[team].shape[1:], 1)
            for team in dict.fromkeys([(), *env.groups])
        }
        stages = self._try_out(env.transforms)
        # The agents that are there are those that the caller gives, whatever learning made of that.
        needed = {path for path in wanted if path[-1] != "mask"}
        self._stages: dict[int, _Stage] = {}
        for index, stage in reversed(list(enumerate(stages))):
            if stage.writes & needed:
                narrowed = stage.transform.only_for({*map(_key, needed)})
                stage, _ = _tried(narrowed, stage.given)
                if any(path[-1] == "reward" for path in stage.reads):
                    raise UsageError(
                        f"the transform {type(stage.transform).__name__} cannot be part of the "
                        "policy, which is given no rewards"
                    )
                self._stages = {index: stage, **self._stages}
                needed |= stage.reads
        self._ready = {*wanted, *(path for x in self._stages.values() for path in x.writes)}
        self._changed = {path for stage in stages for path in stage.writes}
        self.inputs = {path: x for path, x in self._raw.items() if path in {*needed, *wanted}}
        self.has_state = any(stage.remembers for stage in self._stages.values())

    def further_inputs(self, wanted: Mapping[Path, Spec]) -> dict[Path, Spec]:
        """Return the critic's inputs that are not among those which the policy is given."""
        further = {path: spec for path, spec in wanted.items() if path not in self._ready}
        for path in further.keys() & self._changed:
            raise UsageError(
                f"the critic reads a transformed {'.'.join(path)!r}, which the policy does not; "
                "load it without transforms to ask for values"
            )
        return further

    def apply(self, td: TensorDictBase, state: Any) -> dict[str, Tensor]:
        """Transform the entries of `td` in place, and return the next state."""
        batch = td.batch_size
        device = td[next(iter(self.inputs))].device

        def rows(value: Any) -> Tensor:
            tensor = torch.as_tensor(value, device=device)
            return tensor.reshape(-1, *tensor.shape[len(batch) :])

        entries = {_key(path): rows(td[path]) for path in self.inputs}
        count = next(iter(entries.values())).shape[0]
        entries |= self._outcomes(count, device)
        following = {_STARTED: torch.ones(*batch, 1, device=device)} if self.has_state else {}
        for index, stage in self._stages.items():
            names = {path: ".".join((str(index), *path)) for path in sorted(stage.remembers)}
            written = {
                key: value.to(device).expand(count, *value.shape[1:])
                for key, value in self._start(stage, entries).items()
            }
            if state is not None or not self.has_state:
                before = {_key(path): rows(at(state, (name,))) for path, name in names.items()}
                stepped = stage.transform.step(entries, before)
                started = rows(at(state, (_STARTED,))) != 0 if self.has_state else None
                written = {
                    key: _pick(started, stepped.get(key, x), x) for key, x in written.items()
                }
            entries |= written
            shaped = {key: x.reshape(*batch, *x.shape[1:]) for key, x in written.items()}
            following |= {name: shaped[_key(path)] for path, name in names.items()}
            td.update(shaped)
        return following

    def _start(self, stage: _Stage, entries: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
        """What only its `step` writes over starts as it comes."""
        given = {_key(path): entries[_key(path)] for path in stage.writes if path in self.inputs}
        return given | stage.transform.reset(entries)

    def _try_out(self, transforms: list[Any]) -> list[_Stage]:
        """Start an episode and take a step, to see which entries each transform uses."""
        entries = {_key(path): spec.zero(1) for path, spec in self._raw.items()}
        entries |= self._outcomes(1, next(iter(entries.values())).device)
        stages = []
        for transform in transforms:
            stage, written = _tried(transform, entries)
            stages.append(stage)
            entries = entries | written
        return stages

    def _outcomes(self, count: int, device: torch.device) -> dict[Any, Tensor]:
        """Make the reward and flags of a step that pays nothing and ends nothing."""
        dtypes = {"reward": torch.float32} | dict.fromkeys(_FLAGS, torch.bool)
        return {
            _key((*team, name)): torch.zeros(count, *shape, dtype=dtype, device=device)
            for team, shape in self._columns.items()
            for name, dtype in dtypes.items()
        }


def _tried(transform: Any, entries: dict[Any, Tensor]) -> tuple[_Stage, dict[Any, Tensor]]:
    """The stage of a transform, and what it writes."""
    given = _Watched(entries)
    before = _Watched(entries | transform.reset(given))
    written = transform.reset(given) | transform.step(given, before)
    return _Stage(transform, given.read, {*map(as_path, written)}, before.read, entries), written


def transformed_env(loaded: Trained) -> Env:
    """A run's stored specs from before its transforms, with the recipe's transforms on them."""
    table = {"name": StoredEnv(loaded.setup["specs"], raw=True)}
    table["transforms"] = loaded.recipe.get("env", {}).get("transforms", [])
    if loaded.setup["specs"]["raw_observation"] and not table["transforms"]:
        raise UsageError("this env applies its transforms itself; list them in env.transforms")
    return Builder(Plan({"env": table}, loaded.builder.plan.origin, ["env"]))["env"]


def _pick(started: Tensor | None, stepped: Tensor, first: Tensor) -> Tensor:
    if started is None:
        return stepped
    return stepped.where(started.reshape(-1, *[1] * (stepped.ndim - 1)), first)


def _key(path: Path) -> str | Path:
    return path if path[1:] else path[0]
