"""The commands `train` and `eval`. They import torch only once their arguments have parsed."""

import argparse
import json
import shlex

import rl_train
from rl_train._toml import parse_assignment


def train(argv: list[str]) -> None:
    """Train from a recipe, and keep the run in a folder."""
    parser = argparse.ArgumentParser("rl-core train", description=train.__doc__)
    parser.add_argument("recipe", help="a TOML file, or a recipe from `rl-core list-plugins`")
    parser.add_argument(
        "--out", metavar="DIR", help="the run's folder (default: a new one in runs)"
    )
    parser.add_argument("--seed", type=int, metavar="N", help="replaces the recipe's seed")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="TABLE.KEY=VALUE",
        help="replaces a value of the recipe; may be repeated",
    )
    args = parser.parse_args(argv)
    overrides = dict(map(parse_assignment, args.set))
    run = rl_train.train(args.recipe, out=args.out, seed=args.seed, overrides=overrides)
    seconds, folder = run.metrics["seconds"], shlex.quote(str(run.directory))
    summary = f"Trained for {run.frames:,} frames in {seconds:.1f} s"
    if "return_mean" in run.metrics:
        summary += f"; the last episodes returned {run.metrics['return_mean']:.4g}"
    print(f"{summary}.\nThe run is in {run.directory}\nNext: rl-core eval {folder}")


def evaluate(argv: list[str]) -> None:
    """Play a run's policy with deterministic actions, and print its return."""
    parser = argparse.ArgumentParser(
        "rl-core eval", description=evaluate.__doc__, argument_default=argparse.SUPPRESS
    )
    parser.add_argument("run", metavar="DIR", help="a run's folder")
    parser.add_argument("--episodes", type=int, metavar="N", help="how many (default: 100)")
    parser.add_argument("--seed", type=int, metavar="N", help="picks the episodes (default: 0)")
    parser.add_argument(
        "--max-steps", type=int, metavar="N", help="cut longer episodes (default: 100000)"
    )
    parser.add_argument("--device", help="where to run the policy (default: cpu)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    options = vars(parser.parse_args(argv))
    as_json = options.pop("json", False)
    result = rl_train.evaluate(**options)
    if as_json:
        print(json.dumps(result))
        return
    for key, value in result.items():
        print(f"{key:{max(map(len, result))}}  {value:g}")
