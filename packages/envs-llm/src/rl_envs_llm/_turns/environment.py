"""A user's class that answers the model's turns, with an instance for each episode."""

import functools
import inspect
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

import rl_core
from rl_core import UsageError, did_you_mean
from rl_envs_llm._calling import Call, call_all, users_line
from rl_envs_llm._model.turn_ends import Message
from rl_envs_llm._rewards.function import finite
from rl_envs_llm._turns.messages import read_content

EnvironmentSource = Callable[..., Any] | str


class Environments:
    """Calls the instances of a batch, and checks what they give. `places` name them, for errors.

    Args:
        source: The class, another function that makes an instance, or its name.
    """

    def __init__(self, source: EnvironmentSource) -> None:
        self._make = rl_core.load("environment", source) if isinstance(source, str) else source
        self._name = getattr(self._make, "__name__", type(self._make).__name__)
        if not callable(self._make):
            raise UsageError(
                f"environment must be a class, so that each episode has its own, not an instance "
                f"of {self._name}"
            )
        if inspect.isclass(self._make) and not hasattr(self._make, "step"):
            raise UsageError(f"the environment {self._name} needs a method step(text)")

    def check(self, columns: Collection[str], where: str) -> None:
        """Refuse a class whose `reset` needs more than these columns."""
        reset = getattr(self._make, "reset", None)
        for each in list(inspect.signature(reset).parameters.values())[1:] if reset else ():
            named = each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
            if named and each.default is each.empty and each.name not in columns:
                raise UsageError(
                    f"{self._name}.reset asks for {each.name!r}, which {where} does not have. "
                    f"{did_you_mean(each.name, columns)}"
                )

    def make(self, place: str) -> Any:
        return self._call("__init__", [self._make], [place])[0]

    def reset(
        self, instances: Sequence[Any], rows: Sequence[Mapping[str, Any]], places: Sequence[str]
    ) -> list[str]:
        """The text to add to each prompt."""
        texts = self._call("reset", list(map(_resetting, instances, rows)), places)
        for text, place in zip(texts, places, strict=True):
            if not isinstance(text, str | None):
                raise self._misfit("reset", text, place, "a string to add to the prompt, or None")
        return [text or "" for text in texts]

    def step(
        self, instances: Sequence[Any], texts: Sequence[str], places: Sequence[str]
    ) -> list[tuple[str | list[Message], float, bool]]:
        """Each one's reply, reward and whether it is done."""
        calls = [functools.partial(x.step, text) for x, text in zip(instances, texts, strict=True)]
        outcomes = []
        for result, place in zip(self._call("step", calls, places), places, strict=True):
            fits = isinstance(result, tuple | list) and len(result) == 3
            reply, reward, done = result if fits else (None, None, None)
            if not (_is_reply(reply) and finite(reward) is not None and _is_flag(done)):
                wanted = "(reply, reward, done): text or messages, a finite number and a boolean"
                raise self._misfit("step", result, place, wanted)
            reply = read_content(reply or "", f"the reply of {self._name}.step for {place}")
            outcomes.append((reply, float(reward), bool(done)))  # type: ignore[arg-type]
        return outcomes

    def close(self, instances: Sequence[Any], places: Sequence[str]) -> None:
        self._call("close", [getattr(x, "close", lambda: None) for x in instances], places)

    def _call(self, method: str, calls: Sequence[Call], places: Sequence[str]) -> list[Any]:
        results = call_all(calls)
        for error, place in zip(results, places, strict=True):
            if isinstance(error, Exception):
                raise UsageError(
                    f"{self._name}.{method} raised {error!r} for {place}{users_line(error)}"
                ) from error
        return results

    def _misfit(self, method: str, result: object, place: str, wanted: str) -> UsageError:
        return UsageError(
            f"{self._name}.{method} returned {reprlib.repr(result)} for {place}; "
            f"it must return {wanted}"
        )


def _resetting(instance: Any, row: Mapping[str, Any]) -> Call:
    """`reset` gets the columns that it asks for by name, or all."""
    reset = getattr(instance, "reset", lambda: None)
    parameters = inspect.signature(reset).parameters
    takes_all = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
    return functools.partial(
        reset, **{k: x for k, x in row.items() if takes_all or k in parameters}
    )


def _is_flag(done: object) -> bool:
    """A float is not, so that a swap of `reward` and `done` shows."""
    value = np.asarray(done)
    return not value.ndim and value.dtype.kind in "bi" and value in (0, 1)


def _is_reply(reply: object) -> bool:
    if isinstance(reply, list):
        return all(isinstance(message, dict) for message in reply)
    return isinstance(reply, str | None)
