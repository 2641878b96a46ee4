"""A trained policy for use outside training."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import InteractionType, set_interaction_type
from torch import Tensor, nn

from rl_core import Bounded, Env, Spec, UsageError, convert, optional
from rl_train._deploy.agents import ByAgent, is_by_agent
from rl_train._deploy.critic import other_critic, reward_units
from rl_train._deploy.entries import as_the_simulator_counts, at, batch_axes, first_choice, put
from rl_train._deploy.fit import find_mismatch
from rl_train._deploy.trained import Trained, trained
from rl_train._deploy.transforms import Transforms, transformed_env
from rl_train._flat import Path, as_path, rooted
from rl_train._recipe.critics import module_critic
from rl_train._recipe.tree import mapped
from rl_train._runs.env_statistics import POLICY
from rl_train._runs.run_folder import RunPath
from rl_train._runs.specs import StoredEnv


class TrainedPolicy(nn.Module):
    """Maps raw observations to deterministic actions within the env's bounds.

    Where the policy reads only `observation`, that is its input, as a tensor or an array, and it
    returns the action in the same form. Otherwise both are dicts, laid out as the env's specs are.
    Any batch axes may come first. `sample` and `value` take the same, and `module` is the
    TensorDict module itself. A policy for teams also takes a dict by agent name, for any of the
    agents, and then gives one.

    Inputs are checked and converted as an env's are, so a mask may have any form that trains.
    Choices are numbered as the simulator numbers them. If a wrapper normalised the observations in
    training, the policy now does that itself.

    A recurrent policy also takes its `state`, which is None or zeros when an episode starts, and
    returns the action and the next state. So does one that stacks frames itself, whose state is a
    dict of tensors.
    """

    def __init__(
        self, module: Any, env: Env, carried: Mapping[str, Tensor], transforms: bool
    ) -> None:
        super().__init__()
        self.module = module
        self.critic: nn.Module | str | None = None
        """A critic that is not the module's, or the reason why the policy has no value."""
        self._reward_units = reward_units(carried)
        batch_dims = len(env.batch_size)
        self._observed = {
            path: spec.unbatched(batch_dims) for path, spec in env.observation_spec.leaves()
        }
        names = {path: POLICY + ".".join(path) for path in self._observed}
        self._normalized = {path: carried[name] for path, name in names.items() if name in carried}
        self.inputs = self._specs_of(module.in_keys)
        self._transforms = None
        if transforms and optional.Env(env).raw_observation_spec is not None:
            self._transforms = Transforms(env, self.inputs)
            self.inputs = self._transforms.inputs
        actions = rooted(env.action_spec.unbatched(batch_dims))
        self.outputs = dict(actions.leaves())
        teams = [(team,) if team else () for team in env.groups]
        self._masks: dict[Path, convert.ActionMasks] = {}
        for team in teams:
            path = (*team, "action_mask")
            if (*team, "action") in {key[: len(path)] for key in self.outputs}:
                masks = convert.ActionMasks(actions[*team, "action"].unbatched(len(team)))
                if masks.spec is not None and path in {key[: len(path)] for key in self.inputs}:
                    self._masks[path] = masks
        self._team_sizes = {
            team: env.observation_spec[team].shape[-1] for team in env.groups if team
        }

        states = [key[1:] for key in module.out_keys if type(key) is tuple and key[0] == "next"]
        # Where the module keeps its memory, by team; under "" if it has only one.
        self._state_keys = {key[0] if states[1:] else "": key for key in states}
        if states[1:] and len(self._state_keys.keys() & self._team_sizes) != len(states):
            raise UsageError(f"a policy can be loaded with one state for each team, not {states}")
        self.has_state = bool(states or (self._transforms and self._transforms.has_state))
        self._group_map = dict(optional.Env(env).group_map)
        allies = {x for side in optional.Env(env).sides.values() if side[1:] for x in side}
        self._waiting = [team for team, agents in self._group_map.items() if allies & {*agents}]

    def forward(self, observation: Any, state: Any = None) -> Any:
        return self._act(observation, state, InteractionType.DETERMINISTIC)

    def sample(self, observation: Any, state: Any = None) -> Any:
        """An action as training would draw it, from torch's global generator."""
        return self._act(observation, state, InteractionType.RANDOM)

    def value(self, observation: Any, state: Any = None) -> Any:
        """The discounted return that the critic expects, times any constant `reward_scale`.

        With a Q-function, it is that of the policy's deterministic action. With teams it is a
        dict of each agent's, and `observation` must have what the critics read, such as `state`.
        """
        critic = module_critic(self.module) if self.critic is None else self.critic
        if critic is None or isinstance(critic, str):
            raise UsageError(critic or "this policy has no critic, and so no value")
        critics: Any = critic if isinstance(critic, Mapping | nn.ModuleDict) else {(): critic}
        members: list[Any] = [
            y for x in critics.values() for y in (x if isinstance(x, nn.ModuleList) else [x])
        ]
        keys = [as_path(key) for each in members for key in each.in_keys]
        of_others = [key[1:] for key in keys if key[0] == "others"]
        own = [(team, *key) for team in critics for key in keys]
        read = self._specs_of([*keys, *of_others, *own])
        inputs = self.inputs | (self._transforms.further_inputs(read) if self._transforms else read)
        agents = self._by_agent(observation, inputs)
        td, tensors, _ = self._run(agents.by_team if agents else observation, state, inputs)
        for team in (x for x in self._team_sizes if (x, "acted") in self._observed):
            if isinstance(allowed := td.get((team, "action_mask"), None), torch.Tensor):
                td[team, "acted"] = allowed.flatten(td[team].ndim).any(-1, keepdim=True)
        values = {}
        for team, each in critics.items():
            entries = {**dict(td.items()), **dict(td[team].items())} if team else dict(td.items())
            if team:
                entries["others"] = td.select(*self._team_sizes)
            value = _value_of(each, TensorDict(entries, td.batch_size))
            value = value * self._reward_units.get(team, 1.0)
            values[team] = value if tensors else value.numpy(force=True)[()]
        return agents.split(values) if agents else values.get((), values)

    def _specs_of(self, keys: Iterable[Any]) -> dict[Path, Spec]:
        read = [as_path(key) for key in keys]
        specs = self._observed.items()
        return {
            path: spec
            for path, spec in specs
            if any(path[: len(key)] == key for key in read) and path[1:] != ("acted",)
        }

    def _by_agent(self, given: Any, inputs: Mapping[Path, Spec]) -> ByAgent | None:
        if is_by_agent(given, self._group_map):
            return ByAgent(given, self._group_map, inputs, self._masks, self._waiting)
        return None

    def _act(self, observation: Any, state: Any, acting: InteractionType) -> Any:
        agents = self._by_agent(observation, self.inputs)
        td, tensors, frames = self._run(
            agents.by_team if agents else observation, state, self.inputs, acting
        )
        actions = self._actions(td, tensors)
        if agents:
            actions = agents.split({team: own["action"] for team, own in actions.items()})
        if not self.has_state:
            return actions
        memory = {}
        for team, key in self._state_keys.items():
            following = td["next", *key]
            if agents:  # one that was not given has taken no step
                following = following.where(agents.given(key[0]).to(following.device), td[key])
            memory[team] = following
        following = memory.get("", memory)
        if frames:
            following = frames | ({"memory": following} if memory else {})
        if agents.tensors if agents else tensors:
            return actions, following
        return actions, mapped(lambda tensor: tensor.numpy(force=True), following)

    def _run(
        self,
        observation: Any,
        state: Any,
        inputs: Mapping[Path, Spec],
        acting: InteractionType = InteractionType.DETERMINISTIC,
    ) -> tuple[TensorDictBase, bool, dict[str, Tensor]]:
        """The module's output, whether the input was tensors, and the transforms' next state."""
        if state is not None and not self.has_state:
            raise ValueError("this policy has no memory, so it takes no state")
        device = next(self.module.parameters()).device
        td, tensors = self._read(observation, inputs, device)
        frames = self._transforms.apply(td, state) if self._transforms else {}
        for path in (path for path in self._normalized if path in td):
            mean, scale, low, high = self._normalized[path].to(device)
            td.set(path, ((td[path] - mean) * scale).clamp(low, high))
        for team, key in self._state_keys.items() if state is not None else ():
            memory = at(state, ("memory",) * bool(frames) + (team,) * bool(team))
            td.set(key, torch.as_tensor(memory, device=device))
        with set_interaction_type(acting):
            return self.module(td), tensors, frames

    def _actions(self, td: TensorDictBase, tensors: bool) -> Any:
        actions: dict[str, Any] = {}
        for path, spec in self.outputs.items():
            action = td[path]
            if isinstance(spec, Bounded):
                action = action.clamp(spec.low.to(action), spec.high.to(action))
            if action.is_floating_point() and not spec.dtype.is_floating_point:
                action = action.round().to(spec.dtype)
            action = as_the_simulator_counts(action, spec)
            put(actions, path, action if tensors else action.numpy(force=True)[()])
        return actions["action"] if list(actions) == ["action"] else actions

    def _read(
        self, given: Any, inputs: Mapping[Path, Spec], device: torch.device
    ) -> tuple[TensorDict, bool]:
        if self._group_map and not (
            isinstance(given, Mapping) and {*given.keys()} & {x[0] for x in inputs}
        ):
            agents = [name for names in self._group_map.values() for name in names]
            raise UsageError(f"this policy takes a dict by agent, such as {{{agents[0]!r}: ...}}")
        if all(path[0] == "observation" for path in inputs):
            given = {"observation": given}
        elif ("observation", "action_mask") in {x[:2] for x in inputs} and _is_raw(given):
            given = {"observation": given, "action_mask": given["action_mask"]}
        unsaid = [x for x in inputs if x[1:] == ("mask",) and "mask" not in at(given, x[:1])]
        values = {
            path: at(given, path)
            for path in inputs
            if path not in unsaid and not any(path[: len(mask)] == mask for mask in self._masks)
        }
        first = next(iter(values or inputs))
        batch = batch_axes(at(given, first), inputs[first], ".".join(first))
        teams = {team: TensorDict({}, (*batch, n)) for team, n in self._team_sizes.items()}
        td = TensorDict(teams, batch)
        for path, value in values.items():
            spec, name = inputs[path], repr(".".join(path))
            tensor = convert.to_tensor(value, spec, name, batch=batch, start=first_choice(spec))
            td.set(path, tensor.to(device))
        for path in unsaid:  # all of a team's agents are there
            td.set(path, torch.ones(*td[path[0]].shape, 1, dtype=torch.bool, device=device))
        for path in self._masks:
            for key, mask in self._read_mask(given, path, td[path[0]].shape if path[1:] else batch):
                td.set(key, mask.to(device))
        return td, isinstance(at(given, first), torch.Tensor)

    def _read_mask(
        self, given: Any, path: Path, batch: tuple[int, ...]
    ) -> Iterator[tuple[Path, torch.Tensor]]:
        """The parts of one team's mask. Tensors in our own form stay tensors, for `export`."""
        keys = [key for key in self.inputs if key[: len(path)] == path]
        name, mask = repr(".".join(path)), at(given, path)
        if not torch.compiler.is_compiling():
            mask = self._masks[path].to_array(mask, name, batch=batch)
        for key in keys:
            yield key, torch.as_tensor(at(mask, key[len(path) :]))

    def example(self, *batch: int) -> Any:
        """A random input."""
        entries: dict[str, Any] = {}
        for path, spec in self.inputs.items():
            put(entries, path, as_the_simulator_counts(spec.rand(batch).cpu(), spec))
        return entries["observation"] if list(entries) == ["observation"] else entries


def _value_of(critic: Any, td: TensorDictBase) -> torch.Tensor:
    if isinstance(critic, nn.ModuleList):
        return torch.stack([_value_of(each, td.copy()) for each in critic]).amin(0)
    td = critic(td)
    if "action_value" in critic.out_keys:
        return td["action_value"].gather(-1, td["action"].long().unsqueeze(-1)).squeeze(-1)
    return td["state_value" if "state_value" in td else "state_action_value"].squeeze(-1)


def _is_raw(given: object) -> bool:
    """Whether this is the env's own Dict observation, which has its mask among other entries."""
    if not isinstance(given, Mapping) or "action_mask" not in given:
        return False
    inner = given.get("observation")
    return not (isinstance(inner, Mapping) and "action_mask" in inner)


def load_policy(
    run: RunPath,
    *,
    checkpoint: str | int = "last",
    device: str = "cpu",
    overrides: Mapping[str, Any] | None = None,
    transforms: bool = False,
    trust: bool = False,
) -> Any:
    """A run's policy with its normalisation: `load_policy(run)(observation)` is an action.

    A module with a form of its own, such as a language model, is returned as it is.

    Args:
        run: A run's folder, or what `train` returned.
        checkpoint: "last", "best", or the frames at which one was taken.
        device: Where to put it.
        overrides: The objects that the folder could not record, such as `{"env.id": make}`. Also
            options of the env to play in, such as `{"env.n_agents": 6}`.
        transforms: Make the recipe's `env.transforms` part of the policy, which then takes the
            simulator's own observations. If one has a memory, as frame stacking has, the policy
            takes and returns a state.
        trust: Let a run that you did not train run its code, from now on.
    """
    with trained(run, checkpoint, device, overrides, trusted=trust) as loaded:
        if optional.Module(loaded.builder["module"]).export:
            return loaded.builder["module"]
        policy = policy_of(loaded, transforms)
        policy.critic = other_critic(loaded)
        return frozen(policy)


def policy_of(loaded: Trained, transforms: bool) -> TrainedPolicy:
    """Wrap the loaded module for the env of training, or for `eval_env` if that was asked for."""
    builder, module = loaded.builder, loaded.builder["module"]
    env = builder["env"]
    with contextlib.ExitStack() as stack:
        if "eval_env" in builder.plan.parts:
            env = builder.make("eval_env", num_envs=1, evaluation=True)
            stack.callback(env.close)
        elif transforms and isinstance(env, StoredEnv):
            env = transformed_env(loaded)
        if fault := find_mismatch(module, builder["env"], env, builder.device):
            raise UsageError(f"the policy does not fit that env: {fault}")
        return TrainedPolicy(module, env, loaded.carried, transforms)


def frozen(policy: TrainedPolicy) -> TrainedPolicy:
    for parameter in policy.parameters():
        parameter.requires_grad = False  # the method fails on a lazy layer that was never called
    return policy.eval()
