"""The NaN guard and clipping for steps that read nothing back: compiled, or on an accelerator."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from rl_core import NonFiniteError

Metrics = dict[str, float]
Report = tuple[Metrics, Metrics]
"""A step's scalars of the loss, and its metrics of the optimiser."""


class DeviceGuard:
    """Leaves out a step whose loss or gradient is not finite, and all until that has been read."""

    def __init__(self, device: torch.device) -> None:
        self._healthy = torch.ones((), dtype=torch.bool, device=device)
        self._unread: list[tuple[Sequence[str], Tensor, Report]] = []

    def judge(
        self, norm: Tensor, terms: Iterable[Tensor], count: object, max_norm: float | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Whether to step, the factor that clips the gradient, and the norm to report.

        A `count` that is a tensor may be 0. There is then no step, and nothing is amiss.
        """
        counts = count != 0 if isinstance(count, Tensor) else torch.ones_like(self._healthy)
        norm = norm.where(counts, 0)
        self._healthy &= ~counts | sum(terms, norm).isfinite()
        scale = (max_norm / (norm + 1e-6)).clamp(max=1) if max_norm else torch.ones_like(norm)
        return self._healthy & counts, scale, norm

    def record(self, scalars: Iterable[Tensor], norm: Tensor) -> Tensor:
        """All that there is to read of the step just judged."""
        return torch.stack([x.to(norm) for x in (*scalars, norm, self._healthy)])

    def later(self, names: Sequence[str], record: Tensor, rate: float) -> Callable[[], Report]:
        """A function that reads a record, and with it all others that are waiting, in one copy."""
        report: Report = {}, {"grad_norm": math.nan, "learning_rate": rate}
        self._unread.append((names, record, report))
        return functools.partial(self._read, report)

    def _read(self, wanted: Report) -> Report:
        unread, self._unread = self._unread, []
        values = iter(torch.cat([x for _, x, _ in unread]).tolist() if unread else ())
        for names, _, (of_loss, of_optimizer) in unread:
            scalars = list(zip(names, values, strict=False))
            of_loss.update(scalars)
            of_optimizer["grad_norm"], healthy = next(values), next(values)
            if not healthy:
                self._healthy.fill_(True)
                raise non_finite(bad_terms(scalars))
        return wanted


def bad_terms(scalars: Iterable[tuple[str, float]]) -> set[str]:
    return {key for key, x in scalars if key.startswith("loss_") and not math.isfinite(x)}


def non_finite(terms: Iterable[str]) -> NonFiniteError:
    return NonFiniteError(
        f"{' and '.join(sorted(terms)) or 'the gradient'} became NaN or infinite; "
        "try a lower learning rate, or scale the rewards"
    )
