"""Each loss, with none of its options set, finds the best policy and the true values.

Only the size of the networks, the length of the run and the learning rate are chosen for speed.
"""

import math

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from thorough import THOROUGH
from worked_tasks import (
    GAMMA,
    STATES,
    TASKS,
    Tasks,
    TeamTasks,
    mask,
    observation,
    states_of,
    throttle,
    true_value,
)

import rl_core
import rl_train
from rl_offpolicy import LazyTensorStorage, ReplayBuffer

CHOICE, RANGE = "choice", "range"
ON_POLICY = {
    "frames": 30_000,
    "env": {"num_envs": 32},
    "module": {"hidden": [32]},
    "collector": {"steps": 8},
    "learner": {"learning_rate": 0.015},
}
OFF_POLICY = {
    "frames": 6000,
    "env": {"num_envs": 16},
    "module": {"hidden": [48]},
    "learner": {"learning_rate": 0.003, "updates_per_frame": 0.25},
}
SKEWED, LIMIT, DELAYED, MASK, BOUNDS = TASKS
# The gamble's noise would drown out the others, and only a narrow Gaussian can aim.
TOGETHER = {
    CHOICE: [[SKEWED], [LIMIT, DELAYED, MASK]],
    RANGE: [[SKEWED], [LIMIT, DELAYED], [BOUNDS]],
}
VARIANTS = {"ppo-kl", "ppo", "redq", "tqc", "crossq", "flash-sac", "masac", "qmix", "cql"}
VARIANTS |= {"maddpg", "cispo"}


def cases(losses):
    """Without --thorough, each has one kind of action, and a variant only the skewed rewards."""
    chosen = [
        pytest.param(loss, kind, tasks, id=f"{loss}-{kind}-{tasks[0]}")
        for index, (loss, kinds) in enumerate(losses.items())
        for kind in (kinds if THOROUGH else [kinds[index % len(kinds)]])
        for tasks in TOGETHER[kind][: 1 if loss in VARIANTS and not THOROUGH else None]
    ]
    return pytest.mark.parametrize(("loss", "kind", "tasks"), chosen)


def train(base, loss, kind, tasks, **overrides):
    env = {"id": Tasks, "tasks": tasks, "continuous": kind == RANGE, **base["env"]}
    recipe = {**base, "env": env, "loss": {"name": loss}, "optimizer": {"schedule": "linear"}}
    if SKEWED in tasks and base["learner"] is OFF_POLICY["learner"]:
        overrides["learner.learning_rate"] = 0.006
    return rl_train.train(recipe, overrides={"compile": False, **overrides}, quiet=True)


def seen(state, kind, copies=()):
    entries = {"observation": observation(state), "action_mask": mask(state)}
    entries = {key: np.broadcast_to(x, (*copies, *x.shape)).copy() for key, x in entries.items()}
    return entries["observation"] if kind == RANGE else entries


def assert_best(throttle_in, tasks, tolerance=0.2):
    best = {x: STATES[x].best for x in states_of(tasks) if STATES[x].best is not None}
    assert {state: throttle_in(state) for state in best} == pytest.approx(best, abs=tolerance)


def assert_values(value_in, expected):
    tolerance = 0.55 if "gamble" in expected else 0.2  # the median would be 3 off
    assert {state: float(value_in(state)) for state in expected} == pytest.approx(
        expected, abs=tolerance
    )


WITH_CRITIC = dict.fromkeys(("ppo-clip", "ppo-kl", "ppo", "a2c", "reinforce"), (CHOICE, RANGE))


@cases(WITH_CRITIC)
def test_a_policy_gradient_with_a_critic(loss, kind, tasks):
    overrides = {"collector.steps": 2} if loss in ("a2c", "reinforce") else {}
    if loss == "ppo" and BOUNDS in tasks:  # nothing limits its step, which can overshoot the bound
        overrides["learner.learning_rate"] = 0.005
    policy = rl_train.load_policy(train(ON_POLICY, loss, kind, tasks, **overrides))
    assert_best(lambda state: throttle(policy(seen(state, kind))), tasks)
    drawn = {x: throttle(policy.sample(seen(x, kind, [4000]))) for x in states_of(tasks)}
    assert_values(lambda x: policy.value(seen(x, kind)), {x: true_value(x, drawn) for x in drawn})


@cases(dict.fromkeys(("grpo", "cispo"), (CHOICE, RANGE)))
def test_a_policy_gradient_on_whole_episodes(loss, kind, tasks):
    """With no critic, nothing can stand in for the steps that a time limit cuts off."""
    tasks = [x for x in tasks if x != LIMIT]
    policy = rl_train.load_policy(train(ON_POLICY, loss, kind, tasks, **{"env.num_envs": 256}))
    assert_best(lambda state: throttle(policy(seen(state, kind))), tasks)


def best_values(tasks, kind, alpha=0.0):
    """A soft Q-value also has the entropy of the later states, which at best are indifferent."""
    bonus = GAMMA * alpha * math.log(2 if kind == RANGE else 3)
    later = {"time limit": 1, "now or later": 1 + GAMMA, "later": 1}
    return {x: STATES[x].value + bonus * later.get(x, 0) for x in states_of(tasks)}


def long_enough(loss, tasks):
    """A value takes some hundreds of updates to get through the target networks, for each step."""
    if DELAYED not in tasks:
        return 7000 if SKEWED in tasks else 5000
    return 16_000 if loss == "td3" else 9000


Q_LEARNING = {
    "dqn": [CHOICE],
    "distributional-dqn": [CHOICE],
    "ddpg": [RANGE],
    "td3": [RANGE],
    "sac": [CHOICE, RANGE],
    "redq": [CHOICE, RANGE],
    "tqc": [RANGE],
    "crossq": [RANGE],
    "flash-sac": [RANGE],
}
SIZES = {
    "crossq": {"module.critic_hidden": [48]},
    "flash-sac": {"module.hidden": [16] * 3, "module.critic_hidden": [24] * 3},
}


@cases(Q_LEARNING)
def test_an_off_policy_loss(loss, kind, tasks):
    sizes = SIZES.get(loss, {})
    run = train(OFF_POLICY, loss, kind, tasks, frames=long_enough(loss, tasks), **sizes)
    policy = rl_train.load_policy(run)
    assert_best(lambda state: throttle(policy(seen(state, kind))), tasks)
    expected = best_values(tasks, kind, run.metrics.get("alpha", 0))
    assert_values(lambda state: policy.value(seen(state, kind)), expected)


@cases({"pqn": [CHOICE]})
def test_q_learning_on_fresh_batches(loss, kind, tasks):
    policy = rl_train.load_policy(train(ON_POLICY, loss, kind, tasks))
    assert_best(lambda state: throttle(policy(seen(state, kind))), tasks)
    assert_values(lambda state: policy.value(seen(state, kind)), best_values(tasks, kind))


@cases({"vdn": [CHOICE], "qmix": [CHOICE], "maddpg": [RANGE], "masac": [RANGE]})
def test_a_teams_loss(loss, kind, tasks):
    env = {"name": "pettingzoo", "id": TeamTasks, **OFF_POLICY["env"]}
    run = train(OFF_POLICY | {"env": env}, loss, kind, tasks, frames=long_enough(loss, tasks))
    policy = rl_train.load_policy(run)

    def both(state):
        return dict.fromkeys(TeamTasks.possible_agents, seen(state, kind))

    def value(state):
        own = torch.tensor([float(x) for x in policy.value(both(state)).values()])
        if loss != "qmix":
            return own.sum() if loss == "vdn" else own.mean()
        team = {
            "observation": torch.from_numpy(observation(state)).expand(1, 2, -1),
            "chosen_action_value": own.view(1, 2, 1),
        }
        return policy.module.mixer_network["agent"](TensorDict(team, [1]))["chosen_action_value"]

    assert_best(lambda state: np.mean([throttle(x) for x in policy(both(state)).values()]), tasks)
    assert_values(value, best_values(tasks, kind, run.metrics.get("agent/alpha", 0)))


def save_steps(kind, tasks, policy=None):
    env = rl_core.make("env", "gym", id=Tasks, tasks=tasks, continuous=kind == RANGE, num_envs=16)
    env.set_seed(0)
    steps = ReplayBuffer(storage=LazyTensorStorage(16_000))
    steps.extend(rl_core.rollout(env, 1000, policy, break_when_any_done=False))
    steps.save("steps.safetensors")
    return {
        "learner.dataset": "steps.safetensors",
        "frames": 2000 if DELAYED in tasks else 800,
        "learner.updates_per_frame": 1,
    }


@cases({"iql": [CHOICE, RANGE], "cql": [RANGE]})
def test_an_offline_loss_on_random_play(loss, kind, tasks):
    """Both keep near their data, so a value lies between that of random play and the best."""
    policy = rl_train.load_policy(train(OFF_POLICY, loss, kind, tasks, **save_steps(kind, tasks)))
    assert_best(lambda state: throttle(policy(seen(state, kind))), tasks, 0.3)
    random = np.linspace(0, 1, 101) if kind == RANGE else np.array([0, 1, 0])
    drawn = dict.fromkeys(STATES, random) | ({} if kind == RANGE else {"masked": np.array([0, 1])})
    for state in states_of(tasks):
        value = policy.value(seen(state, kind))
        assert true_value(state, drawn) - 0.3 < value < STATES[state].value + 0.3, state


@cases({"bc": [RANGE, CHOICE]})
def test_cloning_the_best_policy(loss, kind, tasks):
    best = torch.tensor([state.best or 0.0 for state in STATES.values()] + [0.0])

    def expert(td):
        u = td["observation"] @ best
        return td.set("action", 2 + 2 * u[:, None] if kind == RANGE else u.long())

    run = train(OFF_POLICY, loss, kind, tasks, **save_steps(kind, tasks, expert) | {"frames": 300})
    policy = rl_train.load_policy(run)
    assert_best(lambda state: throttle(policy(seen(state, kind))), tasks, 0.05)
    with pytest.raises(rl_core.UsageError, match="did not train its critic"):
        policy.value(seen("prize", kind))


def test_no_shipped_loss_is_left_out():
    """`sft`, `dpo` and `gkd` learn from a language model's data, which their own tests cover."""
    plugins = (x for x in rl_core.list_plugins() if x.name.startswith("rl-"))
    shipped = {x.name for plugin in plugins for x in plugin.components if x.kind == "loss"}
    others = {"grpo", "cispo", "vdn", "qmix", "maddpg", "masac", "iql", "cql", "bc", "pqn", "sft"}
    others |= {"dpo", "gkd"}
    shipped -= {"distill"}  # it learns a teacher's actions, whatever the rewards
    assert shipped == {*WITH_CRITIC, *Q_LEARNING, *others}
