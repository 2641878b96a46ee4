"""A four-legged robot that is to follow a commanded velocity, whatever its mass and its grip."""

from pathlib import Path

import numpy as np

from rl_core import Bounded
from rl_envs import MujocoTask

FEET = ("FL", "FR", "RL", "RR")


class Quadruped(MujocoTask):
    model = Path(__file__).with_name("quadruped.xml")
    keyframe = "stand"
    frame_skip = 2  # 50 actions a second
    max_episode_steps = 500
    action_spec = Bounded(-4, 4, 12)  # in quarters of a radian from the standing pose

    def __init__(self, top_speed: float = 1.0, noise: float = 1.0):
        self.top_speed, self.noise = top_speed, noise

    def setup(self, sim):
        self.pose = sim.model.key("stand").qpos[7:].copy()
        self.trunk = sim.model.body("trunk").id
        self.feet = [sim.model.geom(name).id for name in FEET]
        self.command = np.zeros((sim.nsim, 3))  # forwards, leftwards, and the rate of turning left
        self.payload, self.friction = np.zeros((2, sim.nsim))
        self.action, self.previous = np.zeros((2, sim.nsim, 12))

    def reset(self, sim, rows, rng):
        count = len(rows)
        self.payload[rows] = rng.uniform(-1, 3, count)
        self.friction[rows] = rng.uniform(0.4, 1.2, count)
        mass = sim.model.body_mass[self.trunk] + self.payload[rows]
        sim.expand("body_mass")[rows, self.trunk] = mass
        sim.expand("geom_friction")[rows[:, None], self.feet, 0] = self.friction[rows, None]
        sim.qpos[rows, 7:] += rng.uniform(-0.1, 0.1, (count, 12))
        self.command[rows] = self.draw_commands(count, rng)
        self.action[rows] = self.previous[rows] = 0

    def draw_commands(self, count, rng):
        return rng.uniform(-1, 1, (count, 3)) * [self.top_speed, self.top_speed / 2, 1]

    def act(self, sim, action, rng):
        self.previous[:], self.action[:] = self.action, action
        sim.ctrl[:] = self.pose + action / 4

    def observe(self, sim, rng):
        joints = [sim.qpos[:, 7:] - self.pose, sim.qvel[:, 6:] / 10]
        exact = np.hstack([sim.qvel[:, 3:6] / 4, self.rotation(sim)[:, 2], *joints])
        noisy = exact + self.noise * rng.uniform(-0.02, 0.02, exact.shape)
        hidden = [self.velocity(sim), sim.qpos[:, 2], self.payload, self.friction]
        return {
            "senses": np.hstack([noisy, self.action]),  # a gyroscope, the way up, and the joints
            "command": self.command,
            "privileged": np.column_stack(hidden),
        }

    def rewards(self, sim):
        speed_error, turn_error = self.errors(sim)
        return {
            "speed": np.exp(-4 * speed_error**2),
            "turn": 0.5 * np.exp(-4 * turn_error**2),
            "bounce": -0.5 * sim.qvel[:, 2] ** 2 - 0.02 * (sim.qvel[:, 3:5] ** 2).sum(1),
            "tilt": -2 * (self.rotation(sim)[:, 2, :2] ** 2).sum(1),
            "pose": -0.1 * ((sim.qpos[:, 7:] - self.pose) ** 2).sum(1),
            "jerk": -0.005 * ((self.action - self.previous) ** 2).sum(1),
        }

    def terminated(self, sim):
        return (sim.qpos[:, 2] < 0.15) | (self.rotation(sim)[:, 2, 2] < 0.5)

    def info(self, sim):
        return dict(zip(("speed_error", "turn_error"), self.errors(sim), strict=True))

    def errors(self, sim):
        speed = np.linalg.norm(self.velocity(sim)[:, :2] - self.command[:, :2], axis=1)
        return speed, np.abs(sim.qvel[:, 5] - self.command[:, 2])

    def rotation(self, sim):
        return sim.site_xmat.reshape(-1, 3, 3)

    def velocity(self, sim):
        """The trunk's, along its own axes."""
        return np.einsum("nij,ni->nj", self.rotation(sim), sim.qvel[:, :3])
