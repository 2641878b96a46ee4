"""Whether a policy can play in another env than it was trained in."""

from collections.abc import Mapping, Sequence

import torch

from rl_core import Categorical, Env, Module, Spec, eval_mode, optional
from rl_train._collect.collector import act
from rl_train._flat import Path, as_path, rooted


def find_mismatch(module: Module, trained_in: Env, env: Env, device: torch.device) -> str | None:
    """The first of its inputs and actions whose form differs. A team may have another size."""
    if fault := find_reordered_team(optional.Env(trained_in).group_map, env):
        return fault
    before, now = _forms(module, trained_in), _forms(module, env)
    for key, old in before.items():
        if now.get(key) != old:
            return f"{'.'.join(key)!r} was {old} in training, and is {now.get(key, 'missing')}"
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


def find_reordered_team(before: Mapping[str, Sequence[str]], env: Env) -> str | None:
    """A team whose agents are now in another order, so that each would get another's weights."""
    for team, agents in optional.Env(env).group_map.items():
        then, now = (list(map(str, x)) for x in (before.get(team, ()), agents))
        if then != now and sorted(then) == sorted(now):
            return f"the team {team!r} was {then} in training, and is {now}; set env.group_map"
    return None


def form(spec: Spec) -> str:
    """Describe what weights depend on in a spec with no batch axes: its shape and its choices."""
    shape = f"of shape {list(spec.shape)}"
    if isinstance(spec, Categorical) and spec.dtype is not torch.bool:
        return f"{shape} with {torch.as_tensor(spec.n).tolist()} choices"
    return shape


def _forms(module: Module, env: Env) -> dict[Path, str]:
    read, observed = [*map(as_path, module.in_keys)], env.observation_spec.leaves()
    specs = {path: x for path, x in observed if any(path[: len(key)] == key for key in read)}
    specs |= rooted(env.action_spec).leaves()
    return {path: form(x.unbatched(1 + (path[0] in env.groups))) for path, x in specs.items()}
