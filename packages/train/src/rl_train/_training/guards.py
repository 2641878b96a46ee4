"""What stops a run early: a signal, or a number that is not finite."""

import contextlib
import math
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from tensordict import TensorDictBase

from rl_core import Env
from rl_core.batch import real_steps, team_view


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """A list that gets the first SIGINT or SIGTERM. The second has its usual effect."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return
    usual: dict[int, Any] = {
        signal.SIGINT: signal.default_int_handler,
        signal.SIGTERM: signal.SIG_DFL,
    }
    before = {number: signal.getsignal(number) or signal.SIG_DFL for number in usual}

    def note(number: int, frame: object) -> None:
        received.append(number)
        for each, handler in before.items():  # a script's background job begins by ignoring SIGINT
            signal.signal(each, usual[each] if handler == signal.SIG_IGN else handler)
        with contextlib.suppress(OSError, RuntimeError):  # it may have cut into another write
            print("Stopping after this batch; again to stop at once.", file=sys.stderr)

    for number in before:
        signal.signal(number, note)
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def raise_for(received: int) -> NoReturn:
    raise KeyboardInterrupt if received == signal.SIGINT else SystemExit(128 + received)


def first_non_finite(batch: TensorDictBase, env: Env) -> str | None:
    """Where a real step's observation or reward is first NaN or infinite, if anywhere."""
    paths = [key for key, _ in env.observation_spec.leaves()]
    paths += [(group, "reward") if group else ("reward",) for group in env.groups]
    found = []
    for order, prefix in enumerate([(), ("next",)]):
        for path in paths:
            value: Any = batch.get((*prefix, *path), None)
            if value is None or not value.is_floating_point() or math.isfinite(value.sum()):
                continue
            real = real_steps(
                team_view(batch, path[0] if path[0] in env.groups else (), env.groups)
            )
            if real is None:
                real = torch.ones_like(batch["next", "done"]).squeeze(-1)
            if value.shape[: real.ndim] == real.shape:
                bad = ~value.isfinite().reshape(*real.shape, -1).all(-1) & real
                places = torch.nonzero(bad.transpose(0, 1))[:1].tolist()
                found += [(time, order, row, (*prefix, *path)) for time, row, *_ in places]
    if not found:
        return None
    time, _, row, key = min(found)
    return f"{'.'.join(key)!r} is NaN or infinite in env {row}, at step {time} of the batch"
