"""The report as one self-contained page. Every piece of the user's text goes through `escape`."""

from collections.abc import Iterable, Iterator
from html import escape
from pathlib import Path
from typing import Any

from rl_core import UsageError
from rl_train._report import advice, charts, runs
from rl_train._report.runs import Variant
from rl_train._runs import run_folder
from rl_train._runs.run_folder import RunPath

_MARK = '<meta name="generator" content="rl-core report">'
_RETURNS = {"return_mean": "Return in training", "eval/return_mean": "Return in evaluation"}
_DIAGNOSTICS = {
    "clip_fraction": "Clip fraction",
    "kl": "KL from the policy that acted",
    "entropy": "Entropy",
    "explained_variance": "Explained variance",
    "cut_fraction": "Share of completions that were cut",
    "equal_groups_fraction": "Share of groups with equal rewards",
    "frames_per_second": "Frames a second",
}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff;
  max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin: 2rem 0 .5rem; font-size: 1.2rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; display: block;
  overflow-x: auto; overflow-wrap: normal }
th, td { text-align: left; padding: .25rem 1.5rem .25rem 0; border-bottom: 1px solid #e5e5e5 }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(24rem, 100%), 1fr));
  gap: 0 1.5rem }
figure { margin: .75rem 0 } figcaption { font-weight: 600 } svg { width: 100%; height: auto }
.key { display: inline-block; width: 1.4rem; margin-right: .4rem; vertical-align: middle }
td pre { font-size: .85rem; margin: 0; white-space: pre-wrap; overflow-wrap: anywhere;
  min-width: 10rem; max-height: 16rem; overflow-y: auto } td { vertical-align: top }
.legend > span { margin-right: 1.2rem } .note { color: #595959 }
"""


def report(paths: RunPath | Iterable[RunPath], out: RunPath) -> Path:
    """Write a page that compares runs, and return where it is. It reads no weights and no code.

    Args:
        paths: Run folders, or folders of them. Runs that differ only in seed are drawn as one.
        out: The HTML file. Only an earlier report is overwritten.
    """
    file = Path(out).expanduser()
    single = isinstance(paths, str) or hasattr(paths, "__fspath__")
    variants = runs.load([paths] if single else paths)  # type: ignore[arg-type,list-item]
    if not variants:
        raise UsageError("a report needs at least one run")
    try:
        if file.exists() and _MARK.encode() not in file.read_bytes()[:300]:
            raise UsageError(f"{file} exists and is not a report; choose another --out")
        text = "\n".join(_page(variants))
        file.parent.mkdir(parents=True, exist_ok=True)
        run_folder.write_whole(file, text + "\n")
    except OSError as error:
        raise UsageError(f"cannot write {file}: {error.strerror}") from error
    return file


def _page(variants: list[Variant]) -> Iterator[str]:
    every = [run for variant in variants for run in variant.runs]
    yield f'<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n{_MARK}'
    yield '<meta name="viewport" content="width=device-width, initial-scale=1">'
    yield f"<title>rl-core report</title>\n<style>{_STYLE}</style>\n<h1>rl-core report</h1>"
    keys = [_key(index, variant) for index, variant in enumerate(variants)]
    headings = ["Recipe", "Runs", "Frames", "Final return", "Frames a second"]
    yield _table(headings, [[key, *_summary(x)] for key, x in zip(keys, variants, strict=True)])
    yield (
        '<p class="note">Lines are means over seeds. Bands and ± are 95% confidence intervals of '
        "the mean. The final return is over the last tenth of training.</p>"
    )

    yield "<h2>Warnings</h2>"
    items = [
        f"<li><b>{escape(str(run.path))}</b>: {escape(text)}</li>"
        for run in every
        for text in advice.warnings(run)
    ]
    yield f"<ul>{''.join(items)}</ul>" if items else "<p>None.</p>"

    legend = f'<p class="legend">{" ".join(f"<span>{key}</span>" for key in keys)}</p>'
    names = list(dict.fromkeys(name for run in every for name in run.curves))
    yield f"<h2>Learning</h2>{legend}"
    yield from (
        _figure(variants, x, title, wide=True) for x, title in _RETURNS.items() if x in names
    )
    if "return_mean" not in names:
        losses = {"loss_objective": "Loss in training", "eval/loss": "Loss in evaluation"}
        yield from (_figure(variants, x, y, wide=True) for x, y in losses.items() if x in names)
    yield f'<h2>Diagnostics</h2>{legend}<div class="grid">'
    teams = [x for x in names if x.endswith("/return_mean") and not x.startswith("eval/")]
    for name in teams if len(teams) > 1 else []:
        yield _figure(variants, name, f"Return: {name.partition('/')[0]}")
    rewards = [x for x in names if x.startswith("reward/")]
    for name in rewards if len(rewards) > 1 else []:
        yield _figure(variants, name, f"Reward: {name.partition('/')[2]}")
    for metric, title in _DIAGNOSTICS.items():
        for name in dict.fromkeys(name for run in every for name in run.named(metric)):
            team = name.rpartition("/")[0]
            yield _figure(variants, name, f"{title}: {team}" if team else title)
    yield "</div>"
    yield from _samples([variant.runs[0] for variant in variants], keys)

    if differing := runs.differences(variants):
        yield "<h2>What differs</h2>"
        rows = [[key, *(x.recipe.get(key, "unset") for x in variants)] for key in differing]
        yield _table(["Setting", *keys], [[escape(str(cell)) for cell in row] for row in rows])
    yield "<h2>Runs</h2>"
    rows = [
        [
            escape(str(run.path)),
            key,
            escape(str(run.recipe.get("seed"))),
            _mean([run], "return_mean"),
        ]
        for key, variant in zip(keys, variants, strict=True)
        for run in variant.runs
    ]
    yield _table(["Folder", "Recipe", "Seed", "Final return"], rows)


def _samples(firsts: list[runs.Logged], keys: list[str]) -> Iterator[str]:
    """Those of each recipe's first run."""
    shown = [(key, x) for key, run in zip(keys, firsts, strict=True) if (x := runs.samples(run))]
    if shown:
        yield "<h2>Samples</h2>"
    for key, samples in shown:
        names = list(dict.fromkeys(name for sample in samples for name in sample))
        rows = [[_cell(sample.get(name, "")) for name in names] for sample in samples]
        yield f"<p>{key}</p>{_table([escape(name.capitalize()) for name in names], rows)}"


def _cell(value: object) -> str:
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
    return f"<pre>\n{escape(str(value))}</pre>"  # a browser drops the first line break


def _key(index: int, variant: Variant) -> str:
    colour, line = charts.look(index)
    return f'<i class="key" style="border-top: 3px {line} {colour}"></i>{escape(variant.label)}'


def _summary(variant: Variant) -> list[str]:
    frames = max((run.curves["frames"][-1, 1] for run in variant.runs if run.curves), default=0)
    speeds = [x for run in variant.runs if (x := run.lately("frames_per_second"))]
    speed = f"{sum(speeds) / len(speeds):,.0f}" if speeds else "none"
    return [str(len(variant.runs)), f"{frames:,.0f}", _mean(variant.runs, "return_mean"), speed]


def _mean(logged: list[runs.Logged], name: str) -> str:
    values = [x for run in logged if (x := run.lately(name)) is not None]
    if not values:
        return "none"
    mean, half = charts.interval(values)
    return f"{mean:.4g}" + f" ± {float(f'{half:.2g}'):g}" * (len(values) > 1)


def _figure(variants: list[Variant], metric: str, title: str, *, wide: bool = False) -> str:
    svg = charts.chart(variants, metric, wide=wide)
    return f"<figure><figcaption>{escape(title)}</figcaption>{svg}</figure>"


def _table(headings: list[str], rows: list[list[Any]]) -> str:
    """Its cells are HTML."""
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f"<table><tr>{head}</tr>{body}</table>"
