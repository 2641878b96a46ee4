"""A trained policy for use outside training."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType, set_interaction_type
from torch import nn

from rl_core import Bounded, Composite, Env, UsageError, optional
from rl_train._deploy.trained import trained
from rl_train._runs.run_folder import RunPath


class TrainedPolicy(nn.Module):
    """Maps raw observations to deterministic actions within the env's bounds.

    Where the policy reads only `observation`, that is its input, as a tensor or an array, and it
    returns the action in the same form. Otherwise both are dicts, laid out as the env's specs are.
    Any batch axes may come first. `module` is the TensorDict module itself, for sampling.

    A recurrent policy also takes its `state`, which is None or zeros when an episode starts, and
    returns the action and the next state.
    """

    def __init__(self, module: Any, env: Env) -> None:
        super().__init__()
        self.module = module
        batch_dims = len(env.batch_size)
        read = [(key,) if isinstance(key, str) else tuple(key) for key in module.in_keys]
        self.inputs = {
            path: spec.unbatched(batch_dims)
            for path, spec in env.observation_spec.leaves()
            if any(path[: len(key)] == key for key in read)
        }
        actions = env.action_spec.unbatched(batch_dims)
        rooted = actions if isinstance(actions, Composite) else Composite(action=actions)
        self.outputs = dict(rooted.leaves())
        self._team_sizes = {
            team: env.observation_spec[team].shape[-1] for team in env.groups if team
        }

        carried = [key[1:] for key in module.out_keys if type(key) is tuple and key[0] == "next"]
        if len(carried) > 1:
            raise UsageError(f"a policy can be loaded with one recurrent state, not {carried}")
        self.state_key: Any = carried[0] if carried else None

    def forward(self, observation: Any, state: Any = None) -> Any:
        if state is not None and self.state_key is None:
            raise ValueError("this policy has no memory, so it takes no state")
        device = next(self.module.parameters()).device
        if all(path[0] == "observation" for path in self.inputs):
            observation = {"observation": observation}
        td, tensors = None, isinstance(_at(observation, next(iter(self.inputs))), torch.Tensor)
        for path, spec in self.inputs.items():
            value = torch.as_tensor(_at(observation, path), dtype=spec.dtype, device=device)
            batch = value.shape[: value.ndim - len(spec.shape)]
            if value.shape != batch + spec.shape:
                raise ValueError(
                    f"{'.'.join(path)!r} has shape {list(value.shape)}, "
                    f"which should end in {list(spec.shape)}"
                )
            if td is None:
                teams = {team: TensorDict({}, (*batch, n)) for team, n in self._team_sizes.items()}
                td = TensorDict(teams, batch)
            td.set(path, value)
        if state is not None and td is not None:
            td.set(self.state_key, torch.as_tensor(state, device=device))
        with set_interaction_type(InteractionType.DETERMINISTIC):
            td = self.module(td)
        actions: dict[str, Any] = {}
        for path, spec in self.outputs.items():
            action = td[path]
            if isinstance(spec, Bounded):
                action = action.clamp(spec.low.to(action), spec.high.to(action))
            if action.is_floating_point() and not spec.dtype.is_floating_point:
                action = action.round().to(spec.dtype)
            _put(actions, path, action if tensors else action.numpy(force=True)[()])
        result = actions["action"] if list(actions) == ["action"] else actions
        if self.state_key is None:
            return result
        state = td["next", *self.state_key]
        return result, state if tensors else state.numpy(force=True)

    def example(self, *batch: int) -> Any:
        """A random input."""
        entries: dict[str, Any] = {}
        for path, spec in self.inputs.items():
            _put(entries, path, spec.rand(batch).cpu())
        return entries["observation"] if list(entries) == ["observation"] else entries


def _at(tree: Any, path: tuple[str, ...]) -> Any:
    try:
        for key in path:
            tree = tree[int(key) if isinstance(tree, tuple) else key]
    except (KeyError, IndexError, TypeError):
        raise ValueError(f"the observation has no entry {'.'.join(path)!r}") from None
    return tree


def _put(tree: dict[str, Any], path: tuple[str, ...], value: object) -> None:
    for key in path[:-1]:
        tree = tree.setdefault(key, {})
    tree[path[-1]] = value


def load_policy(
    run: RunPath,
    *,
    checkpoint: str | int = "last",
    device: str = "cpu",
    overrides: Mapping[str, Any] | None = None,
) -> Any:
    """A run's policy with its normalisation: `load_policy(run)(observation)` is an action.

    A module with a form of its own, such as a language model, is returned as it is.

    Args:
        run: A run's folder, or what `train` returned.
        checkpoint: "last", "best", or the frames at which one was taken.
        device: Where to put it.
        overrides: The objects that the folder could not record, such as `{"env.id": make}`.
    """
    with trained(run, checkpoint, device, overrides) as builder:
        if optional.Module(builder["module"]).export:
            return builder["module"]
        return TrainedPolicy(builder["module"], builder["env"]).requires_grad_(False).eval()
