"""Writing a trained policy to run with torch alone."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from rl_core import UsageError, atomic_write, optional
from rl_train._deploy.policy import TrainedPolicy, frozen
from rl_train._deploy.trained import trained
from rl_train._runs.run_folder import RunPath


def export(
    run: RunPath,
    out: RunPath,
    *,
    checkpoint: str | int = "last",
    overrides: Mapping[str, Any] | None = None,
) -> Path:
    """Write a run's policy to run with torch alone, and return where it is.

    It is a `torch.export` program that does what `load_policy`'s result does, on one batch axis
    of any size. A module that has an `export(path)` method, such as a language model, writes its
    own form instead.

    Args:
        run: A run's folder, or what `train` returned.
        out: A path that does not exist yet; for a program, a `.pt2` file.
        checkpoint: "last", "best", or the frames at which one was taken.
        overrides: The objects that the folder could not record, such as `{"env.id": make}`.
    """
    path = Path(out).expanduser()
    if path.exists():
        raise UsageError(f"{path} already exists; choose another --out")
    with trained(run, checkpoint, "cpu", overrides) as builder:
        write = optional.Module(builder["module"]).export
        if write is None and path.suffix != ".pt2":
            raise UsageError(f"torch reads programs from .pt2 files; try --out {path.stem}.pt2")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from error
        with atomic_write(path) as draft:
            if write is None:
                _export_program(TrainedPolicy(builder["module"], builder["env"]), draft)
            else:
                write(draft)
    return path


def _export_program(policy: TrainedPolicy, path: Path) -> None:
    batch = torch.export.Dim("batch")

    def axes(tree: Any) -> Any:
        return {key: axes(x) for key, x in tree.items()} if isinstance(tree, dict) else {0: batch}

    inputs = [frozen(policy).example(7)]
    if policy.state_key:
        inputs.append(policy(*inputs)[1])
    program = torch.export.export(policy, tuple(inputs), dynamic_shapes=tuple(map(axes, inputs)))
    torch.export.save(program, data := io.BytesIO())  # its own failure to write is an abort
    path.write_bytes(data.getbuffer())
