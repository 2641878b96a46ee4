"""Collectors with a random policy, one env a worker and 100 frames a batch."""

import functools
import itertools
from typing import Any

from tensordict import TensorDictBase
from torch import nn

import rl_envs
import rl_train
from rl_bench._harness.side import Rows, Side
from rl_bench._rows.rollouts import peer_options, replay
from rl_bench._rows.work import same_work
from rl_core import Spec

FRAMES = 100
BATCHES = 10  # in a sample, so that what async workers got ready in a pause counts for little
_TARGETS = {"HalfCheetah-v5": 2.0, "ALE/Pong-v5": 1.2}
_KINDS = {"single": "Collector", "sync": "MultiSyncCollector", "async": "MultiAsyncCollector"}


def rows() -> Rows:
    found: Rows = {}
    for id in _TARGETS:
        found |= {f"{id}, {kind}": functools.partial(_row, id, kind) for kind in _KINDS}
        for kind in ("sync", "async"):
            found[f"{id}, {kind}, two workers against one"] = functools.partial(_scaling, id, kind)
    return found


class Random(nn.Module):
    in_keys, out_keys = (), ("action",)

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        return td.set("action", self.spec.rand())


def _ours(id: str, kind: str, workers: int = 2) -> Any:
    make = functools.partial(rl_envs.GymEnv, id, num_envs=1)
    env = make()
    if kind == "single":
        return rl_train.Collector(env, Random(env.action_spec), steps=FRAMES)
    steps = FRAMES // workers if kind == "sync" else FRAMES
    collector = getattr(rl_train, _KINDS[kind])
    return collector(make, Random(env.action_spec), num_workers=workers, steps=steps)


def _side(collector: Any) -> Side:
    batches = iter(collector)
    return lambda: sum(batch.numel() for batch in itertools.islice(batches, BATCHES))


def _fields(ours: Any, closing: list[Any]) -> dict[str, Any]:
    closing.append(getattr(ours, "env", ours).close)
    return {
        "ours": _side(ours),
        "work": float,
        "unit": "frame",
        "close": lambda: [close() for close in closing],
    }


def _row(id: str, kind: str) -> dict[str, Any]:
    closing: list[Any] = []

    def peer() -> dict[str, Side]:
        from torchrl import collectors
        from torchrl.envs import GymEnv

        make = functools.partial(GymEnv, id, **peer_options(id))
        options = {} if kind == "single" else {"num_sub_threads": 1}
        theirs = getattr(collectors, _KINDS[kind])(
            make if kind == "single" else [make] * 2, frames_per_batch=FRAMES, **options
        )
        closing.append(theirs.shutdown)
        return {"TorchRL": _side(theirs)}

    def check(ours: int, theirs: int) -> None:
        same_work(ours, theirs)
        replay(id, rl_envs.GymEnv(id, num_envs=1))

    return _fields(_ours(id, kind), closing) | {
        "peer": peer,
        "check": check,
        "target": _TARGETS[id],
    }


def _scaling(id: str, kind: str) -> dict[str, Any]:
    one = _ours(id, kind, workers=1)
    peer = {"peer": lambda: {"one worker": _side(one)}, "check": same_work}
    return _fields(_ours(id, kind), [one.close]) | peer
