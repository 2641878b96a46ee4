"""Another run's policy, which says what it would have done in each step of a batch."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn

from rl_core import Env, UsageError, find_file, optional
from rl_core.batch import blank, real_steps, to_device
from rl_train._deploy.entries import as_the_simulator_counts, at, first_choice, put
from rl_train._deploy.fit import form
from rl_train._deploy.policy import frozen, policy_of
from rl_train._deploy.trained import trained
from rl_train._flat import Path, rooted
from rl_train._runs.env_statistics import normalises_observations

_RAW = "raw_observation"


class Teacher(nn.Module):
    """Calling it gives the actions for a batch of `[envs, time]`.

    It follows each episode from batch to batch, so that it has the memory or the history that it
    would have had, had it been there.
    """

    def __init__(
        self, run: str, checkpoint: str | int, env: Env, keys: Mapping[str, str] | None
    ) -> None:
        super().__init__()
        if any(env.groups):
            raise UsageError('"distill" is for one agent, and this env has teams')
        if (folder := find_file(run)) is None:
            raise UsageError(f"loss.teacher must be a run, and there is none at {run}")
        with trained(folder, checkpoint, "cpu", None) as loaded:
            if optional.Module(loaded.builder["module"]).export:
                raise UsageError(f'"distill" needs a policy as its teacher, and {run} is not one')
            self.policy = frozen(policy_of(loaded, transforms=True))
        self._root = _RAW if _RAW in env.observation_spec else "observation"
        self._places = _places(self.policy.inputs, env, keys)
        self._check_fit(run, env)
        self._open: TensorDictBase | None = None  # the "id" and the "state" of each open episode
        self.eval()

    def _check_fit(self, run: str, env: Env) -> None:
        observed = optional.Env(env).raw_observation_spec
        if observed is not None and self._root != _RAW:
            raise UsageError("a teacher reads raw observations; give TransformedEnv keep_raw=True")
        if normalises_observations(env):
            raise UsageError(
                "a teacher normalises observations by its own statistics, and this env's wrapper "
                "would do so first; set module.normalize_observations = true in its place"
            )
        specs = [*(observed or env.observation_spec).leaves(), *rooted(env.action_spec).leaves()]
        now = {path: form(spec.unbatched(len(env.batch_size))) for path, spec in specs}
        for path, spec in (self.policy.inputs | self.policy.outputs).items():
            if (found := now.get(self._places.get(path, path), "missing")) != form(spec):
                raise UsageError(
                    f"the teacher {run} does not fit this env: {'.'.join(path)!r} was "
                    f"{form(spec)} in its training, and is {found}"
                    + "; loss.teacher_keys gives it another entry"
                    * (len(path) > 1)
                )

    @torch.no_grad()
    def forward(self, batch: TensorDictBase) -> Any:
        inputs = TensorDict({}, batch.batch_size)
        for path, spec in self.policy.inputs.items():
            place = self._places[path]
            entry = batch[(self._root, *place[1:]) if place[0] == "observation" else place]
            inputs[path] = entry if (real := real_steps(batch)) is None else blank(entry, real)
            inputs[path] = as_the_simulator_counts(inputs[path], spec)
        if [*inputs.keys()] == ["observation"]:
            inputs = inputs["observation"]
        actions = (
            self._through_time(inputs, batch) if self.policy.has_state else self.policy(inputs)
        )
        ours: dict[str, Any] = {}
        for path, spec in self.policy.outputs.items():
            action, start = at({"action": actions}, path), first_choice(spec)
            put(ours, path, action if start is None else action - start.to(action))
        return TensorDict(ours, batch.batch_size)["action"]

    def _through_time(self, inputs: Any, batch: TensorDictBase) -> Any:
        rows, starts = batch.batch_size[:1], batch["is_init"].squeeze(-1)
        ids = batch.get(("collector", "traj_ids"), None)
        if ids is None:  # each row goes on with its own episode
            ids = torch.arange(len(starts), device=starts.device)[:, None].expand_as(starts)
        first = TensorDict(state=self.policy(inputs[:, 0])[1], batch_size=rows)
        memory: Any = first.clone().zero_().set("id", ids[:, 0])
        earlier = memory[:0] if self._open is None else to_device(self._open, starts.device)
        earlier = earlier[earlier["id"].argsort()]
        known = torch.isin(memory["id"], earlier["id"])
        memory[known] = earlier[torch.searchsorted(earlier["id"], memory["id"][known])]
        actions = []
        for time in range(batch.shape[1]):
            action, state = self.policy(inputs[:, time], blank(memory["state"], ~starts[:, time]))
            memory = TensorDict(state=state, id=ids[:, time], batch_size=rows)
            actions.append(TensorDict(action=action, batch_size=rows))
        others = earlier[~torch.isin(earlier["id"], ids)]  # of other workers' batches
        self._open = TensorDict.cat([others, memory[~batch["next", "done"][:, -1, 0]]])
        return TensorDict.stack(actions, 1)["action"]

    def get_extra_state(self) -> dict[str, Any]:
        return {} if self._open is None else self._open.to_dict()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._open = TensorDict(state, state["id"].shape) if state else None


def _places(inputs: Collection[Path], env: Env, keys: Mapping[str, str] | None) -> dict[Path, Path]:
    """Find each of the teacher's inputs in the env's observation."""
    read = {path[1] for path in inputs if path[0] == "observation" and path[1:]}
    for key in (key for key in keys or () if key not in read):
        raise UsageError(f"teacher_keys has {key!r}, but the teacher reads {sorted(read)}")
    offered = {path[:2] for path, _ in env.observation_spec.leaves()}
    if keys is None and ("observation", "teacher") in offered and "teacher" not in read:
        raise UsageError(
            f'the env has a group "teacher", but the teacher was trained on {sorted(read)}; set '
            'loss.teacher_keys = { NAME = "teacher" } to show it that group, or to {} not to'
        )
    renamed: dict[Path, Path] = {
        ("observation", old): ("observation", new) for old, new in (keys or {}).items()
    }
    return {path: (*renamed.get(path[:2], path[:2]), *path[2:]) for path in inputs}
