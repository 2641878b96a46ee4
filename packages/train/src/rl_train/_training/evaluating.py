"""Evaluation during training."""

import contextlib
import copy

from rl_core import UsageError, optional
from rl_train._collect.returns import Returns
from rl_train._deploy.evaluate import Evaluator
from rl_train._processes.randomness import derive_seed, seed_envs
from rl_train._recipe.build import Builder
from rl_train._runs.env_statistics import EnvStatistics


def refuse_second_simulator(builder: Builder) -> None:
    """A recipe that would make another instance of an env that allows only one."""
    plan, env = builder.plan, builder.plan.parts["env"]
    if not optional.Env(env.target).exclusive:
        return
    collector = plan.parts["collector"]
    evaluates = plan.settings.eval_frames is not None
    seconds = {
        "env.num_workers": env.arrangement.get("num_workers"),
        f"the collector {collector.label!r}": "make_env" in collector.needs,
        "[eval_env] together with eval_frames": evaluates and "eval_env" in plan.parts,
    }
    for cause in (cause for cause, given in seconds.items() if given):
        raise UsageError(f"the env {env.label!r} has only one simulator, so it cannot take {cause}")
    if evaluates and optional.Collector(collector.target).reset is None:
        raise UsageError(
            f"evaluation shares the one simulator of the env {env.label!r}, so the collector "
            f"{collector.label!r} needs a method reset(), which starts new episodes"
        )


def periodic_evaluator(
    stack: contextlib.ExitStack, builder: Builder, statistics: EnvStatistics
) -> Evaluator | None:
    settings = builder.plan.settings
    shared = optional.Env(builder.plan.parts["env"].target).exclusive
    for_later = not shared and (settings.eval_opponent or "eval_env" in builder.plan.parts)
    if not (settings.eval_frames or for_later):
        return None
    # Not the episodes of `evaluate`, which would flatter the checkpoint that these pick as best.
    seed = derive_seed(settings.seed, "periodic evaluation")
    episodes, compile = settings.eval_episodes, builder.compiles
    evaluator = Evaluator(
        builder, statistics.read, episodes=episodes, seed=seed, compile=compile, shared=shared
    )
    if settings.eval_frames is None:  # it was made only to show a mistake now
        evaluator.close()
        return None
    return stack.enter_context(contextlib.closing(evaluator))


def evaluate_between_batches(
    evaluator: Evaluator | None, builder: Builder, returns: Returns, frames: int
) -> dict[str, float]:
    """A shared simulator then gets its state back. If it cannot save that, it starts afresh."""
    if evaluator is None:
        return {}
    evaluator.score_as(returns.carried())
    if not evaluator.shared:
        return evaluator()
    state = copy.deepcopy(optional.Env(builder["env"]).state_dict())
    scores = evaluator()
    if state:
        builder["env"].load_state_dict(state)
    else:
        seed_envs(builder.built, builder.plan.settings.seed, f"env after {frames}")
        builder["collector"].reset()
        returns.clear()
    return scores
