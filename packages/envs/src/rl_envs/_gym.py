"""A Gymnasium env or vector env, behind the env protocol."""

import pickle
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.utils import EzPickle
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate
from tensordict import TensorDict, TensorDictBase

from rl_core import Composite, Env, UsageError
from rl_envs._spaces import codec


class GymWrapper(Env):
    """Wraps a `gymnasium.Env` (batch size `[]`) or a `VectorEnv` (batch size `[num_envs]`).

    Floats become float32, and choices count from 0. Continuous actions are clipped to the space
    on their way in, and stay as they were in the TensorDict. In each of Gymnasium's autoreset
    modes, `next.observation` at an episode's end is the true last one:

    - next-step: the env declares `autoreset`, and the step after an ending has `mask` false.
    - same-step: the row has already restarted, and a partial reset returns its new observation.
    - disabled: a partial reset restarts the marked rows.
    """

    def __init__(self, env: gymnasium.Env[Any, Any] | VectorEnv[Any, Any, Any]) -> None:
        if isinstance(env, VectorEnv):
            self.gym_env, self.batch_size = env, torch.Size([env.num_envs])
        else:
            self.gym_env = SyncVectorEnv([lambda: env], False, "same", AutoresetMode.DISABLED)
            self.batch_size = torch.Size()
        self._mode = AutoresetMode(self.gym_env.metadata.get("autoreset_mode", "NextStep"))
        self.autoreset = self._mode is AutoresetMode.NEXT_STEP
        self._observations = codec(self.gym_env.single_observation_space, self.batch_size)
        self._actions = codec(self.gym_env.single_action_space, self.batch_size)
        self.observation_spec = Composite(
            observation=self._observations.spec, shape=self.batch_size
        )
        self.action_spec = self._actions.spec
        if isinstance(self.action_spec, Composite):
            self.action_spec = Composite(action=self.action_spec, shape=self.batch_size)
        self.render_fps = self.gym_env.metadata.get("render_fps") or 30
        self._column = (*self.batch_size, 1)
        self._seed: int | None = None
        self._ended = np.zeros(self.gym_env.num_envs, bool)
        self._latest: Any = None

    def set_seed(self, seed: int) -> None:
        self._seed = seed

    def reset(self, td: TensorDictBase | None = None) -> TensorDictBase:
        marked = None
        if td is not None and "_reset" in td and self._latest is not None:
            marked = td["_reset"].numpy(force=True).reshape(-1)
        if marked is None:
            self._latest, _ = self.gym_env.reset(seed=self._seed)
            self._seed = None
            self._ended = np.zeros_like(self._ended)
        else:
            self._restart(marked)
        return TensorDict(
            {"observation": self._observations.to_torch(self._latest)}, self.batch_size
        )

    def _restart(self, marked: Any) -> None:
        pending = marked & ~self._ended if self._mode is AutoresetMode.SAME_STEP else marked.copy()
        if pending.all():
            self._latest, _ = self.gym_env.reset()
        elif pending.any():
            # An env's own vector form may ignore `reset_mask` and silently restart every row.
            stock = type(self.gym_env.unwrapped).__module__.startswith("gymnasium.vector")
            if not stock and self._mode is not AutoresetMode.DISABLED:
                raise UsageError(
                    f"{self.gym_env} restarts its own rows and cannot reset only some of them; "
                    "make it with vectorization_mode='sync'"
                )
            self._latest, _ = self.gym_env.reset(options={"reset_mask": pending})
        self._ended = self._ended & ~marked

    def step(self, td: TensorDictBase) -> TensorDictBase:
        observation, outcome = self._step(td["action"])
        following = {key: torch.from_numpy(value) for key, value in outcome.items()}
        if self.autoreset:
            td.set("mask", following.pop("mask"))
        following["observation"] = self._observations.to_torch(observation)
        return td.set("next", TensorDict(following, self.batch_size))

    def array_step(self, action: Any) -> tuple[dict[str, Any], Any]:
        """`step_and_maybe_reset` on arrays, for an env whose observation is in one part."""
        observation, outcome = self._step(action)
        outcome["observation"] = observation = self._observations.to_array(observation)
        if not self.autoreset and np.count_nonzero(self._ended):
            self._restart(self._ended)
            observation = self._observations.to_array(self._latest)
        return outcome, observation

    def _step(self, action: Any) -> tuple[Any, dict[str, Any]]:
        if self._latest is None:
            raise UsageError("reset the env before its first step")
        column, outcome = self._column, {}
        if self.autoreset:
            outcome["mask"] = ~self._ended.reshape(column)
        elif self._mode is AutoresetMode.DISABLED and np.count_nonzero(self._ended):
            raise UsageError("an episode has ended; reset its row before the next step")
        self._latest, reward, terminated, truncated, info = self.gym_env.step(
            self._actions.to_gym(action)
        )
        self._ended = np.logical_or(terminated, truncated)
        outcome["reward"] = np.array(reward, np.float32).reshape(column)
        for key, flag in (
            ("terminated", terminated),
            ("truncated", truncated),
            ("done", self._ended),
        ):
            outcome[key] = np.array(flag, bool).reshape(column)
        if self._mode is AutoresetMode.SAME_STEP and self._ended.any():
            return self._with_final(info["final_obs"]), outcome
        return self._latest, outcome

    def _with_final(self, final: Any) -> Any:
        """The latest observations, with the last of the old episode in each row that ended."""
        env = self.gym_env
        rows = list(iterate(env.observation_space, self._latest))
        if not (isinstance(final, np.ndarray) and final.dtype == object):
            final = list(iterate(env.observation_space, final))  # batched like the observations
        for index in np.flatnonzero(self._ended):
            rows[index] = final[index]
        space = env.single_observation_space
        out: Any = create_empty_array(space, env.num_envs)
        return concatenate(space, rows, out)

    def render(self) -> Any:
        """An image of the first row, if the env was made with `render_mode="rgb_array"`."""
        try:
            images = self.gym_env.render()
        except (gymnasium.error.Error, NotImplementedError) as error:
            raise UsageError(f"the env cannot render: {error}") from error
        return images[0] if images else None

    def state_dict(self) -> dict[str, Any]:
        """The simulator, pickled; empty where that would fail or lose its state."""
        vector: Any = self.gym_env.unwrapped
        # EzPickle keeps only the constructor's arguments, and would restart without a word.
        lossy = (EzPickle, AsyncVectorEnv)
        if any(isinstance(env.unwrapped, lossy) for env in getattr(vector, "envs", [vector])):
            return {}
        makers = vars(vector).pop("env_fns", None)  # closures, and no longer needed
        try:
            return {"pickle": pickle.dumps((self.gym_env, self._latest, self._ended, self._seed))}
        except Exception:  # whatever the user's env holds may refuse in its own way
            return {}
        finally:
            if makers is not None:
                vector.env_fns = makers

    def load_state_dict(self, state: dict[str, Any]) -> None:
        loaded = pickle.loads(state["pickle"])
        self.close()
        self.gym_env, self._latest, self._ended, self._seed = loaded

    def close(self) -> None:
        self.gym_env.close()
