"""The learning benchmark: recipes over seeds, and Stable-Baselines3 with the same settings."""

import collections
import contextlib
import functools
import itertools
import json
import math
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ProcessPoolExecutor, wait
from pathlib import Path
from typing import Any

import rl_core
from rl_bench._results.intervals import interval
from rl_bench._results.tables import Table

THRESHOLDS: dict[str, float | None] = {
    **dict.fromkeys(["cartpole-ppo", "cartpole-tensor-ppo", "cartpole-dqn"], 475),
    **dict.fromkeys(["cartpole-c51", "cartpole-sac", "cartpole-bc"], 475),
    **{f"pendulum-{x}": -200 for x in ("ppo", "sac", "td3", "ddpg", "redq")},
    **dict.fromkeys(["pendulum-cql", "pendulum-iql"], -300),
    **{f"vmas-navigation-{x}": 2.5 for x in ("mappo", "qmix", "maddpg", "masac")},
    "foraging-vdn": 0.35,  # one agent's share, of at most 0.5
    "minatar-dqn": 5,
    "minatar-pqn": 28,
    "point-maze-her": 0.9,
    **dict.fromkeys(["mpe-spread-ippo", "mpe-speaker-listener-mappo", "halfcheetah-ppo"]),
}
"""What runs by default, with the return that counts as solving it."""
_DATASETS = {"pendulum-cql": "pendulum-sac", "pendulum-iql": "pendulum-sac"}
_EXPERTS = {"cartpole-bc": "cartpole-ppo"}  # whose evaluation is recorded for it
_PEER_LOSSES = ("ppo-clip", "dqn", "sac", "td3", "ddpg")
WINDOW, EPISODES = 10, 100
_WARM_UP = 3  # batches with updates
_warm: set[str] = set()


class Progress:
    """Notes when the latest batches that hold `WINDOW` training episodes first reach a mean."""

    def __init__(self, threshold: float | None) -> None:
        self.threshold = threshold
        self.reached: dict[str, float] = {}
        self._batches: collections.deque[tuple[float, int]] = collections.deque(maxlen=WINDOW)

    def add(self, frames: int, seconds: float, mean: float, episodes: int) -> None:
        if not episodes or self.reached or self.threshold is None:
            return
        self._batches.appendleft((mean * episodes, episodes))
        total, count = 0.0, 0
        for returns, size in self._batches:
            if count < WINDOW:
                total, count = total + returns, count + size
        if count >= WINDOW and total / count >= self.threshold:
            self.reached = {"threshold_frames": frames, "threshold_seconds": seconds}


def learn(
    recipes: Sequence[str],
    *,
    seeds: int,
    threshold: float | None,
    frames: int | None,
    jobs: int,
    peers: bool,
) -> Iterator[dict[str, Any]]:
    """The result of each seed of each recipe. A dataset comes from the same seed's run."""
    wanted = list(dict.fromkeys(recipes or THRESHOLDS))
    for name in wanted:
        if not Path(name).expanduser().is_file():
            rl_core.load("recipe", name)
    offline = [name for name in wanted if name in _DATASETS]
    online = dict.fromkeys([*(x for x in wanted if x not in offline), *map(_DATASETS.get, offline)])
    with tempfile.TemporaryDirectory() as folder, mapper(jobs) as each:
        for names in (online, offline):
            tasks = [
                (name, seed, threshold, frames, peers and name in wanted, Path(folder))
                for name in names
                for seed in range(seeds)
            ]
            for count, result in enumerate(each(_one, tasks), 1):
                done = f"{result['recipe']}, seed {result['seed']}"
                print(f"[{count}/{len(tasks)}] {done}", file=sys.stderr, flush=True)
                if result["recipe"] in wanted:
                    yield result


@contextlib.contextmanager
def mapper(jobs: int) -> Iterator[Callable[..., Any]]:
    """A `map` that runs so many tasks at once, and gives each result as soon as it is there."""
    if jobs == 1:
        yield map
        return
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        yield functools.partial(_as_done, pool, jobs)


def _as_done(
    pool: Executor, jobs: int, function: Callable[[Any], Any], tasks: Iterable[Any]
) -> Iterator[Any]:
    """No task waits in the pool, which would begin it even after Ctrl-C.

    Once one has failed, those under way still give their results.
    """
    waiting, failure = iter(tasks), None
    running: set[Future[Any]] = set()
    while True:
        room = 0 if failure else jobs - len(running)
        running |= {pool.submit(function, task) for task in itertools.islice(waiting, room)}
        if not running:
            break
        done, running = wait(running, return_when=FIRST_COMPLETED)
        for future in done:
            if (error := future.exception()) is None:
                yield future.result()
            failure = failure or error
    if failure:
        raise failure


def _one(task: tuple[str, int, float | None, int | None, bool, Path]) -> dict[str, Any]:
    name, seed, threshold, frames, peers, folder = task
    threshold = THRESHOLDS.get(name) if threshold is None else threshold
    result: dict[str, Any] = {"recipe": name, "seed": seed, "threshold": threshold}
    changes: dict[str, Any] = {"threads": 1} | ({"frames": frames} if frames else {})
    out = Path(tempfile.mkdtemp(dir=folder))
    if name in _DATASETS.values():
        changes["saver.name"], out = "buffer", folder / f"{name}-{seed}"
    if name in _DATASETS:
        changes["learner.dataset"] = str(folder / f"{_DATASETS[name]}-{seed}")
    rl_train = rl_core.import_extra("rl_train", "./packages/train")
    try:
        if name in _EXPERTS:
            changes["learner.dataset"] = shown = str(folder / f"{name}-{seed}.safetensors")
            expert = rl_train.train(_EXPERTS[name], out=f"{out}-expert", seed=seed, quiet=True)
            rl_train.evaluate(expert, episodes=20, stochastic=True, record=shown)
        if name not in _warm:
            _warm.add(name)
            scratch = tempfile.mkdtemp(dir=folder)
            _warm_up(rl_train.Trainer(name, out=scratch, overrides=changes, quiet=True))
        run = rl_train.train(name, out=out, seed=seed, overrides=changes, quiet=True)
    except rl_core.NonFiniteError:  # leaving out a seed that diverged would flatter the mean
        raise
    except rl_core.UsageError as error:
        return result | {"note": str(error)}
    progress, evaluations = Progress(threshold), []
    for line in (out / "metrics.jsonl").read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        progress.add(row["frames"], row["seconds"], row.get("return_mean", 0), row["episodes"])
        if "eval/return_mean" in row:
            evaluations.append([row["frames"], row["seconds"], row["eval/return_mean"]])
    result["ours"] = progress.reached | {
        "env": str(run.recipe["env"].get("id", name)),
        "evaluations": evaluations,
        "frames": run.frames,
        "seconds": run.metrics["seconds"],
        "return": rl_train.evaluate(run, episodes=EPISODES)["return_mean"],
    }
    return result | (_peer(run.recipe | {"frames": run.frames}, threshold) if peers else {})


def _warm_up(trainer: Any) -> None:
    """Load or compile the kernels. A shorter run would not do, since it may stay eager."""
    left = _WARM_UP
    with trainer:
        while left and not trainer.done:
            left -= any(x for key, x in trainer.step().items() if key.endswith("updates"))


def _peer(recipe: Mapping[str, Any], threshold: float | None) -> dict[str, Any]:
    """It stops at the threshold, if there is one."""
    given = {key for key, value in recipe["env"].items() if value != []}
    plain = given <= {"name", "id", "num_envs"} and recipe["env"]["name"] == "gym"
    plain = plain and not recipe.keys() & {"schedule", "eval_env", "init_from"}
    if not plain or recipe["loss"]["name"] not in _PEER_LOSSES:
        return {}
    try:
        from rl_bench._harness import sb3
    except ImportError as error:
        return {"note": f"no peer: {error}"}
    import torch

    progress, start = Progress(threshold), 0.0
    last: dict[str, float] = {}

    def go_on(frames: int, returns: list[float]) -> bool:
        nonlocal start
        start = start if frames else time.perf_counter()
        last.update(frames=frames, seconds=time.perf_counter() - start)
        progress.add(frames, last["seconds"], statistics.fmean(returns or [0]), len(returns))
        return not progress.reached

    torch.set_num_threads(1)
    try:
        final = sb3.learn(recipe, go_on, EPISODES)
    except (AssertionError, KeyError, TypeError, ValueError) as error:
        return {"note": f"no peer: Stable-Baselines3 cannot take these settings ({error!r})"}
    return {"peer": progress.reached | last | ({} if final is None else {"return": final})}


def table(results: Sequence[Mapping[str, Any]]) -> Table:
    headings = ["Recipe", "Frames", "Seconds", "Return", "By seed", "Threshold"]
    out = Table([*headings, "Seconds to it", "SB3's", "SB3's return"], left={0, 4})
    for name in dict.fromkeys(result["recipe"] for result in results):
        seeds = sorted((x for x in results if x["recipe"] == name), key=lambda x: x["seed"])
        out.notes += dict.fromkeys(f"{name}: {x['note']}" for x in seeds if "note" in x)
        ours, theirs = ([x[side] for x in seeds if side in x] for side in ("ours", "peer"))
        if not ours:
            continue
        threshold, returns = seeds[0]["threshold"], [x["return"] for x in ours]
        whole = threshold is None and theirs
        out.rows.append(
            [
                name,
                f"{ours[0]['frames']:,}",
                number(statistics.median(x["seconds"] for x in ours)),
                spread(returns),
                ", ".join(map(number, returns)),
                "" if threshold is None else f"{threshold:g}",
                *("" if threshold is None else _time_to(side) for side in (ours, theirs)),
                spread([x["return"] for x in theirs]) if whole else "",
            ]
        )
    return out


def number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def spread(values: list[float]) -> str:
    mean, half = interval(values)
    return number(mean) + (f" ± {number(half)}" if values[1:] else "")


def _time_to(runs: list[Mapping[str, float]]) -> str:
    """The median, in which a seed that never gets there counts as the slowest."""
    if not runs:
        return ""
    times = [run.get("threshold_seconds", math.inf) for run in runs]
    median, count = statistics.median(times), sum(map(math.isfinite, times))
    text = number(median) if math.isfinite(median) else "never"
    return text + (f" ({count} of {len(runs)} seeds)" if count < len(runs) else "")
