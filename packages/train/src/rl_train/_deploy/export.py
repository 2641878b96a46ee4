"""Writing a trained policy to run without us: with torch alone, or as ONNX."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from rl_core import UsageError, atomic_write, import_extra, optional
from rl_train._deploy.policy import TrainedPolicy, frozen, policy_of
from rl_train._deploy.trained import trained
from rl_train._recipe.tree import flat, mapped
from rl_train._runs.run_folder import RunPath, reporting_os_errors


def export(
    run: RunPath,
    out: RunPath,
    *,
    checkpoint: str | int = "last",
    overrides: Mapping[str, Any] | None = None,
    transforms: bool = False,
    trust: bool = False,
) -> Path:
    """Write a run's policy to run without rl-core, and return where it is.

    It is a `torch.export` program that does what `load_policy`'s result does, on one batch axis
    of any size, or the same as an ONNX model. A module that has an `export(path)` method, such as
    a language model, writes its own form instead.

    Args:
        run: A run's folder, or what `train` returned.
        out: A path that does not exist yet; for a program, a `.pt2` or `.onnx` file.
        checkpoint: "last", "best", or the frames at which one was taken.
        overrides: As for `load_policy`.
        transforms: As for `load_policy`.
        trust: As for `load_policy`.
    """
    path = Path(out).expanduser()
    if path.exists():
        raise UsageError(f"{path} already exists; choose another --out")
    onnx = path.suffix == ".onnx"
    if onnx:
        import_extra("onnxscript", "onnxscript")
    with trained(run, checkpoint, "cpu", overrides, trusted=trust) as loaded:
        write = optional.Module(loaded.builder["module"]).export
        if write is None and not onnx and path.suffix != ".pt2":
            raise UsageError(
                f"torch reads programs from .pt2 files; try --out {path.stem}.pt2, or "
                f"{path.stem}.onnx for ONNX"
            )
        if write is not None and onnx:
            raise UsageError("this module is written in a form of its own, and not as ONNX")
        with reporting_os_errors(f"cannot write {path}"):
            path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as draft:
            if write is not None:
                write(draft)
            else:
                policy = frozen(policy_of(loaded, transforms))
                draft.write_bytes(_as_onnx(policy) if onnx else _as_program(policy))
    return path


def _traced(policy: TrainedPolicy) -> tuple[torch.export.ExportedProgram, tuple[Any, ...], Any]:
    """Return the policy as a program, the inputs that it was traced on, and their free axes."""
    inputs: tuple[Any, ...] = (policy.example(7),)
    if policy.has_state:
        inputs += (policy(*inputs)[1],)
    batch = torch.export.Dim("batch")
    free = mapped(lambda _: {0: batch}, inputs)
    return torch.export.export(policy, inputs, dynamic_shapes=free), inputs, free


def _as_program(policy: TrainedPolicy) -> bytes:
    torch.export.save(_traced(policy)[0], data := io.BytesIO())  # it aborts if a file fails
    return data.getvalue()


def _as_onnx(policy: TrainedPolicy) -> bytes:
    """ONNX has no dicts, so a nested entry is named by its path, as in "red.observation"."""
    program, inputs, free = _traced(policy)
    actions = policy(*inputs)[0] if policy.has_state else policy(*inputs)
    states = [_names(inputs[1], x) if inputs[1:] else [] for x in ("state", "next_state")]
    try:
        with _quietly():
            model = torch.onnx.export(
                program,
                dynamic_shapes=free,
                input_names=[*_names(inputs[0], _root(policy.inputs)), *states[0]],
                output_names=[*_names(actions, _root(policy.outputs)), *states[1]],
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise UsageError(
            f"torch cannot write this policy as ONNX: {str(cause).splitlines()[0]} "
            "A .pt2 file takes any of torch's operations."
        ) from error
    assert model is not None
    return model.model_proto.SerializeToString()


def _root(paths: Iterable[tuple[str, ...]]) -> str:
    """The one entry that holds them all, which a policy takes or gives without a dict round it."""
    roots = {path[0] for path in paths}
    return roots.pop() if roots in ({"observation"}, {"action"}) else ""


def _names(entries: object, root: str) -> list[str]:
    return [name.lstrip(".") for name in flat({root: entries})]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own internals, and of packages that no policy uses."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
