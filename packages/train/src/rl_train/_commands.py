"""The commands. They import torch only once their arguments have parsed."""

from __future__ import annotations

import argparse
import json
import os
import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING

import rl_train
from rl_core import printable, running_user_code
from rl_train._recipe.files import parse_assignment

if TYPE_CHECKING:
    from rl_core import Run


def _parser(
    name: str, command: Callable[..., None], *, run: bool = True
) -> argparse.ArgumentParser:
    """Options that are not given are left out, so the Python function's defaults hold."""
    parser = argparse.ArgumentParser(
        f"rl-core {name}", description=command.__doc__, argument_default=argparse.SUPPRESS
    )
    if run:
        parser.add_argument("run", metavar="DIR", help="a run's folder")
    if name in ("eval", "export"):
        parser.add_argument("--checkpoint", help="last (the default), best, or a number of frames")
    return parser


def train(argv: list[str]) -> None:
    """Train from a recipe, and keep the run in a folder."""
    parser = _parser("train", train, run=False)
    parser.add_argument("recipe", help="a TOML file, or a recipe from `rl-core list-plugins`")
    parser.add_argument(
        "--out", metavar="DIR", help="the run's folder (default: a new one in runs)"
    )
    parser.add_argument("--seed", type=int, metavar="N", help="replaces the recipe's seed")
    _train("train", parser, argv)


def resume(argv: list[str]) -> None:
    """Go on with a run from its last checkpoint. This unpickles it, so trust its source."""
    parser = _parser("resume", resume)
    parser.add_argument("--frames", type=int, metavar="N", help="a new total to train to")
    parser.add_argument("--device", help="replaces the recipe's device")
    _train("resume", parser, argv)


def _train(function: str, parser: argparse.ArgumentParser, argv: list[str]) -> None:
    parser.add_argument(
        "--set",
        action="append",
        metavar="TABLE.KEY=VALUE",
        help="replaces a value of the recipe; may be repeated",
    )
    options = vars(parser.parse_args(argv))
    overrides = dict(map(parse_assignment, options.pop("set", [])))
    with running_user_code(prints_to_stderr=False):
        run = getattr(rl_train, function)(**options, overrides=overrides)
    _conclude(run)


def _conclude(run: Run) -> None:
    if "WORLD_SIZE" in os.environ and os.environ.get("RANK", "0") != "0":
        return
    folder = printable(shlex.quote(str(run.directory)))
    summary = f"Trained for {run.frames:,} frames in {run.metrics.get('seconds', 0):.1f} s"
    if "return_mean" in run.metrics:
        summary += f"; the last episodes returned {run.metrics['return_mean']:.4g}"
    print(f"{summary}.\nThe run is in {printable(run.directory)}\nNext:\n  rl-core eval {folder}")
    print(f"  rl-core report {folder} --out report.html")


def evaluate(argv: list[str]) -> None:
    """Play a run's policy with deterministic actions, and print its return."""
    parser = _parser("eval", evaluate)
    parser.add_argument(
        "--episodes", type=int, metavar="N", help="how many (default: 100, or each prompt once)"
    )
    parser.add_argument(
        "--samples", type=int, metavar="K", help="sample K completions of each prompt, for pass@k"
    )
    parser.add_argument("--seed", type=int, metavar="N", help="picks the episodes (default: 0)")
    parser.add_argument(
        "--max-steps", type=int, metavar="N", help="cut longer episodes (default: 100000)"
    )
    parser.add_argument("--video", metavar="FILE", help="film one episode into an .mp4 or .gif")
    parser.add_argument("--device", help="where to run the policy (default: cpu)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    options = vars(parser.parse_args(argv))
    as_json = options.pop("json", False)
    with running_user_code(prints_to_stderr=as_json):
        result = rl_train.evaluate(**options)
    if as_json:
        print(json.dumps(result))
        return
    for key, value in result.items():
        print(f"{printable(key):{max(map(len, result))}}  {value:g}")


def report(argv: list[str]) -> None:
    """Write one HTML page that compares runs."""
    parser = _parser("report", report, run=False)
    parser.add_argument("paths", nargs="+", metavar="DIR", help="run folders, or folders of them")
    parser.add_argument("--out", default="report.html", metavar="FILE", help="default: %(default)s")
    print(f"Wrote {printable(rl_train.report(**vars(parser.parse_args(argv))))}")


def export(argv: list[str]) -> None:
    """Write a run's policy to run with torch alone, or a language model's Hugging Face folder."""
    parser = _parser("export", export)
    parser.add_argument("--out", required=True, metavar="PATH", help="a .pt2 file, or a folder")
    options = vars(parser.parse_args(argv))
    with running_user_code(prints_to_stderr=False):
        path = rl_train.export(**options)
    print(f"Wrote {printable(path)}")
    if path.is_file():
        print(f"Use it as: torch.export.load({str(path)!r}).module()(observations)")
