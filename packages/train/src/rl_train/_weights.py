"""A module's weights on disk, in a form that runs no code when read."""

from pathlib import Path

import safetensors.torch
from torch import nn

from rl_core import UsageError


def save(module: nn.Module, path: Path) -> None:
    partial = path.with_suffix(".partial")
    safetensors.torch.save_model(module, str(partial))
    partial.replace(path)


def load(module: nn.Module, path: Path) -> None:
    try:
        safetensors.torch.load_model(module, path)
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        raise UsageError(f"cannot load the weights in {path}: {error}") from error
