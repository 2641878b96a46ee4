"""A student is given what its teacher would have done, and learns it."""

import shutil

import gymnasium
import pytest
import torch
from gymnasium import spaces
from levels import Keep
from runs import assert_same_run, untimed, weights

import rl_train
from rl_core import UsageError

ACTIONS = {
    "numbers": spaces.Box(-1, 1, (2,)),
    "choice": spaces.Discrete(3, start=-1),
    "parts": spaces.Dict(push=spaces.Box(-1, 1, (1,)), gear=spaces.Discrete(2, start=5)),
}
HISTORY = [{"name": "frame-stack", "N": 3}]


class Echo(gymnasium.Env):
    """`now` is random, and `before` is what it was a step ago. Episodes last 3 to 11 steps."""

    number = spaces.Box(-1, 1, (1,))
    observation_space = spaces.Dict(now=number, before=number, die=spaces.Discrete(6, start=1))

    def __init__(self, actions="numbers"):
        self.action_space = ACTIONS[actions]

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.left, self.now = self.np_random.integers(3, 12), self.draw()
        return {"now": self.now, "before": self.now, "die": 1}, {}

    def draw(self):
        return self.np_random.uniform(-1, 1, 1).astype("f")

    def step(self, action):
        before, self.now, self.left = self.now, self.draw(), self.left - 1
        seen = {"now": self.now, "before": before, "die": self.np_random.integers(1, 7)}
        return seen, 0.0, bool(self.left == 0), False, {}


class Sharpen:
    """Makes an untrained policy's actions depend strongly on what it sees."""

    def rl_iteration_end(self, run):
        run.components["module"].actor_network.network[-1].weight.data.normal_(std=0.3)


def recipe(**changes):
    env = {"id": Echo, "num_envs": 4}
    base = {"env": env, "module": {"hidden": [16]}, "collector": {"steps": 5}, "frames": 1}
    return {"recipe": base, "overrides": changes, "quiet": True}


def teacher(**changes):
    return rl_train.train(**recipe(**changes), out="teacher", hooks=[Sharpen()])


def student(frames, hooks=(), **changes):
    own = {"loss.name": "distill", "loss.teacher": "teacher", "frames": frames}
    return rl_train.train(**recipe(**own | changes), hooks=hooks)


class Labels:
    """Keeps each batch as the loss has labelled it."""

    def rl_run_start(self, run):
        loss, self.batches = run.components["loss"], []
        label = loss.before_batch
        loss.before_batch = lambda batch: (label(batch), self.batches.append(batch.clone()))


@pytest.mark.parametrize(
    ("actions", "of_teacher", "of_student"),
    [
        ("numbers", {}, {"env.transforms": HISTORY}),
        ("choice", {"env.transforms": HISTORY}, {"module.actor_keys": ["now"]}),
        ("parts", {"module.name": "recurrent", "env.transforms": HISTORY}, {}),
        ("numbers", {"module.name": "recurrent"}, {"collector.name": "async"}),
    ],
)
def test_the_labels_are_the_loaded_teachers_actions_episode_by_episode(
    actions, of_teacher, of_student
):
    policy = rl_train.load_policy(
        teacher(**of_teacher, **{"env.actions": actions}), transforms=True
    )
    student(160, [labels := Labels()], **of_student, **{"env.actions": actions})
    states, distinct = {}, set()
    for step in (step for batch in labels.batches for row in batch for step in row):
        seen = dict(step.get("raw_observation", step["observation"]).items())
        episode, seen["die"] = step["collector", "traj_ids"].item(), seen["die"] + 1
        action = policy(seen, states.get(episode))
        if policy.has_state:
            action, states[episode] = action
        if actions == "parts":
            assert step["teacher_action", "gear"] == action["gear"] - 5
            label, action = step["teacher_action", "push"], action["push"]
        else:
            label = step["teacher_action"] - (actions == "choice") * 1
        torch.testing.assert_close(label, action)
        distinct.add(label.sum().item())
    assert len(distinct) > 1


@pytest.mark.parametrize(
    ("actions", "changes", "learns"),
    [
        ("numbers", {"env.transforms": HISTORY}, True),
        ("numbers", {"module.name": "recurrent", "module.state_size": 16}, True),
        ("choice", {"env.transforms": HISTORY}, True),
        ("numbers", {}, False),
    ],
)
def test_a_student_infers_what_only_the_teacher_sees_from_its_past(actions, changes, learns):
    teacher(**{"module.actor_keys": ["before"], "env.actions": actions})
    changes |= {"env.actions": actions, "module.actor_keys": ["now"], "env.num_envs": 16}
    first, *_, last = untimed(student(6000, **changes, **{"learner.learning_rate": 0.02}))
    assert (last["loss_behavior"] < 0.12 * first["loss_behavior"]) == learns


def test_a_run_goes_on_exactly_and_exports_once_its_teacher_is_gone(cli):
    teacher(**{"module.name": "recurrent"})
    changes = {"optimizer.schedule": "constant", "env.transforms": HISTORY}
    whole, half = student(120, **changes), student(60, **changes)
    shutil.rmtree("teacher")
    assert_same_run(whole, rl_train.resume(half.directory, frames=120))
    shutil.rmtree(half.directory / "from-runs")
    assert cli("eval", half.directory, "--episodes", 2).status == 0
    assert rl_train.export(half.directory, "student.pt2", transforms=True).exists()
    with pytest.raises(UsageError, match="did not train its critic"):
        rl_train.load_policy(whole).value({})


class Groups(gymnasium.ObservationWrapper):
    """As in Isaac Lab, where the group `teacher` has what the teacher knew as `policy`."""

    def __init__(self):
        super().__init__(Echo())
        self.observation_space = spaces.Dict(now=Echo.number, teacher=Echo.number)

    def observation(self, seen):
        return {"now": seen["now"], "teacher": seen["before"]}


def test_a_teacher_reads_its_entry_under_another_name():
    policy = rl_train.load_policy(teacher(**{"module.actor_keys": ["now"]}))
    with pytest.raises(UsageError, match='has a group "teacher", but the teacher was trained on'):
        student(1, **{"env.id": lambda: Groups()})
    student(
        1,
        [labels := Labels()],
        **{"env.id": lambda: Groups(), "loss.teacher_keys": {"now": "teacher"}},
    )
    batch = labels.batches[0]
    assert torch.equal(batch["teacher_action"], policy({"now": batch["observation", "teacher"]}))


@pytest.mark.parametrize(("changes", "std"), [({}, 0.1), ({"module.log_std_init": -1}, 0.368)])
def test_ppo_goes_on_from_a_student(changes, std):
    teacher()
    run = rl_train.train(**recipe(init_from=str(student(20).directory), **changes))
    assert run.metrics["action_std"] == pytest.approx(std, abs=1e-3)


def test_compiled_it_is_the_same(graphs):
    teacher()
    eager, compiled = student(60), student(60, compile=True)
    assert "the update" in graphs
    torch.testing.assert_close(weights(eager), weights(compiled), atol=1e-5, rtol=1e-5)


def test_filler_steps_are_left_out():
    """CartPole's vector form spends a step on each reset."""
    cartpole = {"env.id": "CartPole-v1", "collector.steps": 64}
    policy = rl_train.load_policy(teacher(**cartpole))
    once = {"learner.epochs": 1, "learner.minibatch_size": "none"}
    run = student(1, [keep := Keep()], **cartpole, **once)
    steps = keep.batches[0][keep.batches[0]["mask"][..., 0]]
    expected = torch.nn.functional.cross_entropy(steps["logits"], policy(steps["observation"]))
    assert len(steps) < 256
    assert run.metrics["loss_behavior"] == pytest.approx(expected.item(), abs=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss.teacher": "absent"}, "must be a run, and there is none at absent"),
        ({"loss.teacher_keys": {"soon": "now"}}, "teacher_keys has 'soon', but the teacher reads"),
        ({"loss.checkpoint": 7}, "has no checkpoint 7"),
        ({"env.id": "CartPole-v1"}, "does not fit this env: 'observation.before' was"),
        ({"env.actions": "choice"}, r"'action' was of shape \[2\] in its training"),
        ({"env.id": "Pendulum-v1", "env.wrappers": ["NormalizeObservation"]}, "own statistics"),
        ({"module.name": "deterministic-actor-critic"}, "a student needs a distribution"),
    ],
)
def test_mistakes_are_named(changes, message):
    teacher()
    with pytest.raises(UsageError, match=message):
        student(1, **changes)
