"""Measuring a policy."""

import contextlib
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from annotated_types import Interval
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, set_interaction_type

import rl_core
from rl_core import Composite, Env, UsageError, checked, optional
from rl_core.batch import to_device
from rl_train._collect.collector import act
from rl_train._collect.infos import FinalInfos
from rl_train._collect.returns import agent_rewards, frame_mask, summarise
from rl_train._deploy.trained import trained
from rl_train._deploy.video import recording
from rl_train._recipe.build import Builder
from rl_train._runs.randomness import derive_seed, own_randomness, seed_globals
from rl_train._runs.run_folder import RunPath

log = logging.getLogger("rl_train")
EPISODES, MAX_ENVS, MAX_STEPS = 100, 25, 100_000


@checked
def evaluate(
    run: RunPath,
    *,
    episodes: Annotated[int, Interval(ge=1, le=10**6)] | None = None,
    samples: Annotated[int, Interval(ge=1, le=4096)] | None = None,
    stochastic: bool = False,
    seed: Annotated[int, Interval(ge=0, lt=2**63)] = 0,
    checkpoint: str | int = "last",
    max_steps: Annotated[int, Interval(ge=1, le=10**9)] = MAX_STEPS,
    video: RunPath | None = None,
    device: str = "cpu",
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, float]:
    """Play a run's policy in its `eval_env`, on episodes that training did not see.

    Returns `return_mean`, `return_std`, `episodes`, `length_mean`, and `info/KEY` for `info_keys`.

    Args:
        run: A run's folder, or what `train` returned.
        episodes: How many to play; by default 100, or each of a language model's prompts once.
        samples: For a language model, sample so many completions of each prompt, and add `pass@k`.
        stochastic: Sample the actions, as in training, in place of taking the likeliest.
        seed: Picks the episodes.
        checkpoint: "last", "best", or the frames at which one was taken.
        max_steps: Cut an episode that is still going after this many steps, with a warning.
        video: Also film one episode into this `.mp4` or `.gif` file.
        device: Where to run the policy.
        overrides: Options of the env to play in, such as `{"env.level": 3}`, or the module's
            options for sampling. Also the objects that the folder could not record.
    """
    with trained(run, checkpoint, device, overrides, evaluating=True) as builder:
        options: dict[str, Any] = {"seed": seed, "max_steps": max_steps, "stochastic": stochastic}
        if video is not None:
            _film(builder, Path(video).expanduser(), options)
        evaluator = Evaluator(builder, episodes=episodes, samples=samples, **options)
        with contextlib.closing(evaluator):
            return evaluator()


class Evaluator:
    """Plays the same episodes at each call, in an env of its own, and disturbs nothing."""

    def __init__(
        self,
        builder: Builder,
        *,
        episodes: int | None,
        seed: int,
        samples: int | None = None,
        max_steps: int = MAX_STEPS,
        stochastic: bool = False,
        **changes: dict[str, Any],
    ) -> None:
        self.module, self.device = builder["module"], builder.device
        self.episodes, self.max_steps = episodes or EPISODES, max_steps
        self._asked = {"episodes": episodes, "samples": samples, "max_steps": max_steps}
        self.seed = derive_seed(seed, "evaluation")
        self._acting = InteractionType.RANDOM if stochastic else InteractionType.DETERMINISTIC
        table = _table(builder)
        with own_randomness(self.device):
            rows = min(self.episodes, int(builder.plan.differences.get("num_envs", MAX_ENVS)))
            self.env: Any = builder.make(table, num_envs=rows, evaluation=True, **changes)
        self._infos = FinalInfos(self.env)
        if table != "env" and (fault := _misfit(self.module, builder["env"], self.env)):
            self.close()
            raise UsageError(f"the policy does not fit the env of evaluation: {fault}")

    def __call__(self, watch: Callable[[], object] = lambda: None) -> dict[str, float]:
        modes = {part: part.training for part in self.module.modules()}
        self.module.eval()
        try:
            with own_randomness(self.device), set_interaction_type(self._acting):
                seed_globals(self.seed)
                self.env.set_seed(self.seed)
                own = optional.Env(self.env).evaluate
                if own and (result := own(self.module, **self._asked)) is not None:
                    return dict(result)
                if self._asked["samples"]:
                    raise UsageError("samples are for pass@k, which needs the env 'prompts'")
                return self._play(watch)
        finally:
            for part, training in modes.items():
                part.training = training

    @torch.no_grad()
    def _play(self, watch: Callable[[], object]) -> dict[str, float]:
        """Play in rounds of one episode a row: taking the first to end would favour short ones."""
        env, finished, cut = self.env, [], 0
        rows = env.batch_size[0]
        for played in range(0, self.episodes, rows):
            going = np.arange(rows) < self.episodes - played
            sums = np.zeros((rows, len(env.groups) + 1))
            td: TensorDictBase = rl_core.reset(env)
            for _ in range(self.max_steps):
                watch()
                step, td = rl_core.step_and_maybe_reset(env, act(self.module, td, self.device))
                if not step["is_init"].is_cpu:
                    step = to_device(step, "cpu")
                rewards, sizes = agent_rewards(step, env.groups)
                sums[going, :-1] += rewards.numpy(force=True)[going]
                sums[going, -1] += frame_mask(step)[going]
                self._infos.add(step, going)
                going &= ~step["next", "done"].numpy(force=True)[:, 0]
                if not going.any():
                    break
            cut += going.sum()
            finished.append(sums[: self.episodes - played])
        if cut:
            log.warning(
                "%d of %d episodes were cut after %d steps", cut, self.episodes, self.max_steps
            )
        return summarise(np.concatenate(finished), env.groups, sizes) | self._infos.means()

    def close(self) -> None:
        self.env.close()


def _table(builder: Builder) -> str:
    return "eval_env" if "eval_env" in builder.plan.parts else "env"


def _misfit(module: Any, trained_in: Env, env: Env) -> str | None:
    """The first of the policy's inputs and actions whose form differs between the envs."""
    read = [(key,) if isinstance(key, str) else tuple(key) for key in module.in_keys]

    def forms(each: Env) -> dict[tuple[str, ...], str]:
        actions = each.action_spec
        inputs = each.observation_spec.leaves()
        specs: list[Any] = [(k, x) for k, x in inputs if any(k[: len(y)] == y for y in read)]
        specs += actions.leaves() if isinstance(actions, Composite) else [(("action",), actions)]
        return {
            key: f"of shape {list(x.shape[1:])}"
            + (f" with {np.asarray(x.n).tolist()} choices" if hasattr(x, "n") else "")
            for key, x in specs
        }

    before, now = forms(trained_in), forms(env)
    for key, form in before.items():
        if now.get(key) != form:
            return f"{'.'.join(key)!r} was {form} in training, and is {now.get(key, 'missing')}"
    return None


def _film(builder: Builder, path: Path, options: Mapping[str, Any]) -> None:
    part = builder.plan.parts[_table(builder)]
    if optional.Env(part.target).render is None:
        raise UsageError(f"the env {part.label!r} has no render method, so it cannot be filmed")
    changes: dict[str, Any] = {"render_mode": "rgb_array"} if "render_mode" in part.options else {}
    evaluator = Evaluator(builder, episodes=1, **options, **changes)
    env = evaluator.env
    with contextlib.closing(evaluator), recording(path, optional.Env(env).render_fps) as add:
        evaluator(lambda: add(env.render()))
