"""One task's part of the page. Every piece of the user's text goes through `escape`."""

import re
from collections.abc import Iterator, Mapping
from html import escape

import numpy as np

from rl_train._report import charts, markup, runs
from rl_train._report.cross_play import cross_play
from rl_train._report.groups import Task, Variant, differences, grouped
from rl_train._report.statistics import mean_and_interval, number

_RETURNS = {"return_mean": "Return in training", "eval/return_mean": "Return in evaluation"}
_WINS = {"eval/win_rate": "Win rate in evaluation"}
_LOSSES = {"loss_objective": "Loss in training", "eval/loss": "Loss in evaluation"}
_RESULT = re.compile(r"(^|/)(info/|pass@)|[/_]return_mean$|(win|loss)_rate$|^eval/loss$")
_EPISODES = re.compile(
    r"(^|/)(return_|length_|episodes$|draw_rate$|info_(sum|mean)/)|^(eval|reward|log)/"
)
_MOST_CHARTS, _MOST_COLUMNS = 200, 8


class TaskPage:
    """A task's table, a chart of each metric, its samples and its settings.

    Args:
        task: What to show.
        looks: By label, for the variants that are drawn.
        alone: Whether it is the page's only task, and so has room to show everything.
    """

    def __init__(self, task: Task, looks: Mapping[str, charts.Look], *, alone: bool) -> None:
        self._task, self._looks, self._alone = task, looks, alone
        self._drawn = [variant for variant in task.variants if variant.label in looks]
        names = (name for variant in self._drawn for run in variant.runs for name in run.curves)
        self._names = [name for name in dict.fromkeys(names) if name not in ("frames", "seconds")]
        self._main = _RETURNS if "return_mean" in self._names else _LOSSES | _RETURNS
        if task.score in _WINS:
            self._main = _WINS

    def __iter__(self) -> Iterator[str]:
        yield f"<h2>{escape(self._task.name)}</h2>"
        yield self._summary()
        if len(self._drawn) < len(self._task.variants):
            yield markup.note(f"The charts show the first {len(self._drawn)}.")
        for name in (name for name in self._main if name in self._names):
            yield self._figure(name, self._main[name], wide=True)
        for variant in self._drawn:
            for run in variant.runs:
                yield from cross_play(run, self._looks[variant.label], shown=self._alone)
        yield from self._other_charts()
        yield from self._samples()
        yield from self._settings()

    def _key(self, variant: Variant) -> str:
        return markup.key(variant.label, self._looks.get(variant.label, ("transparent", "solid")))

    def _summary(self) -> str:
        logged = dict.fromkeys(x for run in self._task.runs for x in (*run.evaluation, *run.curves))
        titles = {name: self._main[name] for name in reversed(self._main) if name in logged}
        results = [x for x in logged if _RESULT.search(x) and f"eval/{x}" not in logged]
        titles |= {x: x for x in results[:_MOST_COLUMNS] if x not in titles}
        rows = []
        for variant in self._task.variants:
            speeds = variant.finals("frames_per_second")
            rows.append(
                [
                    self._key(variant),
                    str(len(variant.by_seed())),
                    f"{max(run.frames for run in variant.runs):,}",
                    *(mean_and_interval(variant.finals(name)) for name in titles),
                    f"{np.mean(speeds):,.0f}" if speeds else "-",
                ]
            )
        names = [escape(title).replace("/", "/<wbr>") for title in titles.values()]
        headings = ["Setting", "Seeds", "Frames", *names, "Frames a second"]
        return markup.table(headings, rows, "numbers")

    def _other_charts(self) -> Iterator[str]:
        others = [name for name in self._names if name not in self._main]
        constant = {x: y for x in others if not _RESULT.search(x) and (y := self._constant(x))}
        varying = [name for name in others if name not in constant]
        keys = " ".join(f"<span>{self._key(variant)}</span>" for variant in self._drawn)
        legend = f'<p class="legend">{keys}</p>' * (len(self._drawn) > 1)
        by_topic = grouped(sorted(varying[:_MOST_CHARTS], key=_family), _topic)
        for topic in (x for x in ("Episodes", "Learning", "Time") if x in by_topic):
            figures = "".join(self._figure(name, name) for name in by_topic[topic])
            shown = topic == "Episodes" or (self._alone and topic == "Learning")
            yield markup.section(topic, f'{legend}<div class="grid">{figures}</div>', shown=shown)
        if constant:
            yield markup.note(f"Constant throughout: {escape(', '.join(constant.values()))}.")
        if rest := varying[_MOST_CHARTS:]:
            yield markup.note(f"{len(rest):,} more metrics are past the limit of {_MOST_CHARTS}.")

    def _curves(self, name: str) -> list[tuple[charts.Look, list[runs.Curve]]]:
        return [(self._looks[x.label], curves) for x in self._drawn if (curves := x.curves(name))]

    def _constant(self, name: str) -> str | None:
        values = np.concatenate([x[:, 1] for _, curves in self._curves(name) for x in curves])
        if len(values) > 1 and np.allclose(values, values[0], rtol=1e-9, atol=0):
            return f"{name} = {number(values[0])}"
        return None

    def _figure(self, metric: str, title: str, *, wide: bool = False) -> str:
        svg = charts.svg(charts.curves(self._curves(metric), metric, "wide" if wide else "small"))
        return markup.figure(title, svg)

    def _samples(self) -> Iterator[str]:
        """Show the sample episodes of each variant's first run."""
        tables = []
        for variant in self._drawn:
            if samples := runs.samples(variant.runs[0]):
                names = list(dict.fromkeys(name for sample in samples for name in sample))
                rows = [[_cell(sample.get(name, "")) for name in names] for sample in samples]
                headings = [escape(name.capitalize()) for name in names]
                tables.append(f"<p>{self._key(variant)}</p>{markup.table(headings, rows)}")
        if tables:
            yield markup.section("Samples", "".join(tables), shown=self._alone)

    def _settings(self) -> Iterator[str]:
        variants = self._drawn
        if differing := differences(variants):
            rows = [
                [escape(key), *(escape(_value(x.recipe.get(key, "unset"))) for x in variants)]
                for key in differing
            ]
            table = markup.table(["Key", *map(self._key, variants)], rows)
            yield markup.section("What differs", table, shown=False)
        score = self._task.score
        rows = [
            [
                escape(str(run.path)),
                self._key(variant),
                escape(str(run.recipe.get("seed"))),
                "-" if (value := run.final(score)) is None else number(value),
            ]
            for variant in self._task.variants
            for run in variant.runs
        ]
        table = markup.table(["Folder", "Setting", "Seed", (_RETURNS | _WINS)[score]], rows)
        yield markup.section("Runs", table, shown=False)


def _topic(metric: str) -> str:
    if metric.endswith(("_seconds", "_per_second")):
        return "Time"
    return "Episodes" if _RESULT.search(metric) or _EPISODES.search(metric) else "Learning"


def _family(metric: str) -> tuple[bool, str]:
    """Results come first, and each metric beside its twins of other teams and of evaluation."""
    return not _RESULT.search(metric), metric.rpartition("/")[2].lower()


def _value(value: object) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return text if len(text) <= 200 else f"{text[:200]}…"


def _cell(value: object) -> str:
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
    return f"<pre>\n{escape(str(value))}</pre>"  # a browser drops the first line break
