import json

import numpy as np
import pytest
from device_recipes import RECIPES
from fake_runs import Page, captions, fake_run
from levels import LEVEL
from runs import rows
from scipy import stats

import rl_train
from rl_train._report import advice, charts, groups, runs, statistics


def tasks(*paths, keys=()):
    return groups.tasks([runs.read(x) for x in runs.find(paths)], keys)


def labels(*paths):
    return {task.name: [variant.label for variant in task.variants] for task in tasks(*paths)}


def test_a_report_of_real_runs(cli):
    for rate in (0.001, 0.01):
        for seed in range(2):
            changes = {"learner.learning_rate": rate, "eval_frames": 48}
            changes |= {"env.info_keys": ["is_success"], "eval_env.level": 7}
            rl_train.train(LEVEL, seed=seed, overrides=changes, out=f"runs/{rate}/{seed}")
    assert cli("report", "runs", "--out", "out/report.html").out == "Wrote out/report.html\n"
    page = Page("out/report.html")
    assert {"Return in evaluation", "eval/info/is_success", "entropy"} < {
        *captions("out/report.html")
    }
    assert all(link.startswith("#") for link in page.links)
    assert "learner.learning_rate = 0.01|2|96|21 ± 0|3 ± 0|" in page.text
    assert "learner.learning_rate|0.001|0.01|" in page.text.partition("What differs")[2]


def test_all_that_a_real_sac_run_logs_is_shown_and_its_entropy_may_fall():
    class Own:
        def rl_batch_collected(self, run):
            run.log("my <metric>", run.frames**2)

    changes = {"frames": 400, "learner.learning_rate": 0.1, "loss.alpha_init": 1e-6}
    run = rl_train.train(RECIPES["sac"], overrides=changes, hooks=[Own()])
    entropy = [row["entropy"] for row in rows(run)]
    assert entropy[0] - entropy[-1] > 4
    text = Page(rl_train.report(run, "report.html")).text
    assert "entropy_coeff" not in text
    assert {"alpha", "loss_qvalue", "my &lt;metric&gt;"} < {*captions("report.html")}
    for name in run.metrics.keys() - {"frames", "seconds", "return_mean"}:
        assert f"|{name}|" in text or f" {name} = " in text


def drawn(monkeypatch, *paths):
    """The heights of the lines and the number of bands, in the chart of the return."""
    from matplotlib.figure import Figure

    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    rl_train.report(paths, "report.html")
    (axes,) = figures[0].axes
    return sorted(line.get_ydata()[-1] for line in axes.lines), len(axes.collections)


def test_few_seeds_are_each_drawn_and_more_get_a_t_interval(monkeypatch):
    folders = [fake_run(f"r{x}", {"seed": x}, return_mean=float(x)) for x in (1, 2, 6, 7, 9)]
    assert drawn(monkeypatch, *folders[:3], folders[0]) == ([1, 2, 3, 6], 0)
    assert "3 ± 6.6" in Page("report.html").text  # 4.303 * sqrt(7 / 3)
    assert drawn(monkeypatch, *folders) == ([5], 1)
    _, _, half = charts.band([runs.read(x).curves["return_mean"] for x in folders])
    assert half == pytest.approx(2.776445 * (11.5 / 5) ** 0.5)


def test_runs_with_the_same_seed_are_warned_of_and_count_once():
    for name in "ab":
        fake_run(f"runs/{name}", {"seed": 3}, return_mean=5.0)
    text = Page(rl_train.report("runs", "report.html")).text
    assert "runs/a and runs/b|: These have the same recipe and the same seed, 3" in text
    assert "|1|100|5|" in text


def test_groups_are_named_by_what_differs():
    ppo = {"name": "ppo-clip", "a": 1, "b": 2, "c": 3, "d": 4}
    fake_run("one/x", {"loss": ppo})
    fake_run("one/y", {"loss": ppo, "seed": 1, "eval_frames": 5, "logger": {"name": "wandb"}})
    assert labels("one") == {"Runs": ["ppo-clip"]}
    fake_run("harder", {"loss": ppo, "eval_env": {"level": 2}}, return_mean=0.0)
    assert labels("one", "harder")["Runs"] == ["eval_env.level = unset", "eval_env.level = 2"]
    fake_run("sac", {"loss": {"name": "sac", "e": 1}, "module": {"name": "x"}}, return_mean=99.0)
    fake_run("other", {"loss": ppo | {"b": 0.5}}, return_mean=0.0)
    assert labels("one", "sac", "other")["Runs"] == [
        "sac",
        "ppo-clip, loss.b = 2",
        "ppo-clip, loss.b = 0.5",
    ]
    edited = fake_run("edited", {"loss": ppo}, return_mean=0.0)
    (edited / "run.json").write_text(
        '{"format": 1, "modules": {}, "files": {"env.py": {"sha256": "abc"}}}'
    )
    assert labels("one", "edited")["Runs"][1] == "digest of env.py = abc"


def test_any_settings_get_names_of_their_own():
    random = np.random.default_rng(0)
    for number in range(40):
        values = random.choice([1.0, 1.00001, 2.0], 5, p=[0.8, 0.1, 0.1]).tolist()
        fake_run(f"runs/{number}", {"loss": dict(zip("abcde", values, strict=True))})
    names = labels("runs")["Runs"]
    assert len(set(names)) == len(names) > 10


def test_the_interquartile_mean_and_its_interval_equal_scipys():
    random = np.random.default_rng(0)
    for count, seeds in ((1, 1), (1, 7), (3, 5), (4, 10)):
        scores = random.exponential(size=(count, seeds)) + np.arange(count)[:, None]
        expected = stats.trim_mean(scores, 0.25, axis=None)
        assert statistics.interquartile_mean([*scores]) == pytest.approx(expected)
    theirs = stats.bootstrap(
        [*scores],
        lambda *x, axis: stats.trim_mean(np.concatenate(x, axis), 0.25, axis),
        method="percentile",
    ).confidence_interval
    assert statistics.estimate([*scores])[1:3] == pytest.approx(theirs, abs=0.04)
    assert statistics.interquartile_mean([np.zeros(2), np.ones(10)]) == pytest.approx(0.5)


def test_algorithms_are_compared_over_tasks_on_a_common_scale(cli):
    returns = {
        "small": {"x": [0, 1], "y": [2, 4], "z": [1]},
        "big": {"x": [100, 900], "y": [500, 700]},
    }
    for size, by_loss in returns.items():
        for loss, values in by_loss.items():
            for seed, value in enumerate(values):
                recipe = {"seed": seed, "env": {"id": "Maze", "size": size}, "loss": {"name": loss}}
                fake_run(f"runs/{size}{loss}{seed}", recipe, return_mean=float(value))
    assert cli("report", "runs", "--task", "env.size").status == 0
    text = Page("report.html").text
    # Scaled, x has 0, 0.25, 0 and 1, and y has 0.5, 1, 0.5 and 0.75.
    assert "|y|0.625|0.5 to 0.875|x|0.125|0 to 0.625|" in text
    assert "left out: z" in text
    assert "|Maze, env.size = big|" in text
    assert "env.size" in cli("report", "runs", "--task", "env.siz").err


def test_algorithms_are_compared_though_each_has_a_rate_for_each_task(cli):
    rates = {"Maze": {True: [1, 2], False: [3]}, "Race": {True: [3], False: [4]}}
    for task, by_critic in rates.items():
        for central, tried in by_critic.items():
            for rate in tried:
                recipe = {"env": {"id": task}, "module": {"centralized_critic": central}}
                recipe["learner"] = {"learning_rate": rate / 10}
                fake_run(f"runs/{task}{rate}", recipe, return_mean=float(rate * central - 1.5))
    assert cli("report", "runs").status == 0
    text = Page("report.html").text
    assert "|module.centralized_critic = true|1|-|module.centralized_critic = false|0|-|" in text
    assert "its best on each counts" in text
    for name in "ab":
        fake_run(f"runs/{name}", {"env": {"id": "Hill"}, "loss": {"name": name}}, return_mean=1.0)
    assert cli("report", "runs").status == 0
    assert "no comparison over the tasks" in Page("report.html").text


def test_long_and_ragged_logs_are_read_as_a_naive_reader_would():
    folder, random = fake_run("run"), np.random.default_rng(0)
    logged = [{"frames": 7 * (i + 1), "a": random.normal()} for i in range(5000)]
    for row in logged[::3]:
        row["b"] = random.choice([None, 1.0, 2.0, "text"])
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\r\n" for row in logged))
    run = runs.read(folder)
    assert run.frames == 35_000
    values = np.array([row["a"] for row in logged])
    assert run.curves["a"][:, 1] == pytest.approx(values.reshape(-1, 5).mean(1))
    assert run.final("a") == pytest.approx(values[-500:].mean())
    numbers = [[row["frames"], row["b"]] for row in logged if isinstance(row.get("b"), float)]
    assert run.curves["b"][:, :2].tolist() == numbers


def test_an_evaluation_in_the_old_env_is_not_reported_for_a_changed_one():
    rl_train.train(LEVEL, overrides={"eval_frames": 96, "env.level": 9}, out="run")
    for frames, expected in ((120, None), (216, 3)):
        folder = rl_train.resume("run", frames=frames, overrides={"env.level": 1}).directory
        assert runs.read(folder).final("eval/return_mean") == expected


def test_a_final_evaluation_counts_until_the_run_goes_on():
    folder = fake_run("run", **{"eval/return_mean": np.arange(100.0)})
    assert runs.read(folder).final("eval/return_mean") == 99
    for frames, expected in ((100, 7), (50, 99)):
        runs.write_evaluation(folder, frames, {"return_mean": 7.0})
        assert runs.read(folder).final("eval/return_mean") == expected


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({}, None),
        ({"entropy": np.linspace(1.4, -0.5, 100)}, None),
        ({"return_mean": np.random.default_rng(0).normal(size=100)}, None),
        ({"entropy": 0.7 * 0.9 ** np.arange(100)}, "entropy collapsed from 0.7"),
        ({"entropy": np.linspace(1.4, -4, 100)}, "entropy collapsed"),
        ({"entropy": None, "red/entropy": 0.9 ** np.arange(100)}, "red/entropy collapsed"),
        ({"entropy": np.linspace(4, -6, 100), "loss_entropy": None}, None),
        ({"clip_fraction": 0.5}, "clip_fraction is typically 0.5"),
        ({"kl": 0.4}, "kl is typically 0.4"),
        ({"explained_variance": 0.0}, "the critic is not learning"),
        ({"return_mean": np.sin(np.linspace(0, 3, 100))}, "The return fell"),
        ({"return_mean": None, "episodes": 0.0}, "No episode has ended"),
        ({"return_mean": None}, None),  # supervised
        ({"recipe": {"frames": 1000}}, "100 of its 1,000 frames"),
        ({"recipe": {"frames": 1000, "stop_return": 10}}, "100 of its 1,000 frames"),
        ({"recipe": {"frames": 1000, "stop_return": 8}}, None),
    ],
)
def test_warnings(changes, warning):
    found = list(advice.warnings(runs.read(fake_run("run", **changes))))
    assert [warning in text for text in found] == [True] * (warning is not None)


def test_a_users_text_stays_text():
    evil = "<script>alert(1)</script>$x^$"
    fake_run("runs/<img src=x>", {"env": {"id": evil}}, **{"<b>/kl": 9.0, "kl": None})
    for number, task in enumerate([evil, "plain"] * 2):
        recipe = {"env": {"id": task}, "loss": {"name": evil * (1 + number // 2)}, evil: number}
        fake_run(f"runs/{number}", recipe, **{f"info/{evil}": np.arange(100.0), evil: 1.0})
    page = Page(rl_train.report("runs", "report.html"))
    assert not {"script", "img"} & set(page.tags)
    assert all(text in page.text for text in (evil, "<img src=x>", "<b>/kl is typically"))


def test_unfinished_and_damaged_runs_and_files_that_are_not_ours(cli):
    log = fake_run("cut") / "metrics.jsonl"
    log.write_text(log.read_text()[:-20])
    (fake_run("empty", {"a": 1}) / "metrics.jsonl").unlink()
    for _ in range(2):  # a report may replace a report
        assert cli("report", "cut", "empty").status == 0
    assert all(text in Page("report.html").text for text in ("99 of its 100", "no metrics yet"))
    assert "is not a report" in cli("report", "cut", "--out", log).err
    log.write_text("oops\n")
    assert "damaged at line 1" in cli("report", "cut").err
    assert "nowhere is not a run folder" in cli("report", "nowhere").err


@pytest.mark.parametrize("name", ["return_mean", "length_mean", "red/return_mean", "info/won"])
def test_a_mean_over_batches_counts_each_episode_once(name, monkeypatch):
    """By turns, a batch ends nine episodes that score 1, and one that scores 11."""
    scores = np.tile([1.0, 11.0], 50)
    folder = fake_run("run", episodes=np.tile([9.0, 1.0], 50), **{name: scores, "kl": scores})
    assert (runs.read(folder).final(name), runs.read(folder).final("kl")) == (2, 6)
    monkeypatch.setattr(runs, "_MOST_POINTS", 10)
    assert runs.read(folder).curves[name][:, 1].tolist() == [2] * 10
