"""The report's comparison of algorithms, against plain loops."""

import csv
import itertools
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
from fake_runs import Page, captions, fake_run
from scipy import stats

import rl_train
from rl_core import UsageError
from rl_train._report import statistics

NAMES, TASKS, SEEDS = ("Ours", "=cmd|$x$ <b>"), ("A", "B/..", "C"), 4


def table(name):
    with Path("paper", f"{name}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))[1:]


def beats(first, second):
    return fmean((x > y) + (x == y) / 2 for x in first for y in second)


def test_the_page_and_the_files_have_what_plain_loops_give(cli):
    """Each run rises in a line for 20 frames, and then stays at its final return."""
    random = np.random.default_rng(0)
    finals = random.integers(1, 6, (2, 3, SEEDS)) + np.array([2, 0])[:, None, None]
    finals = finals * np.array([1, 10, 100])[:, None]
    rise = np.minimum(np.arange(1, 101) / 20, 1)
    for a, t, seed in np.ndindex(finals.shape):
        recipe = {"algorithm": NAMES[a], "seed": seed, "env": {"id": TASKS[t]}}
        tuned = {"loss": {"name": "ppo-clip", "clip_epsilon": (a + t) / 10}}
        fake_run(f"runs/{a}{t}{seed}", recipe | tuned, return_mean=finals[a, t, seed] * rise)
    assert cli("report", "runs", "--files", "paper").status == 0

    low, high = finals.min((0, 2), keepdims=True), finals.max((0, 2), keepdims=True)
    scaled, labels = (finals - low) / (high - low), [NAMES[0], f"'{NAMES[1]}"]
    assert [(x[0], float(x[1])) for x in table("ranking")] == [
        (label, pytest.approx(stats.trim_mean(x, 0.25, None)))
        for label, x in zip(labels, scaled, strict=True)
    ]
    ((*pair, chance, least, most),) = table("improvement")
    assert (pair, float(chance)) == (labels, pytest.approx(fmean(map(beats, *finals))))
    assert 0.5 < float(least) < float(chance) < float(most) <= 1
    for label, threshold, share, *_ in table("profiles"):
        assert float(share) == pytest.approx(
            np.mean(scaled[labels.index(label)] > float(threshold))
        )
    curves = table("learning-curves")
    shares = np.array([float(x[1]) for x in curves[: len(curves) // 2]])
    points = finals[..., None] * np.minimum(shares * 5, 1)
    low, high = points.min((0, 2, 3), keepdims=True), points.max((0, 2, 3), keepdims=True)
    expected = stats.trim_mean(((points - low) / (high - low)).reshape(2, -1, len(shares)), 0.25, 1)
    assert [float(x[2]) for x in curves] == pytest.approx(expected.flatten(), abs=0.02)
    assert sorted(float(x[-1]) for x in table("runs")) == pytest.approx(sorted(finals.flat))
    task, label, seeds, _, *numbers = table("settings")[0]
    bounds = stats.ttest_1samp(finals[0, 0], 0).confidence_interval()
    assert (task, label, seeds) == ("A", "Ours", "4")
    assert [*map(float, numbers)] == pytest.approx([finals[0, 0].mean(), *bounds])

    figures = {x.name: x.read_bytes()[:4] for x in Path("paper").glob("*.pdf")}
    names = ["learning-curves", "profiles", "1-A-training", "2-B-training", "3-C-training"]
    assert figures == {f"{name}.pdf": b"%PDF" for name in names}
    assert captions("report.html")[:2] == ["Learning curves over all tasks", "Performance profiles"]
    assert f"|Ours|{NAMES[1]}|{float(chance):.4g}|" in Page("report.html").text
    with pytest.raises(UsageError, match="not an empty folder"):
        rl_train.report("runs", "other.html", files="paper")
    assert not Path("other.html").exists()


def test_the_interval_of_an_improvement_is_that_of_all_resamplings():
    first, second = np.array([1.0, 3, 5]), np.array([0.0, 3, 4])
    every = [
        beats(x, y)
        for x in itertools.product(first, repeat=3)
        for y in itertools.product(second, repeat=3)
    ]
    found = statistics.estimate([first, second], statistics.probability_of_improvement)
    assert found[:3] == pytest.approx([5.5 / 9, *np.quantile(every, [0.025, 0.975])], abs=0.06)


@pytest.mark.parametrize("seeds", [2, 5])
def test_few_seeds_are_not_said_to_beat_noise(seeds, no_charts):
    """With two seeds each, one of two equal algorithms gets "1 to 1" a third of the time."""
    for a, seed in np.ndindex(2, seeds):
        fake_run(f"runs/{a}{seed}", {"algorithm": NAMES[a], "seed": seed}, return_mean=a + seed / 9)
    rl_train.report("runs", "report.html")
    assert ("better beyond noise" in Page("report.html").text) == (seeds == 5)


def test_an_algorithms_name_is_recorded_and_tells_runs_of_one_loss_apart(no_charts):
    for name, rate in (("slow", 1e-4), ("fast", 1e-2)):
        changes = {"algorithm": name, "frames": 64, "learner.learning_rate": rate}
        rl_train.train("CartPole-v1", overrides=changes | {"env.num_envs": 1})
    rl_train.report("runs", "report.html")
    assert all(f"|{name}|" in Page("report.html").text for name in ("slow", "fast"))
