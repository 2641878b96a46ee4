"""The three interfaces of batched simulators, each brought to one form."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv

from rl_core import Options, UsageError
from rl_envs._gym import infos, outcomes
from rl_envs._gym.autoreset import declared_mode, final_in, observed_mode
from rl_envs._gym.spaces import unbatched


class Outcome(NamedTuple):
    """One step, in the simulator's own tensors or arrays."""

    observation: Any
    reward: Any
    terminated: Any
    truncated: Any
    info: Mapping[str, Any]
    final: Any
    """The last observations of the episodes that ended, as a batch or row by row; or None."""


def layers(simulator: Any) -> Iterator[Any]:
    """The simulator, and all that it wraps, from the outside in."""
    while simulator is not None:
        yield simulator
        own = getattr(simulator, "__dict__", {})
        inner = (own.get(name) for name in ("venv", "env", "_env"))
        simulator = next((x for x in inner if hasattr(x, "step")), None)


def find(simulator: Any, name: str) -> Any:
    """The outermost attribute of that name, or None."""
    return next((getattr(x, name) for x in layers(simulator) if hasattr(x, name)), None)


class GymStyle:
    """Isaac Lab, mjlab, ManiSkill and EnvPool: `reset`, and a `step` of five values."""

    def __init__(self, simulator: Any, *, seeded: bool) -> None:
        self.simulator, self._seeded = simulator, seeded
        mode = self._mode()
        self.resets_in_next_step = mode is AutoresetMode.NEXT_STEP
        config = find(simulator, "cfg")
        self._time_outs_end_task = getattr(config, "is_finite_horizon", False)
        if mode is AutoresetMode.DISABLED or not getattr(config, "auto_reset", True):
            raise UsageError(
                "a batched simulator must restart its rows, and this one is set not to"
            )

    def _mode(self) -> AutoresetMode | None:
        metadata = find(self.simulator, "metadata") or {}
        mode = declared_mode(find(self.simulator, "autoreset_mode"), metadata)
        is_in_doubt = not mode and metadata is VectorEnv.metadata and "autoreset_mode" in metadata
        return observed_mode(self.simulator) if is_in_doubt else mode

    def observation_space(self) -> Any:
        """One row's space. Only the outermost layer is asked, since a wrapper may change it."""
        return getattr(self.simulator, "single_observation_space", None)

    def action_space(self) -> Any:
        return find(self.simulator, "single_action_space")

    def reset(self, seed: int | None) -> tuple[Any, Mapping[str, Any]]:
        options = Options(self.simulator.reset)
        if seed is None or not (options.open or "seed" in options):
            self._seed(seed)
            return outcomes.reset_result(self.simulator.reset())
        with warnings.catch_warnings():
            if self._seeded:
                warnings.filterwarnings("ignore", "EnvPool seeds are fixed")
            return outcomes.reset_result(self.simulator.reset(seed=seed))

    def step(self, action: Any) -> Outcome:
        observation, reward, terminated, truncated, info = outcomes.step(self.simulator, action)
        if self._time_outs_end_task:
            terminated = torch.as_tensor(terminated).logical_or(torch.as_tensor(truncated))
        return Outcome(observation, reward, terminated, truncated, info, final_in(info))

    def end_episodes(self, idle: Callable[[], Any]) -> None:
        """Do what must come before `reset`. `idle` gives a batch of actions that are zero."""

    def _seed(self, seed: int | None) -> None:
        if seed is not None and callable(method := find(self.simulator, "seed")):
            method(seed)


class RslRlStyle(GymStyle):
    """rsl_rl's `VecEnv`: `get_observations`, and a `step` of four values with `time_outs`."""

    _stepped = False

    def reset(self, seed: int | None) -> tuple[Any, Mapping[str, Any]]:
        self._seed(seed)
        if hasattr(self.simulator, "reset"):
            self.simulator.reset()
        observation = self.simulator.get_observations()
        if isinstance(observation, tuple):
            raise UsageError("get_observations must return its groups alone, as from rsl_rl 3 on")
        return observation, {"log": _log_in(find(self.simulator, "extras"))}

    def step(self, action: Any) -> Outcome:
        self._stepped, result = True, self.simulator.step(action)
        if len(result) != 4:
            raise UsageError(
                "a simulator with get_observations and num_actions must step as from rsl_rl 3 on, "
                "and return (observations, rewards, dones, extras)"
            )
        observation, reward, done, extras = result
        done = torch.as_tensor(done).flatten() != 0
        timed_out = torch.as_tensor(extras.get("time_outs", False), device=done.device).flatten()
        truncated = done & (timed_out != 0)
        info = {**extras, "log": _log_in(extras)}
        return Outcome(observation, reward, done & ~truncated, truncated, info, final_in(extras))

    def end_episodes(self, idle: Callable[[], Any]) -> None:
        """Make every episode time out, since this interface has no reset."""
        ages = torch.as_tensor(getattr(self.simulator, "episode_length_buf", 0))
        if hasattr(self.simulator, "reset") or not (self._stepped or ages.any()):
            return
        with contextlib.suppress(AttributeError):
            self.simulator.episode_length_buf[:] = self.simulator.max_episode_length
            outcome = self.step(idle())
            if (outcome.terminated | outcome.truncated).all():
                return
        raise UsageError(
            "the simulator has no reset(), and does not end its episodes when episode_length_buf "
            "is set to max_episode_length; give it one or the other"
        )


def _log_in(extras: object) -> Any:
    return extras.get("episode", extras.get("log")) if isinstance(extras, Mapping) else None


class StableBaselinesStyle(GymStyle):
    """Stable-Baselines3's `VecEnv`: a `step` of four values, with an info for each row."""

    def _mode(self) -> AutoresetMode:
        return AutoresetMode.SAME_STEP  # its metadata is that of its first copy

    def observation_space(self) -> Any:
        return self.simulator.observation_space

    def action_space(self) -> Any:
        return self.simulator.action_space

    def reset(self, seed: int | None) -> tuple[Any, Mapping[str, Any]]:
        self._seed(seed)
        observation = self.simulator.reset()
        return observation, next(iter(find(self.simulator, "reset_infos") or [{}]))

    def step(self, action: Any) -> Outcome:
        observation, reward, done, rows = self.simulator.step(action)
        truncated = done & np.array([row.get("TimeLimit.truncated", False) for row in rows], bool)
        final = unbatched([*map(final_in, rows)])
        info = {infos.UNMERGED: rows}
        return Outcome(observation, reward, done & ~truncated, truncated, info, final)


def interface_of(simulator: Any, *, seeded: bool) -> GymStyle:
    """The interface that the simulator has. `seeded` says whether it was made with a seed."""
    if hasattr(simulator, "step_wait") and not hasattr(simulator, "single_action_space"):
        return StableBaselinesStyle(simulator, seeded=seeded)
    has_groups = hasattr(simulator, "get_observations")
    if has_groups and (hasattr(simulator, "num_actions") or not hasattr(simulator, "reset")):
        return RslRlStyle(simulator, seeded=seeded)
    if not (hasattr(simulator, "reset") and hasattr(simulator, "step")):
        raise UsageError(
            f"{type(simulator).__name__} is not a batched simulator: it needs a step, and a reset "
            "or get_observations"
        )
    return GymStyle(simulator, seeded=seeded)
