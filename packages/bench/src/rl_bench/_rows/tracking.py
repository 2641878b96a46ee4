"""A cheap simulator of a legged robot's sizes, so that a row times the trainer and not physics."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

_JOINTS = 12


class Tracking:
    """Twelve coupled joints of hidden strength are to reach commanded angles.

    It has the interface of rsl_rl's `VecEnv`. An episode ends when a joint is bent too far.
    """

    num_actions, max_episode_length = _JOINTS, 100

    def __init__(self, num_envs: int, device: str = "cpu") -> None:
        self.num_envs, self.device, self.cfg = num_envs, device, dict[str, Any]()
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.int64, device=device)
        own = torch.eye(_JOINTS, device=device)
        self._coupling = own + 0.5 * own.roll(1, 0)
        self._state = self._first_state()

    def _first_state(self) -> Tensor:
        """Angles, speeds, commands, the last action and strengths."""
        state = torch.zeros(self.num_envs, 5, _JOINTS, device=self.device)
        state[:, 2].uniform_(-1, 1)
        state[:, 4].uniform_(0.5, 1.5)
        return state

    def get_observations(self) -> TensorDict:
        groups = {"policy": self._state[:, :4].flatten(1), "privileged": self._state[:, 4]}
        return TensorDict(groups, [self.num_envs])

    def step(self, actions: Tensor) -> tuple[TensorDict, Tensor, Tensor, dict[str, Any]]:
        angle, speed, command, _, strength = self._state.unbind(1)
        speed = 0.8 * speed + 0.2 * strength * (actions.clamp(-3, 3) @ self._coupling)
        angle = angle + 0.1 * speed
        error = (angle - command).square().mean(1)
        reward = 0.02 * ((-2 * error).exp() - 0.01 * actions.square().mean(1))
        self.episode_length_buf += 1
        broken = angle.abs().amax(1) > 3
        time_outs = (self.episode_length_buf >= self.max_episode_length) & ~broken
        done = broken | time_outs
        state = torch.stack([angle, speed, command, actions, strength], 1)
        self._state = self._first_state().where(done[:, None, None], state)
        self.episode_length_buf.masked_fill_(done, 0)
        return self.get_observations(), reward, done, {"time_outs": time_outs}
