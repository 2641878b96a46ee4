import copy
from typing import NamedTuple

import gymnasium
import numpy as np
import pytest
import scipy.stats
import torch
from torch.testing import assert_close

import rl_core
import rl_train
from rl_core import Bounded, Categorical, Composite, Unbounded, UsageError
from rl_core.testing import check_env
from rl_envs import TensorEnv, TensorTask

IDS = ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"]
SPREADS = {  # of states, wide enough to meet every limit and ending
    "CartPole": [2.5, 3, 0.22, 3],
    "Pendulum": [10, 8],
    "Acrobot": [np.pi, np.pi, 6, 12],
    "MountainCar": [0.9, 0.07],
}


@pytest.mark.parametrize(
    ("id", "options"),
    [
        *((id, {}) for id in IDS),
        ("CartPole-v1", {"sutton_barto_reward": True}),
        ("Pendulum-v1", {"g": 3.0}),
        ("MountainCar-v0", {"goal_velocity": 0.03}),
    ],
)
def test_a_step_is_gymnasiums_from_the_same_state(id, options):
    ours, theirs = TensorEnv(id, num_envs=200, **options), gymnasium.make(id, **options)
    assert ours.max_episode_steps == theirs.spec.max_episode_steps
    spec, theirs = ours.observation_spec["observation"].unbatched(1), theirs.unwrapped
    assert_close(spec.low.numpy(), theirs.observation_space.low)
    assert_close(spec.high.numpy(), theirs.observation_space.high)
    spread = torch.tensor(next(x for name, x in SPREADS.items() if id.startswith(name)))
    td, endings = ours.reset(), 0
    ours.state = (torch.rand(200, len(spread)) * 2 - 1) * spread
    if id.startswith("MountainCar"):
        ours.state = ours.state - torch.tensor([0.3, 0])
    for _ in range(5):
        states, actions = ours.state, ours.action_spec.rand()
        found, expected = ours.step(td.set("action", actions))["next"], []
        for state, action in zip(states.double().numpy(), actions.numpy(), strict=True):
            theirs.reset()
            theirs.state = state
            expected.append(theirs.step(action)[:3])
        for key, column in zip(
            ("observation", "reward", "terminated"), zip(*expected, strict=True), strict=True
        ):
            wanted = torch.tensor(np.array(column)).to(found[key]).view_as(found[key])
            assert_close(found[key], wanted, atol=5e-5, rtol=1e-4)
        endings += found["terminated"].sum()
    assert id == "Pendulum-v1" or 0 < endings < 1000


@pytest.mark.parametrize("id", IDS)
def test_first_observations_are_distributed_as_gymnasiums(id):
    ours, theirs = TensorEnv(id, num_envs=1000), gymnasium.make(id)
    ours.set_seed(0)
    expected = np.array([theirs.reset(seed=seed)[0] for seed in range(1000)])
    for mine, other in zip(ours.reset()["observation"].T, expected.T, strict=True):
        assert scipy.stats.ks_2samp(mine, other).pvalue > 1e-3
    check_env(TensorEnv(id, num_envs=3, max_episode_steps=5))


class Place(NamedTuple):
    at: torch.Tensor
    more: dict


class Dice(TensorTask):
    """Shows what it draws. Choice 0 is never allowed, and choice 2 ends the episode."""

    observation_spec = Composite(draws=Unbounded(5), steps=Categorical(9))
    action_spec = Categorical(3)
    max_episode_steps = 3
    pay = 1.0

    def reset(self, rng):
        return Place(self.draw(rng), {"steps": torch.tensor(0)})

    def draw(self, rng):
        others = [rng.uniform(2, 4), rng.normal(1, 3), rng.integers(-1, 5).float()]
        return torch.cat([rng.uniform(size=2), torch.stack(others)])

    def step(self, state, action, rng):
        return Place(self.draw(rng), {"steps": state.more["steps"] + 1}), self.pay, action == 2

    def observe(self, state):
        return {"draws": state.at, "steps": state.more["steps"]}

    def action_mask(self, state):
        return torch.tensor([False, True, True])


def play(env, steps, seed=0):
    env.set_seed(seed)
    return rl_core.rollout(
        env,
        steps,
        lambda td: td.set("action", torch.ones(len(td)).long()),
        break_when_any_done=False,
    )


def test_draws_are_independent_and_have_their_distributions():
    draws = play(TensorEnv(Dice, num_envs=200), 50)["next", "observation", "draws"].double()
    first, _, wide, normal, whole = draws.flatten(0, 1).T
    assert scipy.stats.kstest(first, "uniform").pvalue > 1e-3
    assert scipy.stats.kstest(wide, "uniform", (2, 2)).pvalue > 1e-3
    assert scipy.stats.kstest(normal, "norm", (1, 3)).pvalue > 1e-3
    assert whole.unique().tolist() == [*range(-1, 5)]
    assert scipy.stats.chisquare(whole.unique(return_counts=True)[1]).pvalue > 1e-3
    neighbours = torch.cat([draws, draws.roll(1, 0), draws.roll(1, 1)], -1).flatten(0, 1)
    assert (neighbours.T.corrcoef() - torch.eye(15)).abs().max() < 0.04


def test_a_copy_depends_on_the_seed_and_on_nothing_else():
    few, state = play(TensorEnv(Dice, num_envs=2), 9), torch.get_rng_state()
    assert (few == play(TensorEnv(Dice, num_envs=7), 9)[:2]).all()
    assert torch.equal(state, torch.get_rng_state())
    other = play(TensorEnv(Dice, num_envs=2), 9, seed=1)
    assert not torch.isin(few["observation", "draws"][..., 3], other["observation", "draws"]).any()


def test_restarts_time_limits_and_last_observations():
    env = TensorEnv(Dice, num_envs=2)
    actions = iter(torch.tensor([[1, 2], [1, 1], [1, 1], [2, 2]]))
    steps = rl_core.rollout(
        env, 4, lambda td: td.set("action", next(actions)), break_when_any_done=False
    )
    assert steps["observation", "steps"].tolist() == [[0, 1, 2, 0], [0, 0, 1, 2]]
    assert steps["next", "observation", "steps"].tolist() == [[1, 2, 3, 1], [1, 1, 2, 3]]
    assert steps["next", "terminated"][..., 0].int().tolist() == [[0, 0, 0, 1], [1, 0, 0, 1]]
    assert steps["next", "truncated"][..., 0].int().tolist() == [[0, 0, 1, 0], [0, 0, 0, 1]]


def test_it_goes_on_exactly_from_its_state():
    env, other = (TensorEnv(Dice, num_envs=4) for _ in range(2))
    td = play(env, 4)[:, -1].exclude("next")
    other.load_state_dict(copy.deepcopy(env.state_dict()))
    for _ in range(4):
        ours, theirs = (rl_core.step_and_maybe_reset(x, td.clone()) for x in (env, other))
        assert all((x == y).all() for x, y in zip(ours, theirs, strict=True))


class Curriculum:
    def rl_iteration_end(self, run):
        run.components["env"].task.pay += 1.0


def test_compiled_steps_follow_a_curriculum_and_keep_to_masks(graphs):
    batches = {False: [], True: []}
    for compile, kept in batches.items():

        class Keep:
            def rl_batch_collected(self, batch, kept=kept):
                kept.append(batch.clone().to_dict())

        recipe = {
            "frames": 72,
            "compile": compile,
            "env": {"name": "tensor", "id": Dice, "num_envs": 2},
        }
        rl_train.train(recipe | {"collector": {"steps": 12}}, hooks=[Curriculum(), Keep()])
    assert_close(batches[True], batches[False], atol=1e-4, rtol=1e-4)
    assert [x["next"]["reward"].mean() for x in batches[True]] == [1, 2, 3]
    assert all(x["action"].all() for x in batches[True])
    assert graphs == ["acting and stepping", "the estimator", "the update"]


class Walk(TensorTask):
    observation_spec = Unbounded(1)
    action_spec = Composite(push=Bounded(-1, 1, 1), turn=Categorical(2))

    def reset(self, rng):
        return torch.zeros(1)

    def step(self, state, action, rng):
        return state + action["push"] * (2 * action["turn"] - 1), 0.0, False


def test_actions_in_parts_are_clipped_on_their_way_in():
    env = TensorEnv(Walk(), num_envs=2)
    td = env.reset().set(
        "action", {"push": torch.tensor([[5.0], [0.5]]), "turn": torch.tensor([1, 0])}
    )
    assert env.step(td)["next", "observation"].tolist() == [[1], [-0.5]]
    assert td["action", "push"][0] == 5


def in_place(self, state, action, rng):
    state += 1
    return state, 0.0, False


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"reset": lambda self, rng: torch.rand(1)}, "draw from rng"),
        ({"reset": lambda self, rng: 0.0}, "must be a tensor"),
        ({"step": lambda self, x, a, rng: (x if x > 0 else -x, 0, False)}, "torch.where"),
        ({"step": lambda self, x, a, rng: (x, 0, False, False, {})}, r"\(state, reward, term"),
        ({"step": lambda self, x, a, rng: (x, torch.zeros(2), False)}, "must be one number"),
        ({"step": lambda self, x, a, rng: (x, False, 0.5)}, "must be one boolean"),
        ({"step": lambda self, x, a, rng: (x, 0, {"red": True})}, "a dict as 'terminated'"),
        ({"step": lambda self, x, a, rng: (x.double(), 0, False)}, "began with float32"),
        ({"step": in_place}, "in place"),
        ({"observe": lambda self, x: x[0]}, r"shape \[\] as its observation"),
        ({"observation_spec": Categorical(3, (1,))}, "float32 .* but the spec has int64"),
        ({"action_spec": gymnasium.spaces.Discrete(2)}, "needs an action_spec"),
        ({"action_mask": lambda self, x: x > 0}, "needs an action that is a choice"),
    ],
)
def test_a_tasks_mistake_is_named_before_it_runs(members, message):
    with pytest.raises(UsageError, match=message):
        TensorEnv(type("Wrong", (Walk,), members))


def test_wrong_ids_and_options():
    with pytest.raises(UsageError, match="CartPole-v1"):
        TensorEnv("Cartpole-v1")
    with pytest.raises(UsageError, match="has no option 'gravity'"):
        TensorEnv("Pendulum-v1", gravity=3)
    with pytest.raises(UsageError, match='takes name = "gym"'):
        TensorEnv("toys:Match")
