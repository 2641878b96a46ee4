"""A saved buffer: one safetensors file, so opening it runs no code.

Its metadata `rl_offpolicy` is JSON with the `format`, the ring's `capacity`, the rows ever
`written`, the entries' `keys`, and as `axes` the axis along which each entry's frames are joined,
or null if it has none. Its tensors are `episodes/...`, `sampler/...`, and the consecutive pieces
`rows/<number of the key>/<piece>` and `frames/<number of the key>/<piece>`. The rows of an entry
with frames, and of its twin under `next`, hold the numbers of those.

Format 1 has no frames, and whole `rows/<number of the key>`.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from rl_core import UsageError, WriteError, atomic_write
from rl_offpolicy._replay.blocks import Piece
from rl_offpolicy._replay.frames import FRAMES
from rl_offpolicy._replay.rows import Key
from rl_offpolicy._replay.saved_rows import SavedRows

FORMAT = 2
_NUMBERS = ("format", "capacity", "written")


def refuse_newer(version: int, what: object) -> None:
    if version > FORMAT:
        raise UsageError(
            f"{what} has format {version}, and this rl-offpolicy reads up to {FORMAT}; upgrade it"
        )


def write(path: str | os.PathLike[str], state: Mapping[str, Any]) -> None:
    target = Path(path).expanduser()
    saved, tensors = SavedRows(state), dict[str, Tensor]()
    for number, (key, parts) in enumerate(saved.parts.items()):
        for kind, own in (
            ("rows", parts),
            ("frames", saved.pool(key) if key in saved.frames else ()),
        ):
            tensors |= {f"{kind}/{number}/{piece}": x for piece, x in enumerate(own)}
    for part in ("episodes", "sampler"):
        tensors |= {f"{part}/{key}": x for key, x in state[part].items()}
    axes = [saved.frames.get(key, {}).get("axis") for key in saved.parts]
    header = {key: state[key] for key in _NUMBERS} | {"keys": list(saved.parts), "axes": axes}
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(target) as draft:
            safetensors.torch.save_file(tensors, draft, {"rl_offpolicy": json.dumps(header)})
    except (OSError, safetensors.SafetensorError) as error:
        raise WriteError(f"cannot write {target}: {getattr(error, 'strerror', error)}") from error


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A buffer's state. The tensors are mapped from the file, not loaded."""
    source = Path(path).expanduser()
    if not source.is_file():
        raise UsageError(f"there is no file {source}")
    try:
        with safetensors.safe_open(source, "pt") as file:
            header = json.loads((file.metadata() or {})["rl_offpolicy"])
            refuse_newer(header["format"], source)
            tensors = {entry: file.get_tensor(entry) for entry in file.keys()}  # noqa: SIM118
        state = _state(header, tensors)
        _check(state)
    except UsageError:
        raise
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{source} is not a saved buffer, or is damaged: {error}") from error
    return state


def _state(header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    state: dict[str, Any] = {key: int(header[key]) for key in _NUMBERS}
    for part in ("episodes", "sampler"):
        own = (entry for entry in tensors if entry.startswith(f"{part}/"))
        state[part] = {entry.partition("/")[2]: tensors[entry] for entry in own}
    keys = [tuple(key) for key in header["keys"]]
    if state["format"] == 1:
        return state | {"rows": {key: tensors[f"rows/{n}"] for n, key in enumerate(keys)}}

    def pieces(kind: str, numbers: Mapping[Key, int]) -> list[Piece]:
        found: list[Piece] = []
        while any(f"{kind}/{n}/{len(found)}" in tensors for n in numbers.values()):
            columns = {key: tensors[f"{kind}/{n}/{len(found)}"] for key, n in numbers.items()}
            found.append({"columns": columns})
        return found

    state["rows"] = pieces("rows", {key: n for n, key in enumerate(keys)})
    state["frames"] = {
        key: {"axis": int(axis), "pieces": pieces("frames", {FRAMES: n})}
        for n, (key, axis) in enumerate(zip(keys, header["axes"], strict=True))
        if axis is not None
    }
    return state


def _check(state: Mapping[str, Any]) -> None:
    """The kernels trust these lengths and gaps, and do not check their bounds."""
    count, episodes = min(state["written"], state["capacity"]), state["episodes"]
    gaps, saved = episodes["gaps"], SavedRows(state)
    columns = [*saved.parts.values(), [gaps], [state["sampler"].get("masses", gaps)]]
    if any(sum(map(len, x)) != count for x in columns) or (count and not saved.parts):
        raise ValueError(f"it should have {count:,} rows")
    for key in saved.frames:
        frames = sum(map(len, saved.pool(key)))
        if any(((x < 0) | (x >= frames)).any() for x in saved.references(key)):
            raise ValueError("its frames do not fit its rows")
    newer = (state["written"] - 1 - torch.arange(count)) % max(count, 1)
    if len(episodes["open_ids"]) != len(episodes["open_rows"]) or (
        ((gaps < 0) | (gaps > newer)).any()
    ):
        raise ValueError("its episodes do not fit its rows")
