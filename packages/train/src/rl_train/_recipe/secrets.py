"""Values from environment variables, and keeping secrets out of all that a run writes.

`{ env_var = "NAME" }` stands for that variable's value. A run records it in place of the text that
it gave, and also in place of a secret that was written into the recipe.
"""

import os
import pickle
import re
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle

from rl_core import UsageError, require_trust
from rl_train._recipe.files import parse_assignment

VARIABLE = "env_var"
_SECRET_NAME = re.compile(
    r"token|(.*_)?((api|access|secret|private|license)_?key|(api|access|auth|bearer|hf|hub)_?token"
    r"|password|passwd|passphrase|secret|authorization)",
    re.IGNORECASE,
)
_URL_WITH_PASSWORD = re.compile(r"[\w+.-]+://[^/@\s]*:[^/@\s]+@")
_SHORTEST = 6  # a shorter text could be anywhere in a pickle by chance
_PLACE_IN_LIST = re.compile(r"\.(\d+|python_tuple)(?=\.|$)")  # in a dotted key


def _is_secret(key: str, value: object) -> bool:
    """Say whether it is text under a name such as `api_key`, or a URL with a password in it."""
    if not isinstance(value, str) or value.lower() in ("", "none"):
        return False
    name = _option(key).replace("-", "_")
    return bool(_SECRET_NAME.fullmatch(name) or _URL_WITH_PASSWORD.match(value))


def hidden(key: str, value: Any) -> Any:
    """`value` with a variable in place of each secret, which is named after its dotted key."""

    def hide(place: str, leaf: object) -> object:
        if not _is_secret(place, leaf):
            return leaf
        return {VARIABLE: re.sub(r"\W", "_", f"RL_CORE_{place}", flags=re.ASCII).upper()}

    return _map_leaves(key, value, hide)


def variables(recipe: Mapping[str, Any]) -> list[tuple[str, str]]:
    """List the variables that a recipe reads, each after the key of its option or of its list."""
    found: list[tuple[str, str]] = []

    def note(key: str, leaf: Any) -> None:
        if _is_variable(leaf):
            found.append((_PLACE_IN_LIST.split(key)[0], leaf[VARIABLE]))

    for key, value in recipe.items():
        _map_leaves(key, value, note)
    return found


def with_public_values(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in the variables that a run must record: numbers, flags, names and top-level keys."""

    def fill(key: str, leaf: Any) -> Any:
        if not _is_variable(leaf) or _is_secret(key, text := _read(key, leaf)):
            return leaf
        is_one_word = re.fullmatch(r"[\w.+-]+", text)
        if is_one_word and isinstance(value := parse_assignment(f"value={text}")[1], int | float):
            return value
        return text if "." not in key or key.endswith((".name", ".id")) else leaf

    return {key: _map_leaves(key, value, fill) for key, value in recipe.items()}


class Secrets:
    """The texts that one run has been given, and must not write."""

    def __init__(self) -> None:
        self._variables: dict[tuple[str, str], Any] = {}  # by the option's name and its text
        self._texts: set[str] = set()

    def filled(self, table: str, options: Any) -> Any:
        """Replace each variable among the options by its text."""

        def fill(key: str, leaf: Any) -> Any:
            value = _read(key, leaf) if _is_variable(leaf) else leaf
            if value is not leaf:
                self._variables[_option(key), value] = leaf
            if value is not leaf or _is_secret(key, value):
                self._texts.add(value)
            return value

        return _map_leaves(table, options, fill)

    def with_variables(self, recipe: Mapping[str, Any]) -> dict[str, Any]:
        """Put each variable back in the place of the text that it gave."""

        def restore(key: str, leaf: Any) -> object:
            is_text = isinstance(leaf, str)
            return self._variables.get((_option(key), leaf), leaf) if is_text else leaf

        return {key: _map_leaves(key, value, restore) for key, value in recipe.items()}

    def are_in(self, state: object) -> bool:
        """Say whether a secret would be written if this state of a component were."""
        wanted = [text.encode() for text in self._texts if len(text) >= _SHORTEST]
        try:
            written = cloudpickle.dumps(state) if wanted else b""
        except (pickle.PicklingError, AttributeError, TypeError):
            return False  # saving it fails too, and says why
        return any(secret in written for secret in wanted)


def _is_variable(value: object) -> bool:
    return type(value) is dict and list(value) == [VARIABLE] and isinstance(value[VARIABLE], str)


def _read(key: str, variable: Mapping[str, str]) -> str:
    require_trust(name := variable[VARIABLE])  # the recipe also says where to send it
    if (text := os.environ.get(name)) is None:
        raise UsageError(f"{key} is taken from the environment variable {name}, which is not set")
    return text


def _option(key: str) -> str:
    """Return the last name in a dotted key. A list's items have the name of their list."""
    return _PLACE_IN_LIST.sub("", key).rpartition(".")[2]


def _map_leaves(key: str, value: Any, change: Callable[[str, Any], Any]) -> Any:
    """Apply `change(dotted_key, leaf)`. A variable is a leaf, and rows of data are left alone."""
    if type(value) is dict and not _is_variable(value):
        return {name: _map_leaves(f"{key}.{name}", item, change) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(
            item if _is_row(key, item) else _map_leaves(f"{key}.{index}", item, change)
            for index, item in enumerate(value)
        )
    return change(key, value)


def _is_row(key: str, item: object) -> bool:
    """Say whether a list's item is data to train on, whose columns may have any name."""
    is_prompt = key.endswith("prompts") or (type(item) is dict and "prompt" in item)
    return is_prompt and not _is_variable(item)
