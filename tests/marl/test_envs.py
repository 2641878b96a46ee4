import sys

import pytest
import torch
import vmas
from mpe2 import simple_speaker_listener_v4
from tensordict import TensorDict, assert_allclose_td
from torch.testing import assert_close
from toy_teams import Skirmish

from rl_core import Env, UsageError, rollout
from rl_marl import MultiAgentActorCritic, PettingZooEnv, PettingZooWrapper, VmasEnv
from rl_marl._envs.teams import teams


def policy_for(env):
    return MultiAgentActorCritic(env.observation_spec, env.action_spec, env.groups, hidden=[4])


def play(env, steps, seed=0, policy=None):
    env.set_seed(seed)
    torch.manual_seed(0)
    with torch.no_grad():
        return rollout(env, steps, policy, break_when_any_done=False)


@pytest.mark.parametrize("continuous", [True, False])
def test_vmas_follows_the_real_simulator(continuous):
    options = {"num_envs": 3, "max_steps": 5, "continuous_actions": continuous}
    env = VmasEnv("simple_tag", **options)
    assert isinstance(env, Env)
    assert env.group_map == {
        "adversary": [f"adversary_{i}" for i in range(3)],
        "agent": ["agent_0"],
    }
    steps = play(env, 5, seed=4)
    real = vmas.make_env("simple_tag", **options)
    real.reset(seed=4)
    for step in steps.unbind(1):
        observations, rewards, _, _ = real.step(
            [x.clone() for team in env.groups for x in step[team, "action"].unbind(1)]
        )
        assert env.observation_spec.is_in(step["next"])
        assert_close(step["next", "agent", "observation"][:, 0], observations[3])
        assert_close(step["next", "adversary", "reward"][..., 0], torch.stack(rewards[:3], 1))
    assert steps["next", "truncated"][0, :, 0].tolist() == [False] * 4 + [True]
    assert not steps["next", "terminated"].any()
    assert steps["next", "adversary", "truncated"][:, 4].all()


def test_vmas_envs_do_not_disturb_each_other():
    env, other = (VmasEnv("navigation", num_envs=2, max_steps=2, n_agents=2) for _ in range(2))
    alone = play(env, 6)

    def meddle(td):
        other.reset()
        return td.update(env.action_spec.rand())

    assert_allclose_td(play(env, 6, policy=meddle), alone)
    assert not torch.equal(
        play(env, 6, seed=1)["agents", "observation"], alone["agents", "observation"]
    )
    assert len(alone["agents", "observation"][:, ::2].flatten(0, 1).unique(dim=0)) == 6


def test_vmas_resets_only_the_marked_rows():
    env = VmasEnv("navigation", num_envs=3, max_steps=2)
    before = play(env, 1)["next", "agents", "observation"][:, 0]
    td = env.reset(TensorDict(_reset=torch.tensor([[False], [True], [False]]), batch_size=[3]))
    assert (td["agents", "observation"] == before).flatten(1).all(1).tolist() == [True, False, True]
    done = env.step(td.update(env.action_spec.rand()))["next", "done"]
    assert done.flatten().tolist() == [True, False, True]


SCENARIOS = sorted({*vmas.scenarios, *vmas.mpe_scenarios} - {"road_traffic"})


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_vmas_scenarios_keep_their_specs(scenario):
    env = VmasEnv(scenario, num_envs=2, max_steps=2)
    steps = play(env, 3, policy=policy_for(env))
    assert all(env.observation_spec.is_in(step["next"]) for step in steps.unbind(1))


@pytest.mark.parametrize("masks", ["observation", "info"])
def test_agents_that_die_and_arrive(masks):
    env = PettingZooWrapper(Skirmish(masks))
    steps = play(env, 5, policy=policy_for(env))
    red, then = steps["red"], steps["next", "red"]

    def by_agent(flags):
        return flags[..., 0].T.int().tolist()

    assert by_agent(red["mask"]) == [[1, 1, 0, 0, 1], [1, 1, 1, 1, 1], [0, 1, 1, 1, 0]]
    assert by_agent(then["terminated"]) == [[0, 1, 0, 0, 0], [0] * 5, [0] * 5]
    assert by_agent(then["truncated"]) == [[0] * 5, [0, 0, 0, 1, 0], [0, 0, 0, 1, 0]]
    assert torch.equal(then["done"], then["terminated"] | then["truncated"])
    assert then["observation"][:4, 0, 0].tolist() == [1, 2, 0, 0]  # its last one, then zeros
    assert steps["next", "truncated"].flatten().tolist() == [False, False, False, True, False]
    assert not steps["next", "terminated"].any()
    assert (red["action"][red["mask"][..., 0]] > 0).all()
    assert not then["reward"][~red["mask"]].any()
    assert steps["blue", "observation"].flatten().tolist() == [0, 1, 2, 3, 0]
    assert steps["next", "state"][:, 0].tolist() == [1, 2, 3, 4, 1]
    assert all(env.observation_spec.is_in(step["next"]) for step in steps)


def test_a_state_that_raises_is_left_out():
    assert "state" not in PettingZooWrapper(Skirmish(has_state=False)).observation_spec


@pytest.mark.parametrize(
    "id", ["mpe2.simple_speaker_listener_v4", "mpe/simple_speaker_listener-v4"]
)
def test_mpe_follows_the_real_simulator(id):
    env = PettingZooEnv(id, max_cycles=4)
    steps = play(env, 4, seed=2)
    real = simple_speaker_listener_v4.parallel_env(max_cycles=4)
    real.reset(seed=2)
    for step in steps:
        observations, rewards, *_ = real.step(
            {f"{x}_0": step[x, "action"].item() for x in env.groups}
        )
        for team in ("speaker", "listener"):
            assert (
                step["next", team, "observation"][0].tolist() == observations[f"{team}_0"].tolist()
            )
            assert step["next", team, "reward"].item() == pytest.approx(rewards[f"{team}_0"])
        assert step["next", "state"].tolist() == real.state().tolist()
    assert steps["next", "truncated"].flatten().tolist() == [False, False, False, True]


def test_teams_by_name_and_by_space():
    spaces = {"red_0": 1, "red_1": 2, "red_2": 1, "a.b": 1, "state 1": 1, "0": 1, "1": 1}
    assert teams(spaces, None) == {
        "red_0": ["red_0", "red_2"],
        "red_1": ["red_1"],
        "a_b": ["a.b"],
        "state_team": ["state 1"],
        "agent": ["0", "1"],
    }


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: VmasEnv("navigaton"), "Did you mean 'navigation'?"),
        (lambda: VmasEnv("navigation", n_agent=2), "no option 'n_agent'. Did you mean 'n_agents'?"),
        (lambda: PettingZooEnv("mpe2.simple_spread_v3"), "Did you mean 'mpe2.simple_spread_v4'?"),
        (lambda: PettingZooEnv("simple_spread"), "Did you mean 'mpe2.simple_spread_v4'?"),
        (lambda: PettingZooEnv("sisl/pursuit-v1"), "Did you mean 'sisl/pursuit-v6'?"),
        (lambda: PettingZooEnv("mpe2.simple_spread_v4", max_cycle=2), "Did you mean 'max_cycles'?"),
        (lambda: PettingZooWrapper(Skirmish(), group_map={"a": ["red_0", "blue"]}), "cannot share"),
        (lambda: PettingZooWrapper(Skirmish(), group_map={"a": ["blue"]}), "'red_0' once, not 0"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(UsageError, match=message):
        make()


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "vmas", None)
    with pytest.raises(UsageError, match="pip install vmas"):
        VmasEnv("navigation")


def test_agents_die_in_a_real_simulator(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    env = PettingZooEnv("butterfly/knights_archers_zombies-v11", spawn_delay=2, return_state=False)
    steps = play(env, 200)
    assert sorted(env.groups) == ["archer", "knight"]
    died, alive = (
        torch.cat([td[team, key][..., 0] for team in env.groups], 1)
        for td, key in ((steps["next"], "terminated"), (steps, "mask"))
    )
    going_on = ~steps["next", "done"][:-1]
    assert (died[:-1] & going_on).any()
    assert torch.equal(alive[1:], (alive & ~died)[:-1] | ~going_on)
