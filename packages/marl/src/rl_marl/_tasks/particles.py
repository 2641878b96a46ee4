"""The multi-agent particle envs (Lowe et al. 2017, arXiv:1706.02275), as mpe2 has them."""

import math
from collections.abc import Mapping
from typing import Annotated

import torch
from annotated_types import Interval
from torch import Tensor
from torch.nn import functional

from rl_core import Bounded, Categorical, Composite, Spec, Unbounded
from rl_envs import TeamTask, TensorRandom

_Count = Annotated[int, Interval(ge=1, le=256)]
_Cycles = Annotated[int, Interval(ge=1)]
State = dict[str, Tensor]
ByTeam = dict[str, Tensor]
_SECONDS, _DAMPING = 0.1, 0.25  # a step's length, and the share of its speed that a disc loses
_CONTACT_FORCE, _CONTACT_MARGIN = 100.0, 1e-3


class _Particles(TeamTask):
    """Discs on a plane. The state has the `position` and `velocity` of those that move.

    Its `landmarks` stay where they are. A move is one of five choices (stay, left, right, down,
    up), or a weight from 0 to 1 for each of them.
    """

    def __init__(
        self, teams: Mapping[str, tuple[int, int, int]], max_cycles: int, continuous: bool
    ) -> None:
        """`teams` has each one's number of agents, of observed numbers, and of choices."""

        def action(choices: int) -> Spec:
            return Bounded(0, 1, choices) if continuous else Categorical(choices)

        self.group_map = {k: [f"{k}_{i}" for i in range(x[0])] for k, x in teams.items()}
        self.observation_spec = Composite({k: Unbounded(x[1]) for k, x in teams.items()})
        self.action_spec = Composite({k: action(x[2]) for k, x in teams.items()})
        self.state_spec = Unbounded(sum(agents * width for agents, width, _ in teams.values()))
        self.max_episode_steps = max_cycles

    def global_state(self, state: State) -> Tensor:
        return torch.cat([seen.flatten() for seen in self.observe(state).values()])


def _start(rng: TensorRandom, agents: int, landmarks: int, reach: float = 1.0) -> State:
    return {
        "position": rng.uniform(-1, 1, (agents, 2)),
        "velocity": torch.zeros(agents, 2),
        "landmarks": rng.uniform(-reach, reach, (landmarks, 2)),
    }


def _weights(action: Tensor, choices: int) -> Tensor:
    """A choice as a one-hot vector, which a continuous action is already."""
    if action.is_floating_point():
        return action
    return (action.unsqueeze(-1) == torch.arange(choices)).float()


def _push(action: Tensor) -> Tensor:
    weights = _weights(action, 5)
    return weights[:, 2::2] - weights[:, 1::2]


def _offsets(origins: Tensor, points: Tensor) -> Tensor:
    """`[origins, points, 2]` vectors from each origin to each point."""
    return points - origins.unsqueeze(1)


def _length(vectors: Tensor) -> Tensor:
    return vectors.square().sum(-1).sqrt()


def _contact(position: Tensor, obstacles: Tensor, reach: Tensor | float) -> Tensor:
    """The force on each disc from the obstacles whose centres are within `reach` of its own."""
    away = -_offsets(position, obstacles)
    distance = _length(away)
    depth = functional.softplus((reach - distance) / _CONTACT_MARGIN) * _CONTACT_MARGIN
    return (away * (_CONTACT_FORCE * depth / distance.clamp(min=1e-12)).unsqueeze(-1)).sum(1)


def _moved(state: State, force: Tensor) -> State:
    position = state["position"] + _SECONDS * state["velocity"]
    velocity = (1 - _DAMPING) * state["velocity"] + _SECONDS * force
    return state | {"position": position, "velocity": velocity}


def _without_own(pairs: Tensor) -> Tensor:
    """`[n, n, 2]` without its diagonal, as `[n, 2 * (n - 1)]`."""
    later = torch.arange(len(pairs) - 1) >= torch.arange(len(pairs)).unsqueeze(1)
    return pairs[:, 1:].where(later.unsqueeze(-1), pairs[:, :-1]).flatten(1)


def _surroundings(state: State) -> tuple[Tensor, ...]:
    """Each agent's velocity and position, and where the landmarks and the others are from it."""
    position = state["position"]
    landmarks = _offsets(position, state["landmarks"]).flatten(1)
    return state["velocity"], position, landmarks, _without_own(_offsets(position, position))


class Spread(_Particles):
    """Agents are to cover as many landmarks, and not to collide.

    Args:
        N: How many agents and landmarks.
        local_ratio: The weight of an agent's own collisions, against the landmarks' distances.
        max_cycles: The length of an episode.
        continuous_actions: Take a weight for each move, in place of one choice.
    """

    radius = 0.15

    def __init__(
        self,
        *,
        N: _Count = 3,
        local_ratio: Annotated[float, Interval(ge=0, le=1)] = 0.5,
        max_cycles: _Cycles = 25,
        continuous_actions: bool = False,
    ) -> None:
        super().__init__({"agent": (N, 6 * N, 5)}, max_cycles, continuous_actions)
        self.agents, self.local_ratio = N, local_ratio

    def reset(self, rng: TensorRandom) -> State:
        return _start(rng, self.agents, self.agents)

    def step(self, state: State, action: ByTeam, rng: TensorRandom) -> tuple[State, ByTeam, bool]:
        position = state["position"]
        state = _moved(
            state, 5 * _push(action["agent"]) + _contact(position, position, 2 * self.radius)
        )
        position = state["position"]
        collisions = (_length(_offsets(position, position)) < 2 * self.radius).sum(1) - 1
        uncovered = _length(_offsets(state["landmarks"], position)).amin(1).sum()
        cost = self.local_ratio * collisions + (1 - self.local_ratio) * uncovered
        return state, {"agent": -cost}, False

    def observe(self, state: State) -> ByTeam:
        silence = torch.zeros(self.agents, 2 * (self.agents - 1))
        return {"agent": torch.cat([*_surroundings(state), silence], 1)}


class SpeakerListener(_Particles):
    """A speaker sees which of three landmarks is the goal, and tells a listener, who can move.

    Args:
        max_cycles: The length of an episode.
        continuous_actions: Take a weight for each move and each word, in place of one choice.
    """

    def __init__(self, *, max_cycles: _Cycles = 25, continuous_actions: bool = False) -> None:
        teams = {"speaker": (1, 3, 3), "listener": (1, 11, 5)}
        super().__init__(teams, max_cycles, continuous_actions)
        self.sides = {"team": ["speaker_0", "listener_0"]}

    def reset(self, rng: TensorRandom) -> State:
        goal = _weights(rng.integers(3, size=1), 3)
        return _start(rng, 1, 3) | {"goal": goal, "word": torch.zeros(1, 3)}

    def step(self, state: State, action: ByTeam, rng: TensorRandom) -> tuple[State, ByTeam, bool]:
        state = _moved(state, 5 * _push(action["listener"]))
        misses = _offsets(state["position"], state["landmarks"]).square().sum(-1)
        reward = -(misses * state["goal"]).sum(1)
        state |= {"word": _weights(action["speaker"], 3)}
        return state, {"speaker": reward, "listener": reward}, False

    def observe(self, state: State) -> ByTeam:
        landmarks = _offsets(state["position"], state["landmarks"]).flatten(1)
        heard = torch.cat([state["velocity"], landmarks, state["word"]], 1)
        return {"speaker": 0.15 + 0.5 * state["goal"], "listener": heard}  # the goal's colour


class Tag(_Particles):
    """Slow adversaries chase fast agents around obstacles.

    Args:
        num_good: How many agents flee.
        num_adversaries: How many chase them.
        num_obstacles: How many obstacles.
        max_cycles: The length of an episode.
        continuous_actions: Take a weight for each move, in place of one choice.
    """

    def __init__(
        self,
        *,
        num_good: _Count = 1,
        num_adversaries: _Count = 3,
        num_obstacles: Annotated[int, Interval(ge=0, le=256)] = 2,
        max_cycles: _Cycles = 25,
        continuous_actions: bool = False,
    ) -> None:
        width = 2 * (1 + num_obstacles + num_adversaries + 2 * num_good)
        teams = {"adversary": (num_adversaries, width, 5), "agent": (num_good, width - 2, 5)}
        super().__init__(teams, max_cycles, continuous_actions)
        self.sides, self.hunters, self.obstacles = self.group_map, num_adversaries, num_obstacles
        kinds = [(0.075, 3.0, 1.0)] * num_adversaries + [(0.05, 4.0, 1.3)] * num_good
        self.radius, self.acceleration, self.max_speed = torch.tensor(kinds).T[..., None].clone()

    def reset(self, rng: TensorRandom) -> State:
        return _start(rng, len(self.radius), self.obstacles, reach=0.9)

    def step(self, state: State, action: ByTeam, rng: TensorRandom) -> tuple[State, ByTeam, bool]:
        position, reach = state["position"], self.radius + self.radius.T
        force = self.acceleration * _push(torch.cat([action["adversary"], action["agent"]]))
        force = force + _contact(position, position, reach)
        state = _moved(state, force + _contact(position, state["landmarks"], self.radius + 0.2))
        speed = _length(state["velocity"]).unsqueeze(1)
        state |= {"velocity": state["velocity"] * (self.max_speed / speed).clamp(max=1)}

        hunters, prey = state["position"][: self.hunters], state["position"][self.hunters :]
        touches = _length(_offsets(prey, hunters)) < reach[self.hunters :, : self.hunters]
        out = prey.abs()  # it costs to leave the square
        far = (2 * out - 2).clamp(max=math.log(10)).exp()
        straying = far.where(out >= 1, (10 * (out - 0.9)).clamp(min=0)).sum(1)
        rewards = {"adversary": (10.0 * touches.sum()).expand(self.hunters)}
        return state, rewards | {"agent": -10.0 * touches.sum(1) - straying}, False

    def observe(self, state: State) -> ByTeam:
        seen, fleeing = torch.cat(_surroundings(state), 1), state["velocity"][self.hunters :]
        of_all = fleeing.flatten().expand(self.hunters, -1)
        of_others = _without_own(fleeing.expand(len(fleeing), -1, -1))
        return {
            "adversary": torch.cat([seen[: self.hunters], of_all], 1),
            "agent": torch.cat([seen[self.hunters :], of_others], 1),
        }
