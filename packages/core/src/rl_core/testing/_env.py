"""The checks of an env."""

from collections.abc import Callable

import torch
from tensordict import TensorDictBase

from rl_core import optional
from rl_core._protocols import Env
from rl_core._specs import Composite
from rl_core._stepping.mdp import advance, reset
from rl_core._stepping.rollout import act_at_random
from rl_core.testing._common import (
    as_key,
    covers,
    describe,
    differing,
    name,
    require,
    seeded,
    tensors,
)

_MEMBERS = ("observation_spec", "action_spec", "batch_size", "groups", "reset", "step", "set_seed")
_FLAGS = ("terminated", "truncated", "done")


def check_env(env: Env, *, steps: int = 60, tensordict: TensorDictBase | None = None) -> None:
    """Play `env` at random for `steps` steps, several times, and check that it keeps the protocol.

    It finds data outside the specs, undeclared entries, `done` at odds with its flags, output
    tensors that are reused, seeding that does not repeat, and a reset that touches other rows.
    Each full reset is given a copy of `tensordict`, for an env that needs an input.
    """
    for member in (*_MEMBERS, "close"):
        require(hasattr(env, member), f"the env has no {member}", "add it, or subclass rl_core.Env")
    require(
        isinstance(env.observation_spec, Composite)
        and env.observation_spec.shape == env.batch_size,
        f"observation_spec is not a Composite of shape {list(env.batch_size)}",
        "write Composite(observation=..., shape=batch_size); specs include the batch axes",
    )

    def start() -> TensorDictBase:
        env.set_seed(7)
        return reset(env, None if tensordict is None else tensordict.clone())

    first = _play(env, start, steps, torch_seed=1)
    for time, (one, other) in enumerate(
        zip(first, _play(env, start, steps, torch_seed=2), strict=True)
    ):
        key = differing(one, other)
        require(
            key is None,
            f"after the same set_seed and actions, {key} differs at step {time}",
            "draw all randomness from a generator of the env's own that set_seed seeds, and let "
            "reset clear all state",
        )
    if env.batch_size.numel() > 1 and not optional.Env(env).autoreset:
        _check_partial_reset(env, start())


def _act(env: Env, td: TensorDictBase, time: int) -> TensorDictBase:
    with seeded(time):
        return act_at_random(env, td)


def _play(
    env: Env, start: Callable[[], TensorDictBase], steps: int, torch_seed: int
) -> list[TensorDictBase]:
    """Copies of the steps. The global generator differs between plays, to catch its use."""
    copies, kept = [], []
    with seeded(torch_seed):
        td = start()
        for time in range(steps):
            _check_observations(env, td, "reset" if td["is_init"].all() else "step or reset")
            copies.append(_act(env, td, time).clone())
            td = env.step(td)
            require(
                isinstance(td, TensorDictBase) and "next" in td,
                "step did not return a TensorDict with the entry 'next'",
                "set td['next'] and return td",
            )
            _check_observations(env, td["next"], "step")
            _check_outcome(env, td)
            copies[-1]["next"] = td["next"].clone()
            kept.append(td.copy())
            td = advance(env, td)
    for copy, step in zip(copies, kept, strict=True):
        key = differing(copy, step.select(*tensors(copy), strict=False))
        require(
            key is None,
            f"{key} was changed after the env had returned it or been given it",
            "return new tensors (clone a buffer or a state that you keep), and change no input",
        )
    return copies


def _paths(env: Env) -> list[tuple[str, ...]]:
    return [as_key(group) for group in dict.fromkeys([(), *env.groups])]


def _check_observations(env: Env, td: TensorDictBase, source: str) -> None:
    require(
        td.batch_size == env.batch_size,
        f"{source} gave a TensorDict of batch size {list(td.batch_size)}",
        f"give it the env's, {list(env.batch_size)}",
    )
    declared = [key for key, _ in env.observation_spec.leaves()]
    for key in declared:
        spec, value = env.observation_spec[key], td.get(key, None)
        require(
            spec.is_in(value) and value.ndim == len(spec.shape),
            f"{source} gave {name(key)} as {describe(value)}, but its spec is {spec}",
            "correct the data or the spec",
        )
    for path in _paths(env):
        declared += [(*path, key) for key in ("reward", "raw_reward", "is_init", "mask", *_FLAGS)]
        declared += [(*path, "info", key) for key in optional.Env(env).info_keys]
    for key in tensors(td):
        require(
            covers(declared, key),
            f"{source} gave {name(key)}, which is not declared",
            "add it to observation_spec, or leave it out",
        )


def _check_outcome(env: Env, td: TensorDictBase) -> None:
    for path in _paths(env):
        shape, node = (*env.observation_spec[path].shape, 1), td[("next", *path)]
        rewarded = path in map(as_key, env.groups)
        for key in (*_FLAGS, *["reward"] * rewarded):
            value = node.get(key, None)
            wanted = "finite floats" if key == "reward" else "torch.bool"
            require(
                isinstance(value, torch.Tensor)
                and value.shape == shape
                and (value.dtype == torch.bool if key in _FLAGS else value.is_floating_point())
                and value.isfinite().all(),
                f"{name(('next', *path, key))} is {describe(value)}",
                f"make it {wanted} of shape {list(shape)}",
            )
        require(
            torch.equal(node["done"], node["terminated"] | node["truncated"]),
            f"{name(('next', *path, 'done'))} is at odds with its flags",
            "set done = terminated | truncated",
        )
    for path in map(as_key, env.groups):
        for key in optional.Env(env).info_keys:
            value, reward = td.get(("next", *path, "info", key), None), td["next", *path, "reward"]
            require(
                value is not None and (value.shape, value.dtype) == (reward.shape, torch.float32),
                f"{name(('next', *path, 'info', key))} is {describe(value)}",
                f"make it float32 of shape {list(reward.shape)}, with NaN where there is no number",
            )
    require(
        "mask" in td or not optional.Env(env).autoreset,
        "the env declares autoreset, but its step writes no 'mask'",
        "set td['mask'], false for the filler step that follows an ending",
    )


def _check_partial_reset(env: Env, td: TensorDictBase) -> None:
    """Reset one row part of the way in. The others must go on as if nothing had happened."""
    marked = torch.zeros(env.batch_size.numel(), dtype=torch.bool)
    marked[0] = True
    marked = marked.view(env.batch_size)
    keys = [key for key, _ in env.observation_spec.leaves()]
    for time in range(3):
        td = advance(env, env.step(_act(env, td, time)))
    before = td.select(*keys).clone()
    after = env.reset(td.set("_reset", marked.unsqueeze(-1).to(td["is_init"].device)))
    _check_observations(env, after.exclude("_reset"), "a partial reset")
    key = differing(before[~marked], after.select(*keys)[~marked])
    require(
        key is None,
        f"a reset of the first row changed {key} in other rows",
        "restart only the rows marked in td['_reset'], and return the others' present observation",
    )
