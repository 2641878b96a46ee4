"""The commands. They import torch only once their arguments have parsed."""

from __future__ import annotations

import argparse
import json
import os
import shlex
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import rl_train
from rl_core import UsageError, launched, printable, running_user_code
from rl_train._recipe.files import parse_assignment, parse_choices, parse_range

if TYPE_CHECKING:
    from rl_core import Run

_PLAYERS = "random, DIR, DIR@CHECKPOINT or FILE.py:FUNCTION"


def _parser(
    name: str, command: Callable[..., object], *, run: bool = True
) -> argparse.ArgumentParser:
    """Options that are not given are left out, so the Python function's defaults hold."""
    parser = argparse.ArgumentParser(
        f"rl-core {name}", description=command.__doc__, argument_default=argparse.SUPPRESS
    )
    if run:
        parser.add_argument("run", metavar="DIR", help="a run's folder")
    if run or name == "sweep":
        parser.add_argument(
            "--trust", action="store_true", help="let a run that you did not train run its code"
        )
    if name in ("eval", "export"):
        parser.add_argument("--checkpoint", help="last (the default), best, or a number of frames")
    return parser


def train(argv: list[str]) -> None:
    """Train from a recipe or an env's id, and keep the run in a folder."""
    parser = _parser("train", train, run=False)
    parser.add_argument(
        "recipe", help="a TOML file, a recipe from `rl-core list-plugins`, or an env's id"
    )
    parser.add_argument(
        "--out", metavar="DIR", help="the run's folder (default: a new one in runs)"
    )
    parser.add_argument("--seed", type=int, metavar="N", help="replaces the recipe's seed")
    _train("train", parser, argv)


def resume(argv: list[str]) -> None:
    """Go on with a run from its last checkpoint."""
    parser = _parser("resume", resume)
    parser.add_argument("--frames", type=int, metavar="N", help="a new total to train to")
    parser.add_argument("--device", help="replaces the recipe's device")
    _train("resume", parser, argv)


def _parse_with_set(parser: argparse.ArgumentParser, argv: list[str]) -> dict[str, Any]:
    parser.add_argument(
        "--set",
        action="append",
        metavar="TABLE.KEY=VALUE",
        help="replaces a value of the recipe; may be repeated",
    )
    options = vars(parser.parse_args(argv))
    overrides = dict(map(parse_assignment, options.pop("set", [])))
    return options | {"overrides": overrides}


def _train(function: str, parser: argparse.ArgumentParser, argv: list[str]) -> None:
    options = _parse_with_set(parser, argv)
    with running_user_code(prints_to_stderr=False):
        run = getattr(rl_train, function)(**options)
    _conclude(run)


def _conclude(run: Run) -> None:
    if "WORLD_SIZE" in os.environ and os.environ.get("RANK", "0") != "0":
        return
    folder = printable(shlex.quote(str(run.directory)))
    summary = f"Trained for {run.frames:,} frames in {run.metrics.get('seconds', 0):.1f} s"
    if "return_mean" in run.metrics:
        summary += f"; the last episodes returned {run.metrics['return_mean']:.4g}"
    elif "episodes" in run.metrics:
        summary += ". No episode has ended; if the env has no time limit, set env.max_episode_steps"
    if "buffer_size" in run.metrics and not any("loss" in key for key in run.metrics):
        summary += ". It has taken no update yet; see learner.learning_starts"
    print(f"{summary}.\nThe run is in {printable(run.directory)}\nNext:")
    command = launched("rl-core")
    print(f"  {command} eval {folder}\n  {command} report {folder} --out report.html")


def evaluate(argv: list[str]) -> None:
    """Play a run's policy, and print its return."""
    parser = _parser("eval", evaluate)
    parser.add_argument(
        "--episodes", type=int, metavar="N", help="how many (default: 100, or each prompt once)"
    )
    parser.add_argument(
        "--samples", type=int, metavar="K", help="sample K completions of each prompt, for pass@k"
    )
    parser.add_argument(
        "--stochastic", action="store_true", help="sample actions, and do not take the likeliest"
    )
    parser.add_argument(
        "--opponent", metavar="PLAYER", help=f"play each side against this: {_PLAYERS}"
    )
    parser.add_argument("--seed", type=int, metavar="N", help="picks the episodes (default: 0)")
    parser.add_argument(
        "--max-steps", type=int, metavar="N", help="cut longer episodes (default: 100000)"
    )
    parser.add_argument("--video", metavar="FILE", help="film one episode into an .mp4 or .gif")
    parser.add_argument("--record", metavar="FILE", help="save the episodes as a dataset")
    parser.add_argument("--device", help="where to run the policy (default: cpu)")
    _measure("evaluate", parser, argv, _print_scores)


def _measure(
    function: str,
    parser: argparse.ArgumentParser,
    argv: list[str],
    show: Callable[[Any, str], None],
) -> None:
    """Print what the function returns as JSON, or else `show` it with the run's folder."""
    parser.add_argument("--json", action="store_true", help="print JSON")
    options = _parse_with_set(parser, argv)
    as_json = options.pop("json", False)
    with running_user_code(prints_to_stderr=as_json):
        result = getattr(rl_train, function)(**options)
    if as_json:
        print(json.dumps(result))
    else:
        show(result, options["run"])


def _print_scores(result: dict[str, float], run: str) -> None:
    for key, value in result.items():
        print(f"{printable(key):{max(map(len, result))}}  {value:g}")


def cross_play(argv: list[str]) -> None:
    """Let a run's checkpoints, a random player and any others play each other, and rate them."""
    parser = _parser("cross-play", cross_play)
    parser.add_argument("others", nargs="*", metavar="PLAYER", help=_PLAYERS)
    parser.add_argument(
        "--episodes", type=int, metavar="N", help="for each pair, on each side (default: 100)"
    )
    parser.add_argument("--deterministic", action="store_true", help="take the likeliest actions")
    parser.add_argument("--seed", type=int, metavar="N", help="picks the episodes (default: 0)")
    parser.add_argument("--device", help="where to run the policies (default: cpu)")
    _measure("cross_play", parser, argv, _print_table)


def _print_table(players: list[dict[str, Any]], run: str) -> None:
    names = [printable(player["name"]) for player in players]
    width, numbers = max(map(len, [*names, "Player"])), range(1, len(players) + 1)
    print(f"    {'Player':{width}}    Elo", *(f"{number:3}" for number in numbers))
    for number, name, player in zip(numbers, names, players, strict=True):
        rates = ("  -" if x is None else f"{100 * x:3.0f}" for x in player["win_rates"])
        print(f"{number:2}  {name:{width}} {player['elo']:6.0f}", *rates)
    print("A cell has the percentage of games that its row won against its column.")
    print(f"To draw it: {launched('rl-core')} report {printable(shlex.quote(run))}")


def sweep(argv: list[str]) -> int:
    """Train over settings and seeds, and rank the settings. Run it again to go on after a stop."""
    parser = _parser("sweep", sweep, run=False)
    parser.add_argument("recipe", nargs="+", help="TOML files, shipped recipes, or envs' ids")
    parser.add_argument("--out", required=True, metavar="DIR", help="for the runs and the report")
    for flag, form, text in (
        ("--grid", "TABLE.KEY=A,B", "values to try in every combination"),
        ("--range", "TABLE.KEY=LOW:HIGH[:log]", "a range for Optuna to search"),
    ):
        parser.add_argument(flag, action="append", metavar=form, help=f"{text}; may be repeated")
    for flag, text in (
        ("--trials", "how many settings to try from the ranges"),
        ("--seeds", "runs for each setting (default: 1)"),
        ("--jobs", "runs at once (default: as the cores allow, or 1 on a GPU)"),
        ("--episodes", "of each run's final evaluation (default: 100)"),
    ):
        parser.add_argument(flag, type=int, metavar="N", help=text)
    parser.add_argument(
        "--metric", default="eval/return_mean", help="what to rank by (default: %(default)s)"
    )
    parser.add_argument(
        "--slurm",
        nargs="*",
        metavar="OPTION=VALUE",
        help="submit each run as a SLURM job, with these options of sbatch",
    )
    parser.add_argument("--minimize", action="store_true", help="rank the lowest first")
    options = _parse_with_set(parser, argv)
    grid = _once_each("--grid", map(parse_choices, options.pop("grid", [])))
    ranges = _once_each("--range", map(parse_range, options.pop("range", [])))
    if "slurm" in options:
        options["slurm"] = dict(parse_assignment(x, "--slurm") for x in options["slurm"])
    with running_user_code(prints_to_stderr=True):
        results = rl_train.sweep(**options, grid=grid, ranges=ranges)
    from rl_train._sweep.table import ranked_tables

    print(*ranked_tables(results, options["metric"]), sep="\n")
    if any(result["runs"] for result in results):
        print(f"The report is {printable(Path(options['out'], 'report.html'))}")
    if results[0]["scores"] and results[0]["task"] == results[-1]["task"]:
        print(f"The best setting's first run is {printable(results[0]['runs'][0])}")
    if failed := sum(len(result["errors"]) for result in results):
        print(f"{failed} of the runs failed; the same command tries them again.", file=sys.stderr)
    return int(bool(failed))


def _once_each(flag: str, pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise UsageError(f"{flag} {key} is given twice")
        values[key] = value
    return values


def report(argv: list[str]) -> None:
    """Write one HTML page that compares runs."""
    parser = _parser("report", report, run=False)
    parser.add_argument("paths", nargs="+", metavar="DIR", help="run folders, or folders of them")
    parser.add_argument("--out", default="report.html", metavar="FILE", help="default: %(default)s")
    parser.add_argument(
        "--task",
        action="append",
        metavar="TABLE.KEY",
        help="a key whose values are tasks of their own, as env ids are; may be repeated",
    )
    parser.add_argument(
        "--files", metavar="DIR", help="a new folder, for the tables as CSV and the figures as PDF"
    )
    print(f"Wrote {printable(rl_train.report(**vars(parser.parse_args(argv))))}")


def export(argv: list[str]) -> None:
    """Write a run's policy for torch alone or as ONNX; a language model, as a folder."""
    parser = _parser("export", export)
    parser.add_argument(
        "--out", required=True, metavar="PATH", help="a .pt2 or .onnx file, or a folder"
    )
    parser.add_argument(
        "--transforms", action="store_true", help="include env.transforms, such as frame stacking"
    )
    options = _parse_with_set(parser, argv)
    with running_user_code(prints_to_stderr=False):
        path = rl_train.export(**options)
    print(f"Wrote {printable(path)}")
    if path.suffix == ".onnx":
        print(f"Use it as: onnxruntime.InferenceSession({str(path)!r}).run(None, inputs_by_name)")
    elif path.is_file():
        print(f"Use it as: torch.export.load({str(path)!r}).module()(observations)")
