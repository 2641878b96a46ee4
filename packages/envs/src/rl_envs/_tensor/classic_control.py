"""The classic control tasks, with Gymnasium's constants, rewards and time limits."""

import math

import torch
from torch import Tensor

from rl_core import Bounded, Categorical, Spec
from rl_envs._tensor.task import TensorRandom, TensorTask


def _within(*limits: float) -> Bounded:
    return Bounded([-x for x in limits], limits)


def _wrapped(angle: Tensor) -> Tensor:
    return (angle + math.pi) % (2 * math.pi) - math.pi


class CartPole(TensorTask):
    """Push a cart left or right to keep a pole upright (Barto, Sutton and Anderson 1983).

    The state is the cart's position and speed, and the pole's angle and its rate.

    Args:
        sutton_barto_reward: Pay -1 for a fall, in place of 1 for each step.
    """

    observation_spec = _within(4.8, math.inf, math.radians(24), math.inf)
    action_spec = Categorical(2)
    max_episode_steps = 500
    gravity, masscart, masspole, force_mag = 9.8, 1.0, 0.1, 10.0
    length = 0.5  # half of the pole's
    tau = 0.02  # seconds in a step

    def __init__(self, *, sutton_barto_reward: bool = False) -> None:
        self.sutton_barto_reward = sutton_barto_reward

    def reset(self, rng: TensorRandom) -> Tensor:
        return rng.uniform(-0.05, 0.05, 4)

    def step(
        self, state: Tensor, action: Tensor, rng: TensorRandom
    ) -> tuple[Tensor, Tensor, Tensor]:
        _, speed, angle, spin = state.unbind()
        sin, cos = angle.sin(), angle.cos()
        mass = self.masscart + self.masspole
        share = self.masspole / mass
        push = (2 * action - 1) * (self.force_mag / mass) + share * self.length * spin**2 * sin
        turn = (self.gravity * sin - push * cos) / (self.length * (4 / 3 - share * cos**2))
        rates = torch.stack([speed, push - share * self.length * turn * cos, spin, turn])
        state = state + self.tau * rates
        fallen = (state[0].abs() > 2.4) | (state[2].abs() > math.radians(12))
        return state, -fallen.float() if self.sutton_barto_reward else torch.ones(()), fallen


class Pendulum(TensorTask):
    """Swing a pendulum up and hold it. The state is its angle from upright, and that angle's rate.

    Args:
        g: The acceleration of gravity.
    """

    observation_spec = _within(1, 1, 8)
    action_spec = _within(2)
    max_episode_steps = 200
    dt = 0.05

    def __init__(self, *, g: float = 10.0) -> None:
        self.g = g

    def reset(self, rng: TensorRandom) -> Tensor:
        return torch.stack([rng.uniform(-math.pi, math.pi), rng.uniform(-1, 1)])

    def step(self, state: Tensor, action: Tensor, rng: TensorRandom) -> tuple[Tensor, Tensor, bool]:
        (angle, spin), torque = state.unbind(), action[0]
        cost = _wrapped(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        # A uniform rod of unit mass and length has a moment of inertia of 1/3 about its end.
        spin = (spin + 3 * self.dt * (self.g / 2 * angle.sin() + torque)).clamp(-8, 8)
        return torch.stack([angle + self.dt * spin, spin]), -cost, False

    def observe(self, state: Tensor) -> Tensor:
        return torch.stack([state[0].cos(), state[0].sin(), state[1]])


class MountainCar(TensorTask):
    """Rock a weak car out of a valley (Moore 1990). The state is its position and speed.

    Args:
        goal_velocity: The least speed at which it must reach the top.
    """

    observation_spec = Bounded([-1.2, -0.07], [0.6, 0.07])
    action_spec: Spec = Categorical(3)
    max_episode_steps = 200
    force, gravity, goal_position = 0.001, 0.0025, 0.5

    def __init__(self, *, goal_velocity: float = 0.0) -> None:
        self.goal_velocity = goal_velocity

    def reset(self, rng: TensorRandom) -> Tensor:
        return torch.stack([rng.uniform(-0.6, -0.4), torch.zeros(())])

    def step(
        self, state: Tensor, action: Tensor, rng: TensorRandom
    ) -> tuple[Tensor, Tensor, Tensor]:
        state, arrived = self._drive(state, action - 1)
        return state, -torch.ones(()), arrived

    def _drive(self, state: Tensor, throttle: Tensor) -> tuple[Tensor, Tensor]:
        position, speed = state.unbind()
        speed = (speed + self.force * throttle - self.gravity * (3 * position).cos()).clamp(
            -0.07, 0.07
        )
        position = (position + speed).clamp(-1.2, 0.6)
        speed = speed.where(position > -1.2, speed.clamp(min=0))  # it stops dead at the left wall
        arrived = (position >= self.goal_position) & (speed >= self.goal_velocity)
        return torch.stack([position, speed]), arrived


class MountainCarContinuous(MountainCar):
    """The same with a throttle, whose use costs. Arriving pays 100."""

    action_spec = _within(1)
    max_episode_steps = 999
    force, goal_position = 0.0015, 0.45

    def step(
        self, state: Tensor, action: Tensor, rng: TensorRandom
    ) -> tuple[Tensor, Tensor, Tensor]:
        state, arrived = self._drive(state, action[0])
        return state, 100.0 * arrived - 0.1 * action[0] ** 2, arrived


class Acrobot(TensorTask):
    """Swing the tip of two links above their pivot, by a torque between them (Sutton 1996).

    The state is the two joints' angles and their rates. Each link has unit mass, length and moment
    of inertia, with its centre of mass in the middle.
    """

    observation_spec = _within(1, 1, 1, 1, 4 * math.pi, 9 * math.pi)
    action_spec = Categorical(3)
    max_episode_steps = 500
    gravity, dt = 9.8, 0.2

    def reset(self, rng: TensorRandom) -> Tensor:
        return rng.uniform(-0.1, 0.1, 4)

    def step(
        self, state: Tensor, action: Tensor, rng: TensorRandom
    ) -> tuple[Tensor, Tensor, Tensor]:
        slopes = [self._rates(state, action - 1)]  # one step of fourth-order Runge-Kutta
        for share in (0.5, 0.5, 1.0):
            slopes.append(self._rates(state + share * self.dt * slopes[-1], action - 1))
        state = state + self.dt / 6 * (slopes[0] + 2 * (slopes[1] + slopes[2]) + slopes[3])
        upper, lower = _wrapped(state[0]), _wrapped(state[1])
        spins = state[2].clamp(-4 * math.pi, 4 * math.pi), state[3].clamp(-9 * math.pi, 9 * math.pi)
        high = -upper.cos() - (upper + lower).cos() > 1
        return torch.stack([upper, lower, *spins]), high.float() - 1, high

    def observe(self, state: Tensor) -> Tensor:
        upper, lower, *spins = state.unbind()
        return torch.stack([upper.cos(), upper.sin(), lower.cos(), lower.sin(), *spins])

    def _rates(self, state: Tensor, torque: Tensor) -> Tensor:
        """Solves `M a = f` for the joints' accelerations, where `M` is the 2 by 2 mass matrix."""
        upper, lower, upper_spin, lower_spin = state.unbind()
        m11, m12, m22 = 3.5 + lower.cos(), 1.25 + lower.cos() / 2, 1.25
        coriolis, hanging = lower.sin() / 2, self.gravity / 2 * (upper + lower).sin()
        f1 = coriolis * lower_spin * (lower_spin + 2 * upper_spin) - hanging
        f1 = f1 - 1.5 * self.gravity * upper.sin()
        f2 = torque - coriolis * upper_spin**2 - hanging
        determinant = m11 * m22 - m12**2
        turns = (m22 * f1 - m12 * f2) / determinant, (m11 * f2 - m12 * f1) / determinant
        return torch.stack([upper_spin, lower_spin, *turns])
