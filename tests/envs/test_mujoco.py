"""A task of one's own on MuJoCo's batch."""

import collections
import ctypes
import runpy
from pathlib import Path

import gymnasium
import mujoco
import numpy as np
import pytest
import torch
from runs import assert_same_run, rows

import rl_core
import rl_train
from rl_bench._rows.robots import HalfCheetah
from rl_core import UsageError
from rl_core.testing import check_env
from rl_envs import GymEnv, MujocoEnv, MujocoTask

QUADRUPED = Path(__file__).parents[2] / "examples/quadruped/quadruped.py"


class Puck(MujocoTask):
    """A mass on a rail, whose pushes come a step late."""

    model = """<mujoco><option timestep="0.1"/><worldbody><body name="puck">
        <joint name="x" type="slide" axis="1 0 0"/><geom size="0.1" mass="1"/>
        </body></worldbody><actuator><motor joint="x" ctrlrange="-1 1"/></actuator></mujoco>"""
    max_episode_steps = 7

    def setup(self, sim):
        self.speed = sim.qvel  # which looks into the simulation
        self.late = collections.deque([np.zeros((sim.nsim, 1))])
        self.both = np.zeros((sim.nsim, 2))
        self.mass, self.before = self.both.T

    def reset(self, sim, rows, rng):
        self.mass[rows] = rng.uniform(1, 5, len(rows))
        sim.expand("body_mass")[rows, 1] = self.mass[rows]
        sim.qpos[rows] = rng.normal(size=(len(rows), 1))
        self.late[0][rows] = self.before[rows] = 0

    def act(self, sim, action, rng):
        self.before[:] = sim.xpos[:, 1, 0]
        self.late.append(action)
        sim.ctrl[:] = self.late.popleft()

    def observe(self, sim, rng):
        return {"speed": self.speed, "both": self.both, "noise": rng.random(sim.nsim)}

    def rewards(self, sim):
        return {"alive": 1, "progress": sim.xpos[:, 1, 0] - self.before}

    def terminated(self, sim):
        return sim.qpos[:, 0] > 1


RECIPE = {
    "frames": 160,
    "env": {"name": "mujoco", "id": Puck, "num_envs": 4},
    "module": {"hidden": [8]},
    "collector": {"steps": 5},
    "optimizer": {"schedule": "constant"},
}


def play(env, steps, action=None):
    env.set_seed(0)
    torch.manual_seed(0)
    policy = action and (lambda td: td.set("action", env.action_spec.zero() + action))
    return rl_core.rollout(env, steps, policy, break_when_any_done=False)


def test_it_keeps_the_protocol():
    check_env(MujocoEnv(Puck, num_envs=3))
    check_env(MujocoEnv(runpy.run_path(QUADRUPED)["Quadruped"], num_envs=2), steps=10)


def test_halfcheetah_follows_gymnasiums():
    env, theirs = MujocoEnv(HalfCheetah, num_envs=2), gymnasium.make("HalfCheetah-v5").unwrapped
    td = rl_core.reset(env)
    theirs.set_state(env.sim.qpos[1], env.sim.qvel[1])
    for action in env.action_spec.rand(20):
        step, td = rl_core.step_and_maybe_reset(env, td.set("action", action))
        observation, reward, *_, info = theirs.step(action[1].numpy())
        np.testing.assert_allclose(step["next", "observation"][1], observation, atol=1e-4)
        assert step["next", "reward"][1].item() == pytest.approx(reward, abs=1e-4)
        assert step["next", "info", "reward.ctrl"][1].item() == pytest.approx(info["reward_ctrl"])


def test_each_copy_moves_by_its_own_mass_on_any_number_of_threads():
    steps = play(MujocoEnv(Puck, num_envs=16, threads=1), 20, action=-3)
    assert (steps == play(MujocoEnv(Puck, num_envs=16, threads=2), 20, action=-3)).all()
    mass, pushed = steps["observation", "both"][..., :1], ~steps["is_init"]
    gain = steps["next", "observation", "speed"] - steps["observation", "speed"]
    torch.testing.assert_close(gain, -0.1 * pushed / mass)
    assert len(mass.unique()) > 32


def test_a_run_resumes_exactly_and_logs_each_term():
    whole = rl_train.train(RECIPE)
    assert_same_run(
        whole, rl_train.resume(rl_train.train(RECIPE, overrides={"frames": 60}), frames=160)
    )
    for row in (row for row in rows(whole) if row["episodes"]):
        assert row["info_sum/reward.alive"] == row["length_mean"]
        total = row["info_sum/reward.alive"] + row["info_sum/reward.progress"]
        assert row["return_mean"] == pytest.approx(total, abs=1e-5)


def test_workers_step_it_too():
    run = rl_train.train(RECIPE, overrides={"env.num_workers": 2, "eval_frames": 80})
    assert run.metrics["eval/info_mean/reward.alive"] == 1
    assert run.metrics["log/unstable"] == 0


def test_a_task_that_hides_part_of_the_simulation_is_not_saved_stale():
    env = MujocoEnv(Puck, num_envs=2)
    assert env.state_dict()
    env.task.views = [env.sim.qpos]
    assert env.state_dict() == {}


def test_a_copy_that_blows_up_is_truncated_and_counted():
    class Unstable(Puck):
        def act(self, sim, action, rng):
            sim.qvel[0] = 1e12

        def terminated(self, sim):
            return False

    mujoco.set_mju_user_warning(lambda text: None)
    env = MujocoEnv(Unstable, num_envs=2)
    steps = play(env, 3)
    mujoco.set_mju_user_warning(None)
    assert steps["next", "truncated"].sum(1).flatten().tolist() == [3, 0]
    assert not steps["next", "reward"][0].any()
    assert (steps["next", "observation"][0] == steps["observation"][0]).all()
    assert env.rl_log() == {"unstable": 3}


def test_a_model_may_be_a_spec():
    task = type("Task", (Puck,), {"model": mujoco.MjSpec.from_string(Puck.model)})
    assert (play(MujocoEnv(task, num_envs=2), 3) == play(MujocoEnv(Puck, num_envs=2), 3)).all()


@pytest.mark.parametrize(
    ("field", "addition"),
    [
        ("cfrc_int", '<sensor><accelerometer site="s"/></sensor>'),
        ("subtree_linvel", '<sensor><subtreelinvel body="puck"/></sensor>'),
        ("energy", '<option><flag energy="enable"/></option>'),
    ],
)
def test_a_field_is_refused_unless_mujoco_computes_it(field, addition):
    class Task(Puck):
        model = Puck.model.replace("</body>", '<site name="s"/></body>')

        def observe(self, sim, rng):
            return getattr(sim, field)

    with pytest.raises(UsageError, match=f"does not compute {field}"):
        MujocoEnv(Task, num_envs=2)
    Task.model = Task.model.replace("</mujoco>", f"{addition}</mujoco>")
    assert play(MujocoEnv(Task, num_envs=2), 4, action=1)["next", "observation"].any()


@pytest.mark.parametrize("field", ["qpos", "body_mass"])
def test_a_reset_may_not_disturb_the_episodes_that_go_on(field):
    class Task(Puck):
        def reset(self, sim, rows, rng):
            values = sim.qpos if field == "qpos" else sim.expand(field)
            values[:, -1] = rng.uniform(0.1, 0.5, sim.nsim)

        def terminated(self, sim):
            return np.arange(sim.nsim) == 0

    with pytest.raises(UsageError, match=f"changed {field} in copies whose episodes go on"):
        play(MujocoEnv(Task, num_envs=3), 3)


def heavier(self, sim, rows, rng):
    sim.model.body_mass[1] = 3


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"model": "absent.xml"}, "no model at absent.xml"),
        ({"model": "<mujoco><nonsense/></mujoco>"}, "cannot load the model"),
        ({"keyframe": "home"}, "names what its model lacks.*home"),
        ({"rewards": lambda self, sim: sim.qpos}, "must be a dict of terms"),
        ({"rewards": lambda self, sim: {"x": sim.xpos}}, "reward.x has shape"),
        ({"observe": lambda self, sim, rng: sim.qpos[0]}, "with 4 rows"),
        ({"observe": lambda self, sim, rng: sim.body("puck").cfrc_ext}, "not compute cfrc_ext"),
        ({"reset": heavier}, "wrote into sim.model"),
        ({"rewards": lambda self, sim: {"x": sim.qpos.sum()}}, "reward.x is one NumPy number"),
        ({"terminated": lambda self, sim: (sim.qpos > 1).any()}, "terminated is one NumPy number"),
        (
            {
                "model": Puck.model.replace("<motor", '<motor joint="x"/><motor'),
                "action_spec": rl_core.Bounded(-1, 1, 1),
                "act": MujocoTask.act,
            },
            "has 2 actuators",
        ),
    ],
)
def test_mistakes_are_named(members, message):
    with pytest.raises(UsageError, match=message):
        MujocoEnv(type("Task", (Puck,), members), num_envs=4)


def test_mujocos_profiler_is_off_only_while_the_copies_step():
    env, readings = MujocoEnv(Puck, num_envs=2), []
    td = rl_core.reset(env).set("action", env.action_spec.zero())
    clock = ctypes.CFUNCTYPE(ctypes.c_double)(lambda: readings.append(1) or 0.0)
    mujoco.set_mjcb_time(clock)
    try:
        env.step(td)
        assert not readings
        mujoco.mj_step(env.sim.model, mujoco.MjData(env.sim.model))
        assert readings
    finally:
        mujoco.set_mjcb_time(None)


def test_a_warning_about_a_gymnasium_model_is_not_repeated_for_each_copy():
    class Warns(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(2)

        def __init__(self):
            model = mujoco.MjModel.from_xml_string(Puck.model)
            data = mujoco.MjData(model)
            data.qvel[0] = np.nan
            mujoco.mj_step(model, data)

        def reset(self, *, seed=None, options=None):
            return 0, {}

        def step(self, action):
            return 0, 0.0, True, False, {}

    said = []
    mujoco.set_mju_user_warning(said.append)
    try:
        GymEnv(Warns, num_envs=5).close()
        for_five = len(said)
        GymEnv(Warns, num_envs=1).close()
        assert len(said) == 2 * for_five > 0
    finally:
        mujoco.set_mju_user_warning(None)
