"""Hindsight experience replay."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import torch
from annotated_types import Interval
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor

from rl_core import Env, UsageError, checked, optional
from rl_offpolicy._replay.buffer import ReplayBuffer
from rl_offpolicy._replay.goal_rules import GoalRules, extra_reward
from rl_offpolicy._replay.rows import (
    DONE,
    REWARD,
    TERMINATED,
    TRUNCATED,
    Columns,
    Key,
    name,
    to_columns,
    to_tensordict,
)
from rl_offpolicy._replay.samplers import SliceSampler

GOAL: Key = ("observation", "desired_goal")
NEXT_GOAL: Key = ("next", *GOAL)
ACHIEVED: Key = ("next", "observation", "achieved_goal")
_ALL_THE_WAY = 10**9


class HindsightReplayBuffer(ReplayBuffer):
    """Samples steps as if their goal had been one that their episode did achieve.

    Andrychowicz et al. 2017, arXiv:1707.01495. The stored rows stay as they were. Whatever a
    step paid beyond the reward of its goal, it also pays with the new one.

    Args:
        env: Its observation has `achieved_goal` and `desired_goal`, and it gives the new rewards.
            A Gymnasium env does so by `compute_reward`, and by `compute_terminated` if it has that.
        n_sampled_goal: How many steps get a new goal for each that keeps its own.
        goal_selection_strategy: The new goal is what was achieved in this step or a later one
            ("future"), in the episode's last ("final"), or in any of its steps ("episode").
    """

    in_keys: Sequence[NestedKey] = (GOAL, NEXT_GOAL, ACHIEVED, REWARD, TERMINATED, ("next", "info"))

    @checked
    def __init__(
        self,
        env: Env,
        *,
        n_sampled_goal: Annotated[float, Interval(ge=0, le=10**6)] = 4,
        goal_selection_strategy: Literal["future", "final", "episode"] = "future",
        **options: Any,
    ) -> None:
        specs = dict(env.observation_spec.leaves())
        achieved, desired = specs.get(ACHIEVED[1:]), specs.get(GOAL)
        if achieved is None or desired is None or achieved.shape != desired.shape:
            raise UsageError(
                "hindsight replay needs one agent whose observation is a dict with achieved_goal "
                f"and desired_goal of one shape, and the env has {', '.join(map(name, specs))}"
            )
        if isinstance(options.get("sampler"), SliceSampler):
            raise UsageError("hindsight replay gives each step its own goal, and so breaks slices")
        self._env = optional.Env(env)
        self._env.score_goals(env.observation_spec.unbatched(len(env.batch_size)).zero(0))
        super().__init__(**options)
        self.n_sampled_goal, self.goal_selection_strategy = n_sampled_goal, goal_selection_strategy
        self._rules = GoalRules()

    def extend(self, data: TensorDictBase | Sequence[TensorDictBase]) -> Tensor:
        if len(self) and isinstance(data, TensorDictBase):  # a stored run keeps to its entries
            new = {*to_columns(data.select(("next", "info"), strict=False))} - {
                *self.storage.layout
            }
            data = data.exclude(*new) if new else data
        slots = super().extend(data)
        self._study(slots)
        return slots

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._rules = GoalRules()
        for slots in torch.arange(len(self)).split(4096):
            self._study(slots)

    def sample(
        self, batch_size: int | None = None, *, n_steps: int = 1, gamma: float | None = None
    ) -> TensorDict:
        """As a `ReplayBuffer`'s, with new goals, rewards and endings in some of the rows."""
        sample = super().sample(batch_size, n_steps=n_steps, gamma=gamma)
        share = self.n_sampled_goal / (self.n_sampled_goal + 1)
        (chosen,) = (torch.rand(len(sample)) < share).nonzero(as_tuple=True)
        if len(chosen):
            columns = to_columns(sample)
            relabelled = self._relabelled(sample["index"][chosen], n_steps, gamma)
            for key in relabelled.keys() & columns.keys():
                column = columns[key]
                column.index_copy_(0, chosen.to(column.device), relabelled[key].to(column))
        return sample

    def _relabelled(self, slots: Tensor, n_steps: int, gamma: float | None) -> Columns:
        goals = self.storage.read(self._goal_slots(slots), [ACHIEVED])[ACHIEVED]
        path, counts = self.follow(slots, n_steps)
        steps = self._following(path.flatten())
        steps |= self._outcomes(steps, goals.repeat_interleave(n_steps, 0))
        # An n-step return stops where the new goal would have ended the episode.
        ended = steps[TERMINATED].cpu().view(path.shape)
        taken = (torch.arange(n_steps) < counts[:, None]) & (ended.cumsum(1) == ended)
        discounts = taken * (1.0 if gamma is None else gamma) ** torch.arange(n_steps)
        last = torch.arange(len(slots)) * n_steps + taken.sum(1) - 1
        return {key: x[last.to(x.device)] for key, x in steps.items()} | {
            GOAL: goals,
            REWARD: (steps[REWARD].cpu().view(path.shape) * discounts).sum(1, keepdim=True),
            ("steps_to_next_obs",): taken.sum(1, keepdim=True),
        }

    def _goal_slots(self, slots: Tensor) -> Tensor:
        """Of an episode that is still going, or partly overwritten, the stored steps count."""
        last, later = self.move(slots, _ALL_THE_WAY)
        if self.goal_selection_strategy == "final":
            return last
        earlier = torch.zeros_like(later)
        if self.goal_selection_strategy == "episode":
            _, earlier = self.move(slots, -_ALL_THE_WAY)
        draws = torch.rand(len(slots), dtype=torch.float64) * (earlier + 1 + later)
        return self.move(slots, draws.long() - earlier)[0]

    def _outcomes(self, steps: Columns, goals: Tensor) -> Columns:
        """The entries of `next` that differ with these goals."""
        relabelled = steps | {NEXT_GOAL: goals}
        scores = self._score(relabelled)
        reward = scores["reward"].to(steps[REWARD])
        if self._rules.has_extras:
            reward = reward + extra_reward(steps[REWARD], self._score(steps)["reward"])
        changes = {NEXT_GOAL: goals, REWARD: reward}
        if "terminated" not in scores and not self._rules.ends_at_goal:
            return changes
        ended = steps[TERMINATED].clone()
        # An ending that was not the old goal's doing, such as a crash, stays.
        if len(last := ended.flatten().nonzero().flatten()):
            endings = {key: x[last] for key, x in steps.items()}
            ended[last] = ~self._reached(endings, self._score(endings)).to(ended)
        changes[TERMINATED] = terminated = ended | self._reached(relabelled, scores).to(ended)
        changes[DONE] = steps[DONE] | terminated
        if TRUNCATED in steps:
            changes[TRUNCATED] = steps[TRUNCATED] | (steps[DONE] & ~terminated)
        return changes

    def _following(self, slots: Tensor) -> Columns:
        layout = self.storage.layout
        for key in (
            x for x in (GOAL, NEXT_GOAL, ACHIEVED, REWARD, TERMINATED, DONE) if x not in layout
        ):
            raise UsageError(f"hindsight replay needs rows with {name(key)}")
        return self.storage.read(slots, [key for key in layout if key[0] == "next"])

    def _score(self, steps: Columns) -> TensorDictBase:
        read = {key[1:]: x for key, x in steps.items() if key[1] in ("observation", "info")}
        return self._env.score_goals(to_tensordict(read, len(steps[REWARD])))

    def _reached(self, steps: Columns, scores: TensorDictBase) -> Tensor:
        """Where the env does not say, a goal is reached if it scores as the achieved one would."""
        if "terminated" in scores:
            return scores["terminated"]
        return scores["reward"] == self._score(steps | {NEXT_GOAL: steps[ACHIEVED]})["reward"]

    def _study(self, slots: Tensor) -> None:
        if len(slots):
            steps = self._following(slots)
            scores = self._score(steps)
            keys = [key for key in self.storage.layout if key[0] == "action"][:1]
            action = self.storage.read(slots, keys)[keys[0]] if keys else steps[REWARD] * 0
            self._rules.add_rewards(
                steps[REWARD], scores["reward"], action, steps[ACHIEVED], steps[NEXT_GOAL]
            )
            if "terminated" not in scores:
                self._rules.add_endings(self._reached(steps, scores).cpu(), steps[TERMINATED].cpu())
