"""Whether a policy can play in another env than it was trained in."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rl_core import Composite, Env, eval_mode, optional
from rl_train._collect.collector import act


def misfit(module: Any, trained_in: Env, env: Env, device: torch.device) -> str | None:
    """The first of its inputs and actions whose form differs. A team may have another size."""
    if fault := reseated(optional.Env(trained_in).group_map, env):
        return fault
    before, now = _forms(module, trained_in), _forms(module, env)
    for key, form in before.items():
        if now.get(key) != form:
            return f"{'.'.join(key)!r} was {form} in training, and is {now.get(key, 'missing')}"
    teams = [team for team in trained_in.groups if team]
    if all(trained_in.action_spec[x].shape[-1] == env.action_spec[x].shape[-1] for x in teams):  # type: ignore[index]
        return None
    td = env.observation_spec.zero()
    home = next(spec.device for _, spec in env.observation_spec.leaves())
    td["is_init"] = torch.ones(*td.shape, 1, dtype=torch.bool, device=home)
    try:
        with torch.no_grad(), eval_mode(module):
            act(module, td, device)
    except (ValueError, RuntimeError) as error:
        return f"a team of another size needs shared weights and no agent ids ({error})"
    return None


def reseated(before: Mapping[str, Sequence[str]], env: Env) -> str | None:
    """A team whose agents are now in another order, so that each would get another's weights."""
    for team, agents in optional.Env(env).group_map.items():
        then, now = (list(map(str, x)) for x in (before.get(team, ()), agents))
        if then != now and sorted(then) == sorted(now):
            return f"the team {team!r} was {then} in training, and is {now}; set env.group_map"
    return None


def _forms(module: Any, env: Env) -> dict[tuple[str, ...], str]:
    read = [(key,) if isinstance(key, str) else tuple(key) for key in module.in_keys]
    actions, inputs = env.action_spec, env.observation_spec.leaves()
    specs: list[Any] = [(k, x) for k, x in inputs if any(k[: len(y)] == y for y in read)]
    specs += actions.leaves() if isinstance(actions, Composite) else [(("action",), actions)]
    return {
        key: f"of shape {list(x.shape[1 + (key[0] in env.groups) :])}"
        + (f" with {_choices(x, 1 + (key[0] in env.groups))} choices" if _is_choice(x) else "")
        for key, x in specs
    }


def _is_choice(spec: Any) -> bool:
    return hasattr(spec, "n") and spec.dtype is not torch.bool


def _choices(spec: Any, batch_axes: int) -> object:
    return spec.n if isinstance(spec.n, int) else spec.unbatched(batch_axes).n.tolist()
