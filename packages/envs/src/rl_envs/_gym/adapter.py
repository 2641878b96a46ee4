"""A Gymnasium env or vector env, behind the env protocol."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Dict, Tuple
from gymnasium.vector import AutoresetMode, VectorEnv
from numpy.typing import NDArray
from tensordict import TensorDict, TensorDictBase

from rl_core import Composite, Env, UsageError, checked
from rl_envs._gym import (
    action_masks,
    autoreset,
    copying,
    goals,
    infos,
    migrations,
    outcomes,
    simulators,
    statistics,
)
from rl_envs._gym.copies import Copies
from rl_envs._gym.spaces import codec, entry_of

_DISABLED, _SAME_STEP = AutoresetMode.DISABLED, AutoresetMode.SAME_STEP  # slow to look up
_MASKED_OBSERVATION = {"observation", "action_mask"}


class GymWrapper(Env):
    """Wraps a `gymnasium.Env` (batch size `[]`) or a `VectorEnv` (batch size `[num_envs]`).

    Floats become float32 and choices count from 0; data that would change in any other way is
    refused. Continuous actions are clipped to the space on their way in, and stay as they were in
    the TensorDict. In each of Gymnasium's autoreset modes, `next.observation` at an episode's end
    is the true last one:

    - next-step: the env declares `autoreset`, and the step after an ending has `mask` false.
    - same-step: the row has already restarted, and a partial reset returns its new observation.
    - disabled: a partial reset restarts the marked rows.

    A vector env that declares no mode is played at random until an episode ends, to see which.

    Args:
        env: The env.
        action_mask: Whether to give an `action_mask`. By default, if the env has that key in its
            info or its Dict observation, or has a method `action_masks()`.
        info_keys: Numbers in `info` to log and to carry under `next.info`, such as "is_success"
            or "reward_*".
    """

    _clips_rewards = False

    @checked
    def __init__(
        self,
        env: gymnasium.Env[Any, Any] | VectorEnv[Any, Any, Any],
        *,
        action_mask: bool | None = None,
        info_keys: Sequence[str] = (),
    ) -> None:
        batched = isinstance(env, VectorEnv)
        self.gym_env = vector = env if isinstance(env, VectorEnv) else Copies([env])
        self.batch_size = torch.Size([vector.num_envs] if batched else [])
        info_keys = infos.matching_keys(info_keys, env)
        # The entries of `info` that only `compute_reward` asks for.
        self._keys_of_goals = [x for x in goals.info_keys(vector) if x not in info_keys]
        self.info_keys: Sequence[str] = (*info_keys, *self._keys_of_goals)
        own_mode = getattr(vector.unwrapped, "autoreset_mode", None)
        declared = autoreset.declared_mode(own_mode, vector.metadata)
        self._mode = declared or autoreset.observed_mode(vector)
        self.autoreset = self._mode is AutoresetMode.NEXT_STEP
        self._mode_is_a_guess = self.autoreset and not declared
        if self._mode is _SAME_STEP:
            autoreset.protect_final_observations(vector)
        self._keeps_raw_rewards = simulators.keep_raw_rewards(vector)
        self._read_spaces(action_mask)
        masks = {"action_mask": self._masks.spec} if self._masks else {}
        self.observation_spec = Composite(
            masks, observation=self._observations.spec, shape=self.batch_size
        )
        self.action_spec = self._actions.spec
        if isinstance(self.action_spec, Composite):
            self.action_spec = Composite(action=self.action_spec, shape=self.batch_size)
        self.render_fps = vector.metadata.get("render_fps") or 30
        self._column = (*self.batch_size, 1)
        self._seed: int | None = None
        self._ended = np.zeros(vector.num_envs, bool)
        self._latest: Any = None

    def _read_spaces(self, action_mask: bool | None) -> None:
        vector, batch = self.gym_env, self.batch_size
        space: Any = vector.single_observation_space
        actions = vector.single_action_space
        # The policy sees the mask of an action in parts, as well as keeping to it.
        leaves_observation = action_mask or not isinstance(actions, Dict | Tuple)
        self._watch_for_mask = by_default = action_mask is None
        if by_default:
            offered = (
                action_masks.in_observation(space)
                or action_masks.in_method(vector)
                or hasattr(vector.unwrapped, "action_masks")
                or self._has_mask_in_info()
            )
            action_mask = offered and action_masks.has_choices(actions)
            if offered and not action_mask:
                self._note_unused_mask()
        self._masks = None
        if action_mask:
            self._masks = action_masks.ActionMasks(vector, batch, seen=by_default)
        is_pair = action_masks.in_observation(space) and {*space} == _MASKED_OBSERVATION
        self._unwrap = bool(action_mask and leaves_observation and is_pair)
        self._observations = codec(space["observation"] if self._unwrap else space, batch)
        self._actions = codec(vector.single_action_space, batch)

    def _has_mask_in_info(self) -> bool:
        for copy in getattr(self.gym_env.unwrapped, "envs", ()):
            action_masks.keep_hidden_mask(copy)
        return action_masks.may_be_in_info(self.gym_env) and action_masks.in_info(self.gym_env)

    def _note_unused_mask(self) -> None:
        if self._watch_for_mask:
            action_masks.refuse_unkept_mask(self.gym_env.single_action_space)
        self._watch_for_mask = False

    def set_seed(self, seed: int) -> None:
        self._seed = seed

    def reset(self, td: TensorDictBase | None = None) -> TensorDictBase:
        if td is not None and "_reset" in td and self._latest is not None:
            marked = td["_reset"].numpy(force=True).reshape(-1)
            same_step = self._mode is _SAME_STEP
            self._restart(marked & ~self._ended if same_step else marked.copy(), None)
        else:
            self._restart(marked := np.ones(len(self._ended), bool), self._seed)
            self._seed = None
        self._ended = self._ended & ~marked
        observation = self._observations.to_torch(self._own(self._latest))
        entries: dict[Any, Any] = {"observation": observation}
        if self._masks:
            entries |= {key: torch.from_numpy(x) for key, x in self._masks.entries().items()}
        return TensorDict(entries, self.batch_size)

    def _restart(self, rows: NDArray[np.bool_], seed: int | None) -> None:
        count = np.count_nonzero(rows)
        if not count:
            return
        if count == len(rows):
            result = self.gym_env.reset(seed=seed)
        else:
            # An env's own vector form may ignore `reset_mask` and silently restart every row.
            is_stock = type(self.gym_env.unwrapped).__module__.startswith("gymnasium.vector")
            if self._mode is not _DISABLED and not is_stock:
                raise UsageError(
                    f"{self.gym_env} restarts its own rows and cannot reset only some of them; "
                    "make it with vectorization_mode='sync'"
                )
            result = self.gym_env.reset(options={"reset_mask": rows})
        self._latest, info = outcomes.reset_result(result)
        if self._masks:
            self._masks.update(self.gym_env, self._latest, info, rows)
        elif "action_mask" in info:
            self._note_unused_mask()

    def step(self, td: TensorDictBase) -> TensorDictBase:
        observation, outcome = self._step(td["action"])
        following = {key: torch.from_numpy(value) for key, value in outcome.items()}
        if self.autoreset:
            td.set("mask", following.pop("mask"))
        following["observation"] = self._observations.to_torch(observation)
        return td.set("next", TensorDict(following, self.batch_size))

    def array_step(self, action: NDArray[Any]) -> dict[str, Any]:
        """`step` on NumPy arrays, for an env whose observation and action are in one part."""
        observation, outcome = self._step(action)
        outcome["observation"] = self._observations.to_array(observation)
        return outcome

    def _step(self, action: NDArray[Any]) -> tuple[Any, dict[Any, Any]]:
        if self._latest is None:
            raise UsageError("reset the env before its first step")
        column = self._column
        outcome: dict[Any, Any] = {}
        if self.autoreset:
            outcome["mask"] = ~self._ended.reshape(column)
        elif self._mode is _DISABLED and 1 in self._ended.tobytes():  # faster than `any`
            raise UsageError("an episode has ended; reset its row before the next step")
        observation, reward, terminated, truncated, info = outcomes.step(
            self.gym_env, self._actions.to_gym(action)
        )
        self._latest = observation
        reward, terminated, truncated, done = outcomes.columns(
            reward, terminated, truncated, column
        )
        if self._mode_is_a_guess:
            autoreset.check_next_step(self.gym_env, info, reward.flatten()[self._ended])
        if self._keeps_raw_rewards:
            raw = infos.column(info, statistics.RAW_REWARD, done.size)
            outcome["raw_reward"] = np.nan_to_num(raw).reshape(column)  # a filler step has none
        if self._clips_rewards:
            outcome["raw_reward"], reward = reward, reward.clip(-1, 1)
        outcome["reward"] = reward
        outcome["terminated"] = terminated
        outcome["truncated"] = truncated
        outcome["done"] = done
        self._ended = done.flatten()
        for key in self.info_keys:
            read = infos.column_if_numbers if key in self._keys_of_goals else infos.column
            outcome["info", key] = read(info, key, done.size).reshape(column)
        restarted = self._mode is _SAME_STEP and self._ended.any()
        if self._masks:
            self._masks.update(self.gym_env, observation, info)
            # The mask of a row that has restarted is of its new episode.
            outcome |= self._masks.entries(unmasked=self._ended if restarted else None)
        elif "action_mask" in info:
            self._note_unused_mask()
        if restarted:
            observation = autoreset.with_final(self.gym_env, observation, info, self._ended)
        return self._own(observation), outcome

    def _own(self, observation: Any) -> Any:
        """The observation without its action mask, if the env gives the two as a pair."""
        return entry_of(observation, "observation") if self._unwrap else observation

    def set_attr(self, name: str, value: object) -> None:
        """Set an attribute in each copy, on the outermost wrapper that has it or on the env."""
        simulators.set_attr(self.gym_env, name, value)

    def env_method(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method in each copy, found as in `set_attr`. An env's vector form is one copy."""
        return simulators.env_method(self.gym_env, name, args, kwargs)

    def score_goals(self, steps: TensorDictBase) -> TensorDictBase:
        """What the first copy's `compute_reward` says, and its `compute_terminated` if any."""
        return goals.score(self.gym_env, steps)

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
        makers = vars(vector).pop("env_fns", None)  # closures, and no longer needed
        try:
            pickled = copying.pickled((self.gym_env, self._latest, self._ended, self._seed))
        except Exception:  # whatever the user's env holds may refuse in its own way
            return {}
        finally:
            if makers is not None:
                vector.env_fns = makers
        state: dict[str, Any] = {"pickle": pickled}
        state |= {"raw_rewards": self._keeps_raw_rewards, "keys_of_goals": self._keys_of_goals}
        return state | ({"masks": [x.tolist() for x in self._masks.allowed]} if self._masks else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = migrations.migrate(state)
        lacks_masks = self._masks and "masks" not in state
        if lacks_masks or state["keys_of_goals"] != self._keys_of_goals:
            raise ValueError("it lacks an action mask or an entry of info that is now read")
        if type(state["pickle"]) is not bytes:  # a runner lets only bytes of a trusted run get here
            raise ValueError("its simulator is not a pickle")
        loaded = migrations.unpickle_simulator(state["pickle"])
        self.close()
        self._keeps_raw_rewards = state["raw_rewards"]
        self.gym_env, self._latest, self._ended, self._seed = loaded
        if self._masks:
            self._masks.allowed = [np.array(x, bool) for x in state["masks"]]

    def close(self) -> None:
        self.gym_env.close()
