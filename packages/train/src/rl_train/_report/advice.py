"""Plain warnings about a run. They are rules of thumb; docs/metrics.md gives the reasons."""

from collections.abc import Iterator

import numpy as np

from rl_train._report.runs import Logged


def warnings(run: Logged) -> Iterator[str]:
    if "frames" not in run.curves:
        yield "It has no metrics yet."
        return
    done, wanted = int(run.curves["frames"][-1, 1]), run.recipe.get("frames", 0)
    if done < wanted:
        yield f"It has {done:,} of its {wanted:,} frames: it is still going, or it stopped early."
    if "return_mean" in run.curves:
        yield from _fall(run)
    elif "episodes" in run.curves:  # else its batches have no rewards
        yield "No episode has ended, so there is no return. Does the env have a time limit?"
    steered = "target_entropy" in run.recipe.get("loss", {})  # then it is meant to fall
    for name in () if steered else run.named("entropy"):
        first, last = run.curves[name][0, 1], run.lately(name) or 0.0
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
