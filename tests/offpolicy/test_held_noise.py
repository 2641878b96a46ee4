"""Exploring noise that lasts for several steps."""

import pytest
import torch
from tensordict import TensorDict

import rl_core
import rl_train
from rl_core import Bounded, Categorical, Composite, Unbounded, UsageError
from rl_offpolicy import DeterministicActorCritic, StochasticActorCritic

OBSERVATIONS = Composite(observation=Unbounded(2))
MODULES = [DeterministicActorCritic, StochasticActorCritic]


def explored(make, count, **options):
    torch.manual_seed(0)
    module = make(OBSERVATIONS, Bounded(2, 6, 2), hidden=[], **options)
    td, steps = TensorDict(observation=torch.zeros(20_000, 2), batch_size=[20_000]), []
    with torch.no_grad():
        for _ in range(count):
            steps.append(module(td).set(("next", "observation"), td["observation"]))
            td = td["next"].clone()
    return torch.stack(steps)


@pytest.mark.parametrize("random_frames", [0, 1])
@pytest.mark.parametrize("make", MODULES)
def test_each_value_is_renewed_by_itself_and_spreads_as_fresh_ones_do(make, random_frames):
    held = explored(make, 4, noise_hold=4, init_random_frames=random_frames)["action"]
    kept = held == held[0]
    assert kept.float().mean((1, 2)).tolist() == pytest.approx([1, 0.75, 0.5625, 0.4219], abs=0.01)
    assert kept[1].all(-1).float().mean() == pytest.approx(0.75**2, abs=0.01)
    fresh = explored(make, 1, init_random_frames=random_frames)["action"]
    shares = torch.linspace(0.05, 0.95, 7)
    quantiles = (x[-1].quantile(shares, 0) for x in (held, fresh))
    torch.testing.assert_close(*quantiles, atol=0.06, rtol=0)


def test_the_stored_density_is_the_policys():
    step = explored(StochasticActorCritic, 2, noise_hold=4)[1].double()
    normal = torch.distributions.Normal(step["loc"], step["scale"])
    torch.testing.assert_close(step["action"], 4 + 2 * step["pre_tanh"].tanh(), atol=1e-5, rtol=0)
    density = normal.log_prob(step["pre_tanh"]) - (2 / step["pre_tanh"].cosh() ** 2).log()
    torch.testing.assert_close(step["action_log_prob"], density.sum(-1), atol=1e-4, rtol=0)


def goals_reached(loss, **changes):
    class Counting:
        goals = 0

        def rl_batch_collected(self, run, batch):
            self.goals += int(batch["next", "terminated"].sum())

    recipe = {"frames": 6000, "env": {"id": "MountainCarContinuous-v0"}, "loss": {"name": loss}}
    changes |= {"learner.learning_starts": 10**4, "compile": False}
    rl_train.train(recipe, overrides=changes, hooks=[hook := Counting()], quiet=True)
    return hook.goals


@pytest.mark.parametrize("loss", ["sac", "td3"])
def test_by_default_one_motor_finds_a_goal_that_fresh_noise_misses(loss):
    assert goals_reached(loss) > goals_reached(loss, **{"module.noise_hold": 1}) == 0


@pytest.mark.parametrize("env", ["Hopper-v5", "CartPole-v1"])
def test_by_default_other_actions_get_fresh_noise(env):
    with rl_train.Trainer(env, overrides={"loss.name": "sac"}, quiet=True) as trainer:
        assert trainer.run.recipe["module"]["noise_hold"] == 1


class Keeping:
    def __init__(self):
        self.actions = []

    def rl_batch_collected(self, run, batch):
        self.actions.append(batch["action"].clone())


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"env.num_workers": 2},
        {"collector.name": "sync", "collector.num_workers": 2},
        {"compile": True},
        {"compile": True, "env.name": "tensor"},
    ],
    ids=str,
)
def test_it_lasts_over_batches_and_a_resume(changes, graphs):
    recipe = {"frames": 128, "env": {"id": "Pendulum-v1", "num_envs": 4}, "loss": {"name": "td3"}}
    changes = {"module.noise_hold": 10**6, "module.hidden": [4]} | changes
    hook = Keeping()
    with rl_train.Trainer(recipe, out="run", overrides=changes, hooks=[hook], quiet=True) as first:
        first.step()
    rl_train.resume("run", hooks=[hook], quiet=True)
    actions = torch.cat(hook.actions, 1)
    assert len(hook.actions) > 1
    assert bool(graphs) == ("compile" in changes)
    assert len(actions[:, 0].unique()) == len(actions)
    torch.testing.assert_close(actions, actions[:, :1].expand_as(actions))


def test_choices_and_teams_are_refused():
    with pytest.raises(UsageError, match="noise_hold is for one agent with continuous"):
        StochasticActorCritic(OBSERVATIONS, Categorical(3), noise_hold=2)
    env = rl_core.make("env", "pettingzoo", id="toy_teams:Skirmish")
    with pytest.raises(UsageError, match="noise_hold is for one agent with continuous"):
        DeterministicActorCritic(
            env.observation_spec, env.action_spec, groups=env.groups, noise_hold=2
        )
