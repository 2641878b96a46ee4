"""Replay buffers whose rows have 5 floats and 3x32x32 bytes, sampled 256 at a time.

TorchRL's prioritised sampler needs its compiled extension. Where that does not load, the baseline
is its random sampler, which does less.
"""

import functools
import itertools
import logging
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

import rl_offpolicy
from rl_bench._harness.side import Rows, Side

_STORAGES = {"tensor": "LazyTensorStorage", "memmap": "LazyMemmapStorage", "list": "ListStorage"}
_SAMPLERS = {
    "random": "RandomSampler",
    "no replacement": "SamplerWithoutReplacement",
    "slice": "SliceSampler",
    "prioritised": "PrioritizedSampler",
}
_Make = Callable[[], Any]


def rows() -> Rows:
    found: Rows = {}
    for use, storage, sampler in itertools.product(("sample", "iterate"), _STORAGES, _SAMPLERS):
        if storage != "list" or sampler in ("random", "no replacement"):
            found[f"{use}, {storage}, {sampler}"] = functools.partial(_draw, use, storage, sampler)
    for storage in _STORAGES:
        found[f"populate, {storage}"] = functools.partial(_populate, storage)
    for capacity in (10**4, 10**5, 10**6):
        found[f"extend and sample, capacity {capacity:,}"] = functools.partial(_extend, capacity)
    for use in ("extend", "sample"):
        found[f"stacked frames, {use}"] = functools.partial(_frames, use)
    return found


def _draw(use: str, storage: str, sampler: str) -> dict[str, Any]:
    count = 4000 if storage == "list" else 10_000
    data = random_rows(count, episodes=sampler == "slice")

    def side(make: _Make) -> Side:
        buffer = make()
        buffer.extend(data)
        if type(buffer.sampler).__name__ == "PrioritizedSampler":
            buffer.update_priority(torch.arange(count), torch.rand(count))
        if use == "sample":
            return buffer.sample
        return functools.partial(next, itertools.chain.from_iterable(itertools.repeat(buffer)))

    row = _row(side, storage, sampler, count, 1.5 if storage == "list" else 4)
    return row | {"check": functools.partial(_check, data)}


def _populate(storage: str) -> dict[str, Any]:
    data = random_rows(400)

    def fill(make: _Make) -> Any:
        buffer = make()
        buffer.extend(data)
        return buffer

    row = _row(lambda make: functools.partial(fill, make), storage, "random", 400, 1.5)
    return row | {"check": lambda *buffers: _check(data, *(x.sample() for x in buffers))}


def _extend(capacity: int) -> dict[str, Any]:
    data = random_rows(10_000)

    def side(make: _Make) -> Side:
        buffer = make()
        for _ in range(capacity // len(data)):  # or the time is the system's, for fresh memory
            buffer.extend(data)

        def run() -> Any:
            buffer.extend(data)
            return buffer.sample()

        return run

    return _row(side, "tensor", "random", capacity, 1.5) | {
        "check": functools.partial(_check, data)
    }


def _frames(use: str) -> dict[str, Any]:
    """Rows of four 84x84 frames and the next four, from 8 envs. Ours keeps each frame once."""
    torch.manual_seed(0)
    stacks = torch.randint(256, (8, 516, 84, 84), dtype=torch.uint8).unfold(1, 4, 1).movedim(-1, 2)
    steps = TensorDict(observation=stacks[:, :-1], batch_size=[8, 512])
    batches = [
        x.contiguous() for x in steps.set(("next", "observation"), stacks[:, 1:]).split(8, 1)
    ]

    def side(make: _Make) -> Side:
        buffer, coming = make(), itertools.cycle(x.flatten() for x in batches)
        for _ in batches:
            buffer.extend(next(coming))
        return buffer.sample if use == "sample" else lambda: buffer[buffer.extend(next(coming))[:1]]

    def check(*samples: TensorDictBase) -> None:
        for x in samples:
            assert torch.equal(x["observation"][:, 1:], x["next", "observation"][:, :-1])

    return _row(side, "tensor", "random", 2048, None) | {"check": check}


def _row(
    side: Callable[[_Make], Side], storage: str, sampler: str, capacity: int, target: float | None
) -> dict[str, Any]:
    def ours() -> Any:
        options = {"slice_len": 32} if sampler == "slice" else {}
        return rl_offpolicy.ReplayBuffer(
            storage=getattr(rl_offpolicy, _STORAGES[storage])(capacity),
            sampler=getattr(rl_offpolicy, _SAMPLERS[sampler])(**options),
            batch_size=256,
        )

    def peer() -> dict[str, Side]:
        from torchrl import data

        logging.getLogger("torchrl").setLevel(logging.WARNING)  # it reports every allocation
        label, make_sampler = "TorchRL", getattr(data, _SAMPLERS[sampler])
        if sampler == "slice":
            options = {"slice_len": 32, "traj_key": ("collector", "traj_ids"), "cache_values": True}
            make_sampler = functools.partial(make_sampler, **options)
        elif sampler == "prioritised":
            make_sampler = functools.partial(make_sampler, capacity, 0.6, 0.4)
            try:
                make_sampler()
            except (ImportError, RuntimeError, NameError):
                label, make_sampler = "TorchRL's random sampler", data.RandomSampler

        def theirs(kind: Any) -> Any:
            store = getattr(data, _STORAGES[storage])(capacity)
            return kind(storage=store, sampler=make_sampler(), batch_size=256)

        # The first gives `index` with a sample, as ours does; the second does not.
        forms = {label: data.TensorDictReplayBuffer, f"{label}, no index": data.ReplayBuffer}
        return {name: side(functools.partial(theirs, kind)) for name, kind in forms.items()}

    return {"ours": side(ours), "peer": peer, "target": target}


def random_rows(count: int, *, episodes: bool = False) -> TensorDict:
    torch.manual_seed(0)
    pixels = torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8)
    data = TensorDict(vector=torch.randn(count, 5), pixels=pixels, batch_size=[count])
    data["vector"][:, 0] = torch.arange(count)
    return data.set(("collector", "traj_ids"), torch.arange(count) // 100) if episodes else data


def _check(data: TensorDictBase, *samples: TensorDictBase) -> None:
    for sample in samples:
        assert sample.shape == (256,), f"a sample has shape {list(sample.shape)}"
        stored = data[sample["vector"][:, 0].long()]
        assert torch.equal(sample["pixels"], stored["pixels"]), "a row's entries came apart"
