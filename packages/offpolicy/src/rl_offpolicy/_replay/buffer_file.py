"""A saved buffer: one safetensors file, so opening it runs no code.

Its metadata `rl_offpolicy` is JSON with the `format`, the ring's `capacity`, the rows ever
`written`, and the entries' `keys`. Its tensors are `rows/<number of the key>`, `episodes/...` and
`sampler/...`.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from rl_core import UsageError, WriteError, atomic_write

FORMAT = 1
_NUMBERS = ("format", "capacity", "written")


def refuse_newer(version: int, what: object) -> None:
    if version > FORMAT:
        raise UsageError(
            f"{what} has format {version}, and this rl-offpolicy reads up to {FORMAT}; upgrade it"
        )


def write(path: str | os.PathLike[str], state: Mapping[str, Any]) -> None:
    target = Path(path).expanduser()
    tensors = {f"rows/{number}": x for number, x in enumerate(state["rows"].values())}
    for part in ("episodes", "sampler"):
        tensors |= {f"{part}/{key}": x for key, x in state[part].items()}
    header = {key: state[key] for key in _NUMBERS} | {"keys": list(state["rows"])}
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
            state: dict[str, Any] = {key: int(header[key]) for key in _NUMBERS}
            state |= {"rows": {}, "episodes": {}, "sampler": {}}
            for entry in file.keys():  # noqa: SIM118
                part, _, key = entry.partition("/")
                state[part][key] = file.get_tensor(entry)
        rows = state["rows"]
        state["rows"] = {tuple(key): rows[str(n)] for n, key in enumerate(header["keys"])}
        _check(state)
    except UsageError:
        raise
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{source} is not a saved buffer, or is damaged: {error}") from error
    return state


def _check(state: Mapping[str, Any]) -> None:
    """The kernels trust these lengths and gaps, and do not check their bounds."""
    count, episodes = min(state["written"], state["capacity"]), state["episodes"]
    gaps = episodes["gaps"]
    columns = [*state["rows"].values(), gaps, state["sampler"].get("masses", gaps)]
    if any(len(x) != count for x in columns) or (count and not state["rows"]):
        raise ValueError(f"it should have {count:,} rows")
    newer = (state["written"] - 1 - torch.arange(count)) % max(count, 1)
    if len(episodes["open_ids"]) != len(episodes["open_rows"]) or (
        ((gaps < 0) | (gaps > newer)).any()
    ):
        raise ValueError("its episodes do not fit its rows")
