"""Counting the updates or the passes of a run whose length is given in those."""

from collections.abc import Mapping

from rl_core import UsageError, distributed, optional
from rl_train._recipe.settings import Length
from rl_train._runs.run import Run


def count_length(
    length: Length, run: Run, learnt: Mapping[str, float], passes: float | None
) -> dict[str, float]:
    """The count after a batch, as a metric. The run's metrics carry it across a resume.

    Args:
        length: The run's.
        run: Its metrics are still those of the batch before.
        learnt: The learner's metrics of this batch.
        passes: How many the env had made before it.
    """
    if length.unit == "frames":
        return {}
    count = run.metrics.get(length.metric, 0)
    if length.unit == "updates":
        of_teams = [value for key, value in learnt.items() if key.split("/")[-1] == "updates"]
        if not of_teams and any("loss" in key for key in learnt):
            raise UsageError("a length in updates needs a learner that reports its `updates`")
        return {length.metric: count + max(of_teams, default=0)}
    more = (optional.Env(run.components["env"]).passes or 0) - (passes or 0)
    count += min(distributed.all_gather(more))
    # Rounding must not leave a sum of thirds just short of a whole pass.
    return {length.metric: round(count, 6) if abs(count - round(count, 6)) < 1e-10 else count}
