"""Plain warnings about a run. They are rules of thumb; docs/metrics.md gives the reasons."""

from collections.abc import Iterator

import numpy as np

from rl_train._report.groups import Variant
from rl_train._report.runs import Logged


def of_variant(variant: Variant) -> Iterator[tuple[str, str]]:
    """The folders that each warning is about, and the warning."""
    for twins in (runs for runs in variant.by_seed() if len(runs) > 1):
        yield (
            " and ".join(str(run.path) for run in twins),
            f"These have the same recipe and the same seed, {twins[0].recipe.get('seed')}, so they "
            "count as one. Give each run its own --seed.",
        )
    for run in variant.runs:
        yield from ((str(run.path), text) for text in warnings(run))


def warnings(run: Logged) -> Iterator[str]:
    if not run.frames:
        yield "It has no metrics yet."
        return
    wanted, unit = run.length
    if run.done < wanted and not _reached_goal(run):
        share = f"{round(run.done, 2):,.13g} of its {wanted:,.13g} {unit}"
        yield f"It has {share}: it is still going, or it stopped early."
    if "buffer_size" in run.curves and not any("loss_" in name for name in run.curves):
        yield "It has taken no update, so its policy is untrained. Lower learner.learning_starts."
    if "return_mean" in run.curves:
        yield from _fall(run)
    elif "episodes" in run.curves:  # else its batches have no rewards
        yield "No episode has ended, so there is no return. Does the env have a time limit?"
    # Only for a loss with an entropy bonus. SAC steers its entropy, which is meant to fall.
    for name in run.named("entropy") if run.named("loss_entropy") else ():
        first, last = run.curves[name][0, 1], run.final(name) or 0.0
        # A discrete policy's entropy stops at 0; a continuous one's goes on down.
        if (run.curves[name][:, 1].min() >= 0 and last < 0.02 * first) or first - last > max(
            2.5 * abs(first), 3
        ):
            yield (
                f"{name} collapsed from {first:.3g} to {last:.3g}: the policy has stopped "
                "exploring. If the return is not yet good, raise loss.entropy_coeff."
            )
    for metric, limit in (("clip_fraction", 0.35), ("kl", 0.1)):
        for name in run.named(metric):
            if (typical := np.median(run.curves[name][:, 1])) > limit:
                yield (
                    f"{name} is typically {typical:.2g}: updates move the policy too far. Lower "
                    "learner.learning_rate or learner.epochs, or set learner.target_kl."
                )
    for name in run.named("explained_variance"):
        values = run.curves[name][:, 1]
        if len(values) >= 20 and np.quantile(values, 0.9) < 0.1:
            yield (
                f"{name} stays under 0.1: the critic is not learning. "
                'Try learner.reward_scale = "running".'
            )


def _reached_goal(run: Logged) -> bool:
    goal = run.recipe.get("stop_return")
    curve = run.curves.get("eval/return_mean", run.curves.get("return_mean"))
    return isinstance(goal, int | float) and curve is not None and curve[:, 1].max() >= goal


def _fall(run: Logged) -> Iterator[str]:
    values = run.curves["return_mean"][:, 1]
    width = len(values) // 10
    if width < 2:
        return
    smooth = np.convolve(values, np.ones(width) / width, "valid")
    peak, noise = smooth.max(), np.diff(values).std() / np.sqrt(2 * width)
    if peak - smooth[-1] > max((peak - smooth[0]) / 2, 6 * noise, 1e-6):
        yield (
            f"The return fell from {peak:.4g} to {smooth[-1]:.4g}. "
            "`--checkpoint best` evaluates and exports the best weights kept."
        )
