import pytest
import torch
from runs import untimed
from thorough import few
from torch.testing import assert_close
from toy_teams import Skirmish

import rl_train
from rl_core import SerialEnv
from rl_core.batch import team_view
from rl_marl import MultiAgentActorCritic, PettingZooWrapper
from rl_objectives import GAE

SKIRMISH = {
    "frames": 2400,
    "env": {"name": "pettingzoo", "id": "toy_teams:Skirmish", "num_envs": 4},
    "module": {"hidden": [16], "distribution": "tanh-normal", "normalize_observations": True},
    "loss": {"normalize_advantage": True},
    "estimator": {"gamma": 0.5},
    "collector": {"steps": 20},
    "learner": {"learning_rate": 0.01, "reward_scale": "running"},
}


SETTINGS = [(True, True, True), (True, False, False), (False, True, True), (False, False, True)]


@pytest.mark.parametrize(("centralized", "shared", "state"), few(SETTINGS, *SETTINGS[1:3]))
def test_two_unlike_teams_both_learn(centralized, shared, state):
    changes = {"module.centralized_critic": centralized, "module.share_params": shared}
    run = rl_train.train(SKIRMISH, overrides={**changes, "env.has_state": state})
    scores = rl_train.evaluate(run, episodes=10)
    assert scores["red/return_mean"] == pytest.approx((2 + 4 + 3) / 3)  # every step of their lives
    assert scores["blue/return_mean"] > 3.5
    expected = (3 * scores["red/return_mean"] + scores["blue/return_mean"]) / 4
    assert scores["return_mean"] == pytest.approx(expected)
    assert run.frames == 2400
    assert {"red/clip_fraction", "blue/loss_critic", "red/return_mean"} <= run.metrics.keys()


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("sees", ["own", "team", "state"])
def test_what_a_critic_sees(shared, sees):
    env = PettingZooWrapper(Skirmish(has_state=sees == "state"))
    specs = env.observation_spec, env.action_spec, env.groups
    options = {"centralized_critic": sees != "own", "share_params": shared, "critic_sees": "team"}
    module = MultiAgentActorCritic(*specs, **options)
    td = env.observation_spec["red"].rand().exclude("mask").to_tensordict()
    td.batch_size = []
    td["state"] = torch.rand(2)
    inputs = [td[key].requires_grad_() for key in ("observation", "state")]
    value = module.critic_network["red"](td)["state_value"]
    assert value.shape == (3, 1)
    team, state = torch.autograd.grad(value[0, 0], inputs, materialize_grads=True)
    expected = {"own": [1, 0, 0, 0], "team": [1, 1, 1, 0], "state": [0, 0, 0, 1]}[sees]
    assert [*team.any(1).tolist(), state.any().item()] == expected


def test_each_agents_return_ends_with_its_own_life():
    env = SerialEnv(2, lambda: PettingZooWrapper(Skirmish()))
    module = MultiAgentActorCritic(env.observation_spec, env.action_spec, env.groups)
    view = team_view(next(iter(rl_train.Collector(env, module, steps=4))), "red", env.groups)
    view["next", "reward"] = torch.ones(2, 4, 3, 1)
    view["state_value"], view["next", "state_value"] = torch.zeros(2, 2, 4, 3, 1)
    view["next", "state_value"][:, [1, 3]] = 10.0
    view["state_value"][:, 2] = 10.0
    targets = GAE(gamma=1, lmbda=1)(view)["value_target"][0, ..., 0].T
    assert_close(targets, torch.tensor([[2.0, 1, 0, 0], [14, 13, 12, 11], [0, 13, 12, 11]]))


@pytest.mark.parametrize(
    "recipe", ["vmas-navigation-mappo", "mpe-spread-ippo", "mpe-speaker-listener-mappo"]
)
def test_the_shipped_recipes_run_and_repeat(recipe):
    changes = {"frames": 120, "env.num_envs": 2, "collector.steps": 30}
    first, again = (rl_train.train(recipe, overrides=changes) for _ in range(2))
    assert untimed(first.directory) == untimed(again.directory)
    assert rl_train.evaluate(first, episodes=2)["episodes"] == 2


def test_teams_train_on_whole_episodes_too():
    changes = {"frames": 32, "loss.name": "grpo", "estimator": {}, "learner.reward_scale": 1}
    assert rl_train.train(SKIRMISH, overrides=changes).metrics["red/updates"] == 4


def test_a_teams_next_value_is_the_value_of_its_next_step():
    env = SerialEnv(2, lambda: PettingZooWrapper(Skirmish(has_state=False)))
    module = MultiAgentActorCritic(env.observation_spec, env.action_spec, env.groups)
    view = team_view(next(iter(rl_train.Collector(env, module, steps=4))), "red", env.groups)
    GAE(value_network=module.critic_network["red"])(view)
    assert_close(view["next", "state_value"][:, :-1, 1], view["state_value"][:, 1:, 1])
