"""Telling that two sides did the same work, where their answers cannot be compared."""

from collections.abc import Callable
from typing import Any, NamedTuple

from rl_bench._harness.side import Side


class Work(NamedTuple):
    """What a call did."""

    frames: int
    updates: int


def same_work(ours: object, theirs: object) -> None:
    assert ours == theirs, f"the work differs: {ours} and {theirs}"


def steps_taken(optimizer: Any) -> int:
    """By the count that torch's Adam keeps."""
    return next((int(state["step"]) for state in optimizer.state.values()), 0)


def training_row(
    ours: Side, peer: Callable[[], dict[str, Side]], target: float | None, **others: Any
) -> dict[str, Any]:
    """The fields of a row whose sides' answers have `frames`."""
    counted = {"check": same_work, "work": lambda answer: answer.frames, "unit": "frame"}
    return {"ours": ours, "peer": peer, "target": target} | counted | others
