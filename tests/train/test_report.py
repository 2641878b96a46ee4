import json
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from runs import TINY

import rl_train
from rl_train._report import advice, charts, runs


def fake_run(name, recipe=None, **curves):
    folder = Path(name)
    folder.mkdir(parents=True)
    (folder / "run.json").write_text('{"format": 1}')
    (folder / "recipe.toml").write_text(tomli_w.dumps({"frames": 100, **(recipe or {})}))
    healthy = {"return_mean": np.linspace(0, 9, 100), "entropy": np.linspace(0.7, 0.3, 100)}
    healthy |= {"clip_fraction": 0.1, "kl": 0.01, "explained_variance": 0.8}
    columns = {k: np.broadcast_to(x, 100) for k, x in (healthy | curves).items() if x is not None}
    lines = [{"frames": i + 1, **{k: x[i] for k, x in columns.items()}} for i in range(100)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data + "|"


def test_a_report_of_real_runs(cli):
    for rate in (0.001, 0.01):
        for seed in range(2):
            changes = {"learner.learning_rate": rate, "eval_frames": 100}
            rl_train.train(TINY, seed=seed, overrides=changes)
    assert cli("report", "runs", "--out", "out/report.html").out == "Wrote out/report.html\n"
    page = Page("out/report.html")
    assert page.tags.count("svg") == 7
    assert all(link.startswith("#") for link in page.links)
    assert re.search(r"learner.learning_rate = 0.01\|2\|", page.text)
    assert "learner.learning_rate|0.001|0.01|" in page.text.partition("What differs")[2]


def test_seeds_are_drawn_as_a_mean_and_a_t_interval():
    folders = [fake_run(f"r{x}", {"seed": x}, return_mean=float(x)) for x in (1, 2, 6)]
    (variant,) = runs.load([*folders, folders[0]])
    _, mean, half = charts.band([run.curves["return_mean"] for run in variant.runs])
    assert mean == pytest.approx(3)
    assert half == pytest.approx(4.302653 * (7 / 3) ** 0.5)
    assert "3 ± 6.6" in rl_train.report(folders, "report.html").read_text(encoding="utf-8")
    samples = np.random.default_rng(0).normal(size=21)
    assert charts.interval(samples)[1] == pytest.approx(2.086 * samples.std(ddof=1) / 21**0.5, 1e-3)


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({}, None),
        ({"entropy": np.linspace(1.4, -0.5, 100)}, None),
        ({"return_mean": np.random.default_rng(0).normal(size=100)}, None),
        ({"entropy": 0.7 * 0.9 ** np.arange(100)}, "entropy collapsed from 0.7"),
        ({"entropy": np.linspace(1.4, -4, 100)}, "entropy collapsed"),
        ({"entropy": None, "red/entropy": 0.9 ** np.arange(100)}, "red/entropy collapsed"),
        ({"entropy": np.linspace(4, -6, 100), "recipe": {"loss": {"target_entropy": -6}}}, None),
        ({"clip_fraction": 0.5}, "clip_fraction is typically 0.5"),
        ({"kl": 0.4}, "kl is typically 0.4"),
        ({"explained_variance": 0.0}, "the critic is not learning"),
        ({"return_mean": np.sin(np.linspace(0, 3, 100))}, "The return fell"),
        ({"return_mean": None, "episodes": 0.0}, "No episode has ended"),
        ({"return_mean": None}, None),  # supervised
        ({"recipe": {"frames": 1000}}, "100 of its 1,000 frames"),
    ],
)
def test_warnings(changes, warning):
    found = list(advice.warnings(runs.load([fake_run("run", **changes)])[0].runs[0]))
    assert [warning in text for text in found] == [True] * (warning is not None)


def test_a_users_text_stays_text():
    evil = "<script>alert(1)</script>$x^$"
    fake_run("runs/<img src=x>", {"env": {"id": evil}}, **{"<b>/kl": 9.0, "kl": None})
    fake_run("runs/plain", {"env": {"id": "plain", evil: 1}})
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
