"""Replacing parts of a state, for those that are stored apart from it."""

from collections.abc import Callable
from typing import Any


def replaced(change: Callable[[str, Any], Any], value: Any, mark: str, path: str = "") -> Any:
    """With `change(path, leaf)` for each leaf. A dict that has the key `mark` counts as one."""
    if type(value) is dict and mark not in value:
        return {key: replaced(change, x, mark, f"{path}/{key}") for key, x in value.items()}
    if type(value) in (list, tuple):
        return type(value)(replaced(change, x, mark, f"{path}/{i}") for i, x in enumerate(value))
    return change(path, value)
