"""The command `bench`."""

import argparse
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rl_bench._harness import alternate, installations, over_seeds, run_rows
from rl_bench._harness import defaults as by_default
from rl_bench._results import charts, comparison, result_files
from rl_bench._results.tables import Table
from rl_core import UsageError

_SIDE = "a JSON file of results; or an environment, its Python, a source folder or a git revision"


def main(argv: list[str]) -> int:
    """Measure speed and learning, against peers or against another version."""
    parser = argparse.ArgumentParser("rl-core bench", description=main.__doc__)
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    def add(action: Callable[[argparse.Namespace], int]) -> argparse.ArgumentParser:
        own = actions.add_parser(action.__name__, help=action.__doc__, description=action.__doc__)
        own.set_defaults(action=action)
        own.add_argument("--markdown", action="store_true", help="print the table in Markdown")
        return own

    running, comparing, learning, scoring = map(add, (run, compare, learn, defaults))
    showing = add(show)
    comparing.add_argument("base", metavar="BASE", help=_SIDE)
    comparing.add_argument(
        "new",
        metavar="NEW",
        nargs="?",
        help="the version to judge, named as BASE is (default: this one)",
    )
    for own in (running, comparing, scoring):
        own.add_argument("--filter", "-k", default="", metavar="REGEX", help="picks rows by name")
    for own in (running, comparing):
        own.add_argument("--quick", action="store_true", help="take fewer and shorter samples")
        own.add_argument("--device", default="cpu", help="where to compute (default: cpu)")
    comparing.add_argument(
        "--threshold",
        type=_number(float, 0, 99),
        default=5.0,
        metavar="PERCENT",
        help="the least change that is marked (default: 5)",
    )
    comparing.add_argument(
        "--fail-on-regression", action="store_true", help="exit with 1 if a row worsened or broke"
    )
    learning.add_argument(
        "recipes", nargs="*", metavar="RECIPE", help="default: those shipped that take minutes"
    )
    both, alone = (learning, scoring), (learning,)
    for owners, option, kind, default, text in (
        (both, "--seeds", _number(int, 1, 1000), 5, "how many (default: 5)"),
        (both, "--jobs", _number(int, 1, 1024), 1, "how many runs at once (default: 1)"),
        (alone, "--frames", _number(int, 1, 10**12), None, "replaces the recipes' own"),
        (alone, "--threshold", _number(float, -1e30, 1e30), None, "the return that solves a task"),
    ):
        for own in owners:
            own.add_argument(option, type=kind, default=default, metavar="N", help=text)
    learning.add_argument("--no-peers", action="store_true", help="leave out Stable-Baselines3")
    for own in (running, learning, scoring):
        own.add_argument("--out", type=_path, metavar="FILE", help="also write the results as JSON")
    showing.add_argument("files", nargs="+", type=_path, metavar="FILE", help="written by --out")
    showing.add_argument("--chart", type=_path, metavar="FILE", help="draw into an .svg or .png")
    args = parser.parse_args(argv)
    return args.action(args)


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _number(kind: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = kind(text.removesuffix("%"))
        except ValueError:
            value = math.nan
        if not low <= value <= high:
            raise argparse.ArgumentTypeError(f"{text!r} is not a number from {low:g} to {high:g}")
        return value

    return parse


def run(args: argparse.Namespace) -> int:
    """Time rl-core and its peers by turns, on one thread."""
    device = run_rows.check_device(args.device)
    rows = run_rows.run(args.filter, quick=args.quick, device=device)
    results = _gather(args, rows, run_rows.table, "rows", device, quick=args.quick)
    return int(any(result["status"] == "failed" for result in results))


def learn(args: argparse.Namespace) -> int:
    """Train recipes over seeds, beside Stable-Baselines3 with the same settings."""
    options = {key: getattr(args, key) for key in ("seeds", "threshold", "frames", "jobs")}
    runs = over_seeds.learn(args.recipes, **options, peers=not args.no_peers)
    results = _gather(args, runs, over_seeds.table, "learning", "cpu", jobs=args.jobs)
    return int(not any("ours" in result for result in results))


def defaults(args: argparse.Namespace) -> int:
    """Train with nothing but defaults, ours and Stable-Baselines3's, at equal frames."""
    runs = by_default.run(args.filter, seeds=args.seeds, jobs=args.jobs)
    results = _gather(args, runs, by_default.table, "defaults", "cpu", jobs=args.jobs)
    return int(not any("return" in result for result in results))


def _gather(
    args: argparse.Namespace,
    results: Iterator[dict[str, Any]],
    table: Callable[[Any], Table],
    key: str,
    device: str,
    **settings: Any,
) -> list[dict[str, Any]]:
    """What is done is kept, however the rest ends."""
    if args.out:
        result_files.check_writable(args.out)
    done = []
    try:
        for result in results:
            done.append(result)
            if args.out:
                result_files.write(args.out, device, **settings, **{key: done})
    finally:
        if done:
            table(done).print(markdown=args.markdown)
    return done


def show(args: argparse.Namespace) -> int:
    """Print saved results again. Where several files have a row, the last counts."""
    rows: dict[str, Any] = {}
    runs: dict[tuple[str, int], Any] = {}
    cases: dict[tuple[str, str, str, int], Any] = {}
    with result_files.understood(", ".join(map(str, args.files))):
        for file in args.files:
            report = result_files.read(file)
            if "benchmarks" in report:
                raise UsageError(f"{file} is pytest-benchmark's, which only `bench compare` reads")
            rows |= {row["name"]: row for row in report.get("rows", ())}
            runs |= {(x["recipe"], x["seed"]): x for x in report.get("learning", ())}
            cases |= {
                (x["loss"], x["task"], x["side"], x["seed"]): x for x in report.get("defaults", ())
            }
        for module, results in ((run_rows, rows), (over_seeds, runs), (by_default, cases)):
            if results:
                module.table([*results.values()]).print(markdown=args.markdown)
    if args.chart and runs and not rows:
        charts.draw_returns([*runs.values()], args.chart)
    elif args.chart:
        charts.draw_ratios([*rows.values()], args.chart)
    return 0


def compare(args: argparse.Namespace) -> int:
    """Show what became faster or slower, from two files or by timing two versions by turns."""
    threshold, names = args.threshold / 100, (args.base, args.new)
    files = [name is not None and _is_results(name) for name in names]
    changes: dict[str, comparison.Change] = {}
    missing: list[dict[str, str]] = [{}, {}]

    def report(doubts: list[str]) -> None:
        table = comparison.table(changes, threshold)
        table.notes += doubts
        for side, reasons in zip(("the base", "the new"), missing, strict=True):
            table.notes += [f"{name} in {side}: {reason}" for name, reason in reasons.items()]
        table.print(markdown=args.markdown)

    if all(files):
        sides = [result_files.read_timings(_path(name)) for name in names]
        every = {name: 0 for side in sides[::-1] for name in (*side.timings, *side.failures)}
        chosen = run_rows.select(args.filter, every)
        missing = [{x: side.why_not(x) for x in chosen if x not in side.timings} for side in sides]
        found, doubts = comparison.between_files(sides[0], sides[1])
        changes |= {name: found[name] for name in chosen if name in found}
        report(doubts)
    elif any(files):
        raise UsageError(
            f"{names[files.index(True)]} is taken for a file of results, which can be compared "
            "only with another such file"
        )
    else:
        device = run_rows.check_device(args.device)
        with tempfile.TemporaryDirectory() as scratch:
            versions = [installations.locate(x, Path(scratch, str(i))) for i, x in enumerate(names)]
            options = {"quick": args.quick, "device": device}
            try:
                alternate.alternate(versions, args.filter, threshold, changes, missing, **options)
            except BaseException:
                if changes:
                    report(["It was stopped, so a row that is not marked may still have changed."])
                raise
        report([])
    if not changes:
        raise UsageError("no row was timed on both sides")
    broke = any(why != "absent" and name not in missing[0] for name, why in missing[1].items())
    worsened = any(change.verdict(threshold) == "worsened" for change in changes.values())
    return int(args.fail_on_regression and (worsened or broke))


def _is_results(name: str) -> bool:
    if name.lower().endswith(".json"):
        return True
    path = _path(name)
    exists = os.path.exists(path) and not path.is_dir()  # noqa: PTH110 (Path raises on a long name)
    return exists and not path.name.lower().startswith("python")
