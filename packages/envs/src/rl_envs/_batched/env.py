"""A simulator that steps all its copies in one call, behind the env protocol."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar

import gymnasium
import numpy as np
import torch
from annotated_types import Interval
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

import rl_core
from rl_core import Composite, Env, Options, Spec, UsageError, checked, convert, optional
from rl_envs._batched.actions import action_space
from rl_envs._batched.interfaces import Outcome, find, interface_of, layers
from rl_envs._batched.log import Log
from rl_envs._gym import infos
from rl_envs._gym.spaces import OBSERVATION, codec, is_unbatched
from rl_envs._specs import FLAG, NUMBER, clipped_action, on_device, spec_of_rows

_AGES = ("episode_length_buf", "max_episode_length")
_MOST_TRIAL_STEPS, _MOST_TIME_OUTS = 1000, 20


class BatchedEnv(Env):
    """One stateful simulator that takes and returns batches. Other options go to its maker.

    It may be in the style of Isaac Lab, mjlab, ManiSkill or EnvPool, or a `VecEnv` of rsl_rl or of
    Stable-Baselines3. It restarts its own rows, and may reuse its buffers. Its data stays on its
    device. At a time-out with no final observation, the one before stands in for that.

    Args:
        id: A class or function that makes the simulator, or its name as `file.py:make`. It is
            called with `num_envs`, and with those of `seed`, `device`, `render_mode`,
            `num_actions` and `clip_actions` that it names. From Python, also the simulator itself.
        num_envs: How many copies it steps.
        num_actions: How many continuous actions it takes, if it does not say so itself.
        clip_actions: Keep each of those within this distance of 0. SAC and TD3 need such bounds.
        info_keys: Numbers in `info`, one for each row, to log and to carry under `next.info`, such
            as "success" or "reward_*". What is under `info["log"]` is logged in any case.
        init_at_random_ep_len: Start training with a random `episode_length_buf`, as rsl_rl can, so
            that the rows do not all time out together.
        render_mode: "rgb_array" asks its maker for a simulator that renders.
    """

    exclusive = True
    # By Isaac Lab's and rsl_rl's names, these groups hold what a real robot cannot sense. Their
    # bounds on actions, such as 100, are a safeguard and no range to explore.
    recipe_fallbacks: ClassVar[Mapping[str, Any]] = {
        "module": {
            "actor_keys": ("!critic*", "!privileged*", "!teacher*"),
            "distribution": "normal",
        }
    }

    @checked
    def __init__(
        self,
        id: str | Callable[..., Any] | object,
        *,
        num_envs: Annotated[int, Interval(ge=1, le=2**20)] = 8,
        num_actions: Annotated[int, Interval(ge=1, le=2**16)] | None = None,
        clip_actions: Annotated[float, Interval(gt=0)] | None = None,
        info_keys: Sequence[str] = (),
        init_at_random_ep_len: bool = False,
        render_mode: str | None = None,
        device: torch.device | str = "cpu",
        seed: int = 0,
        rank: int = 0,
        evaluation: bool = False,
        **options: Any,
    ) -> None:
        own_seed = int(np.random.SeedSequence([seed, rank, evaluation]).generate_state(1)[0] >> 2)
        offered = {"seed": own_seed, "device": str(device), "render_mode": render_mode}
        offered |= {"num_actions": num_actions, "clip_actions": clip_actions}
        self.simulator, given = _make(id, num_envs, options, offered)
        self._borrowed = self.simulator is id
        try:
            self._rows = rows = int(find(self.simulator, "num_envs") or num_envs)
            if rows != num_envs and not (evaluation or self._borrowed):
                raise UsageError(f"the simulator has {rows} copies, but num_envs is {num_envs}")
            self.batch_size = torch.Size([rows])
            self._interface = interface_of(self.simulator, seeded="seed" in given)
            self.autoreset = self._interface.resets_in_next_step
            first, info = self._interface.reset(None)
            _refuse_unkept(self.simulator, first, info)
            self._actions = codec(
                action_space(self._interface, rows, num_actions, clip_actions), self.batch_size
            )
            self._read_specs(first)
            self.info_keys = self._match(info_keys)
            self._staggers = init_at_random_ep_len and not evaluation
            if self._staggers and any(find(self.simulator, name) is None for name in _AGES):
                raise UsageError(f"init_at_random_ep_len needs the simulator's {_AGES}")
        except BaseException:
            self.close()
            raise
        self.render_fps = (find(self.simulator, "metadata") or {}).get("render_fps") or 30
        self._log = Log()
        self._time_outs_in_a_row = -math.inf  # counted from the first step that is no time-out
        self._seed: int | None = None
        self._latest: Any = None  # the observation from which each row goes on

    def _read_specs(self, first: Any) -> None:
        leaf = first
        while isinstance(leaf, Mapping | tuple) and len(leaf):
            leaf = leaf[0] if isinstance(leaf, tuple) else next(iter(leaf.values()))
        self._takes_tensors = isinstance(leaf, Tensor)
        self.device = leaf.device if self._takes_tensors else torch.device("cpu")
        if isinstance(space := self._interface.observation_space(), gymnasium.Space):
            described = codec(space, self.batch_size)
            self._row, self._start = described.row_spec, described.start
        else:
            self._row, self._start = spec_of_rows(first, self._rows, OBSERVATION), None
        self._observe(first)
        observed = on_device(self._row, self.device).batched(self._rows)
        self.observation_spec = Composite(observation=observed, shape=self.batch_size)
        self.action_spec = self._action = on_device(self._actions.spec, self.device)
        if isinstance(self.action_spec, Composite):
            self.action_spec = Composite(action=self.action_spec, shape=self.batch_size)

    def _match(self, keys: Sequence[str]) -> tuple[str, ...]:
        """`keys`, with their wildcards matched in steps of zero actions until an episode ends."""

        def trial() -> Iterator[Mapping[str, Any]]:
            for _ in range(_MOST_TRIAL_STEPS):
                outcome = self._interface.step(self._idle())
                info = outcome.info
                yield from info.get(infos.UNMERGED, [{**info, **info.get("final_info", {})}])
                if self._flags(outcome)["done"].any():
                    return

        by_row = hasattr(self.simulator, "reset_infos")
        return convert.match_info_keys(keys, trial(), 1 if by_row else self._rows)

    def set_seed(self, seed: int) -> None:
        self._seed = seed

    def reset(self, td: TensorDictBase | None = None) -> TensorDictBase:
        if td is None or "_reset" not in td or self._latest is None:
            self._interface.end_episodes(self._idle)
            first, info = self._interface.reset(self._seed)
            self._latest, self._seed = self._observe(first), None
            self._log.note(info.get("log"))  # which tells of episodes that were cut, or of none
            if self._staggers:
                self._stagger()
            self._done = torch.zeros(self._rows, 1, dtype=torch.bool, device=self.device)
        elif td["_reset"] is not self._done and (td["_reset"] & ~self._done).any():
            raise UsageError("a batched simulator restarts a row only when its episode ends")
        return TensorDict(observation=self._latest, batch_size=self.batch_size)

    def step(self, td: TensorDictBase) -> TensorDictBase:
        if self._latest is None:
            raise UsageError("reset the env before its first step")
        outcome = self._interface.step(self._for_simulator(td["action"]))
        following: dict[Any, Any] = self._flags(outcome)
        following["reward"] = self._column(outcome.reward, NUMBER, "reward")
        before, self._latest = self._latest, self._observe(outcome.observation)
        following["observation"] = self._latest
        any_ended = not self.autoreset and bool(following["done"].any())
        if self.autoreset:
            td.set("mask", ~self._done)
        elif any_ended:
            ended = following["done"].squeeze(-1)
            following["observation"] = self._with_final(outcome, before, ended)
            self._check_restarts(following["truncated"])
        else:
            self._time_outs_in_a_row = 0
        self._done = following["done"]
        for key in self.info_keys:
            column = infos.column(outcome.info, key, self._rows)
            following["info", key] = torch.from_numpy(column).to(self.device)
        self._log.add(outcome.info.get("log"), ended=any_ended)
        return td.set("next", TensorDict(following, self.batch_size))

    def _stagger(self) -> None:
        """Give the episodes random ages. It does so once, as later resets may be for evaluation."""
        ages, limit = (find(self.simulator, name) for name in _AGES)
        ages[:] = (torch.rand(self._rows, device=ages.device) * limit).long()
        self._staggers = False

    def _idle(self) -> Any:
        return self._for_simulator(self._action.zero())

    def _for_simulator(self, action: Any) -> Any:
        """A copy of the action in the simulator's form, since it may keep that or write into it."""
        if not self._takes_tensors:
            return self._actions.to_gym(action)
        return _in_tensors(self._action, action)

    def _observe(self, value: Any, rows: int | None = None) -> Any:
        batch = (rows or self._rows,)
        converted = convert.to_tensor(value, self._row, OBSERVATION, batch=batch, start=self._start)
        return converted.detach().clone() if self._takes_tensors else converted

    def _column(self, value: Any, spec: Spec, name: str) -> Tensor:
        column = convert.to_tensor(value, spec, f"the env's {name}", batch=(self._rows,))
        return column.detach().to(self.device, copy=True)

    def _flags(self, outcome: Outcome) -> dict[str, Tensor]:
        terminated = self._column(outcome.terminated, FLAG, "terminated")
        truncated = self._column(outcome.truncated, FLAG, "truncated")
        return {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}

    def _check_restarts(self, truncated: Tensor) -> None:
        """Refuse a simulator that does not restart: its rows come to time out in every step."""
        self._time_outs_in_a_row = self._time_outs_in_a_row + 1 if truncated.all() else 0
        if self._time_outs_in_a_row == _MOST_TIME_OUTS:
            raise UsageError(
                "the simulator does not restart a row whose episode has ended; for ManiSkill, "
                "return its ManiSkillVectorEnv"
            )

    def _with_final(self, outcome: Outcome, before: Any, ended: Tensor) -> Any:
        """The latest observations, with the last of the old episode in each row that has ended."""
        final = outcome.final
        if final is not None and not is_unbatched(final):
            before = self._merged(final, outcome.observation, before, self._row, self._start)
        result = _where(ended, before, self._latest)
        if is_unbatched(final):
            given = ended.cpu() & torch.tensor([row is not None for row in final])
            if given.any():
                result[given] = self._observe(final[given.numpy()], int(given.sum()))
        return result

    def _merged(self, final: Any, latest: Any, before: Any, spec: Spec, start: Any) -> Any:
        """`before`, with the entries of `final` that are there and were not written over."""
        if isinstance(spec, Composite) and isinstance(final, Mapping):
            parts = {
                key: self._merged(final[key], latest[key], before[key], x, (start or {}).get(key))
                for key, x in spec.items()
                if key in final
            }
            return before.copy().update(parts)
        if _address(final) == _address(latest):
            return before
        name = "the env's final observation"
        return convert.to_tensor(final, spec, name, batch=(self._rows,), start=start).detach()

    def rl_log(self) -> dict[str, float]:
        """The means of what the simulator has had under `info["log"]` since the last call."""
        return self._log.pop()

    def set_attr(self, name: str, value: object) -> None:
        """Set an attribute on the outermost wrapper that has it, or on the simulator."""
        self._owner(name).set_attr(name, value)

    def env_method(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of the outermost wrapper that has it, or of the simulator."""
        if name == "rl_log":
            return [self.rl_log()]
        if name.startswith("rl_"):  # a VecEnv would look for it in its workers, and lose them
            raise UsageError(f"the env has no {name!r}")
        return self._owner(name).env_method(name, *args, **kwargs)

    def _owner(self, name: str) -> optional.Env:
        having = (x for x in layers(self.simulator) if name in dir(x))
        return optional.Env(next(having, self.simulator))

    def render(self) -> Any:
        """The simulator's image; of several, the first."""
        image: Any = render() if (render := find(self.simulator, "render")) else None
        image = image.numpy(force=True) if isinstance(image, Tensor) else image
        return image[0] if np.ndim(image) == 4 else image

    def state_dict(self) -> dict[str, Any]:
        """The simulator's state, if it has `state_dict` and `load_state_dict`; or else nothing."""
        own = optional.Env(self.simulator)
        if own.load_state_dict is None or self._latest is None:
            return {}
        return {"simulator": own.state_dict(), "latest": self._latest, "done": self._done}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.simulator.load_state_dict(state["simulator"])
        self._staggers = False
        self._latest, self._done = (state[key].to(self.device) for key in ("latest", "done"))

    def close(self) -> None:
        if not self._borrowed:
            optional.Env(self.simulator).close()


def _make(
    id: Any, num_envs: int, options: dict[str, Any], offered: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The simulator, and those of `offered` that its maker took."""
    if isinstance(id, str) and ":" not in id:
        raise UsageError(
            f'the id of a batched env names a function that makes its simulator, as "file.py:make" '
            f"does, and not a task such as {id!r}"
        )
    maker = rl_core.load("simulator", id) if isinstance(id, str) else id
    label = id if isinstance(id, str) else getattr(id, "__name__", type(id).__name__)
    if hasattr(maker, "step") and not isinstance(maker, type):
        if options:
            raise UsageError(f"{label} is built already, and takes no {', '.join(options)}")
        return maker, {}
    taken = Options(maker) if callable(maker) else None
    if taken is None or not (taken.open or "num_envs" in taken):
        raise UsageError(f"{label} must be a class or a function that takes num_envs")
    given = {key: x for key, x in offered.items() if key in taken and x is not None}
    values = taken.check({"num_envs": num_envs, **options}, owner=f"the simulator {label!r}")
    return maker(**given, **values), given


def _refuse_unkept(simulator: Any, observation: Any, info: Mapping[str, Any]) -> None:
    """Refuse running statistics and action masks, which this env cannot hand to a policy."""
    for layer in layers(simulator):
        if {"obs_rms", "ret_rms", "return_rms"} & getattr(layer, "__dict__", {}).keys():
            raise UsageError(
                f"the statistics of {type(layer).__name__} would not be saved with the policy; in "
                "its place, set module.normalize_observations = true and learner.reward_scale = "
                '"running"'
            )
    in_workers = hasattr(simulator, "has_attr") and simulator.has_attr("action_masks")
    in_observation = isinstance(observation, Mapping) and "action_mask" in observation
    if in_workers or in_observation or "action_mask" in info or find(simulator, "action_masks"):
        raise UsageError('"batched" does not keep to action masks; the env "gym" does')


def _in_tensors(spec: Any, action: Any) -> Any:
    if isinstance(spec, Composite):
        return {key: _in_tensors(x, action[key]) for key, x in spec.items()}
    action = clipped_action(spec, action)
    return action if getattr(spec, "start", None) is None else action + spec.start


def _where(rows: Tensor, chosen: Any, other: Any) -> Any:
    """Indexing by a mask would wait for the device."""
    if isinstance(other, Tensor):
        return chosen.to(other).where(rows.view(-1, *[1] * (other.ndim - 1)), other)
    entries = {key: _where(rows, chosen[key], x) for key, x in other.items()}
    return TensorDict(entries, other.batch_size)


def _address(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return value.ctypes.data
    return value.data_ptr() if isinstance(value, Tensor) else id(value)
