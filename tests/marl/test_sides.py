"""A side learns from the reward that the env gives it, with what its algorithm promises to see."""

import itertools
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from device_recipes import RECIPES, TEAM_RECIPES, merged
from levels import Keep
from runs import rows
from team_games import OneReward, TwoOnTwo, game, off_policy, on_policy
from tensordict import TensorDict
from thorough import few
from torch.testing import assert_close

import rl_core
import rl_train
from rl_core import Bounded, Categorical, Composite, Unbounded, UsageError, sides_by_team
from rl_core.batch import team_view
from rl_core.testing import check_loss, example_batch
from rl_marl import MultiAgentActorCritic, PettingZooEnv, QMixer
from rl_offpolicy import (
    DeterministicActorCritic,
    DQNLoss,
    LazyTensorStorage,
    MADDPGLoss,
    MASACLoss,
    QMixerLoss,
    QValuePolicy,
    ReplayBuffer,
    StochasticActorCritic,
    VDNLoss,
)

EXAMPLES = Path(__file__).parents[2] / "examples/teams"
BOTH, UNLIKE = {"all": ["agent_0", "agent_1"]}, {"all": ["scout", "runner"]}
ROWS, GAMMA = 12, 0.9


def score(recipe, **overrides):
    return rl_train.evaluate(rl_train.train(recipe, overrides=overrides, quiet=True), episodes=20)


def recipe_of(loss, env, frames, **module):
    return (
        on_policy(env, frames, **module)
        if loss == "ppo"
        else off_policy(env, frames, loss, **module)
    )


@pytest.mark.parametrize("loss", few(["vdn", "qmix", "ppo"], "qmix", "ppo"))
def test_one_reward_for_all_is_not_divided_by_the_dead(loss):
    env = {"name": "gym-team", "id": OneReward, "num_envs": 8}
    assert score(recipe_of(loss, env, 800, agent_id=True))["return_mean"] == 2


@pytest.mark.parametrize(
    ("loss", "sides", "name", "dies"),
    [
        ("vdn", None, "Martyrs", True),
        ("vdn", None, "Shirker", False),
        ("ppo", BOTH, "Martyrs", True),
        ("ppo", BOTH, "Shirker", False),
    ],
)
def test_an_agent_dies_for_a_reward_of_all_but_not_to_raise_a_mean(loss, sides, name, dies):
    options = {"sides": sides} | ({"individual_rewards": True} if name == "Shirker" else {})
    env = game(name, **options if sides else {})
    run = rl_train.train(recipe_of(loss, env, 1200, agent_id=True), quiet=True)
    assert rl_train.load_policy(run)({"agent_0": [0.0]})["agent_0"] == dies
    if sides:
        assert rl_train.evaluate(run, episodes=2)["all/return_mean"] == (1.5 if dies else 0.75)


def test_one_that_leaves_a_side_waits_until_the_end():
    sides = {"red": ["red_0", "red_1", "red_2"], "blue": ["blue"]}
    plain, env = (PettingZooEnv("toy_teams:Skirmish", sides=x) for x in ({}, sides))
    steps = []
    for each in (plain, env):
        each.set_seed(0), torch.manual_seed(0)
        steps.append(rl_core.rollout(each, 4, lambda td: td.update(plain.action_spec.zero() + 1)))
    red = steps[1]["red"].squeeze(-1).apply(lambda x: x.squeeze(-1))
    assert red["mask"].T.tolist() == [[1, 1, 1, 1], [1, 1, 1, 1], [0, 1, 1, 1]]
    assert red["acted"].T.tolist() == [[1, 1, 0, 0], [1, 1, 1, 1], [0, 1, 1, 1]]
    assert steps[1]["next", "red", "truncated"][..., 0].tolist() == [[0] * 3] * 3 + [[1] * 3]
    assert not steps[1]["next", "red", "terminated"].any()
    own = steps[0]["next", "red", "reward"]  # all that are there take action 1, and so earn alike
    assert own.any()
    assert_close(steps[1]["next", "red", "reward"], own[:, 1:2].expand_as(own))


@pytest.mark.parametrize("loss", ["ppo-clip", "qmix"])
def test_a_speakers_and_a_listeners_critics_see_all_14_numbers(loss):
    env = {"name": "pettingzoo", "id": "mpe2.simple_speaker_listener_v4", "return_state": False}
    module = rl_train.train({"frames": 1, "env": env, "loss": {"name": loss}}).components["module"]
    if loss == "qmix":
        (mixing,) = module.mixer_network.values()
        assert (mixing.mixer.state_shape, mixing.mixer.n_agents) == ((14,), 2)
    else:
        assert [x.encoder.out_features for x in module.critic_network.values()] == [14, 14]


SIZES, WIDTHS, CHOICES = {"a": 2, "b": 3}, {"a": 4, "b": 2}, {"a": 3, "b": 5}
ONE_SIDE = {"all": ["a0", "a1", "b0", "b1", "b2"]}
TWO_SIDES = {"x": ["a1", "b0", "b2"], "y": ["a0", "b1"]}


def unlike_teams(sides, action=lambda team: Categorical(CHOICES[team])):
    """Their env's specs, and steps in which some are absent, with NaN in their entries."""

    def by_team(one):
        return Composite({team: one(team).batched(size) for team, size in SIZES.items()})

    flag = Bounded(False, True, 1, dtype=torch.bool)
    env = SimpleNamespace(
        observation_spec=by_team(lambda x: Composite(observation=Unbounded(WIDTHS[x]), mask=flag)),
        action_spec=by_team(lambda x: Composite(action=action(x))),
        groups=[*SIZES],
        group_map={team: [f"{team}{i}" for i in range(size)] for team, size in SIZES.items()},
        sides=sides,
    )
    batch = env.observation_spec.rand(ROWS).update(env.action_spec.rand(ROWS))
    batch["next"] = env.observation_spec.rand(ROWS)
    for team in SIZES:
        now, following = batch[team], batch["next", team]
        now["mask"] = here = torch.rand(*now.shape, 1) < 0.7
        following["terminated"] = here & (torch.rand(here.shape) < 0.4)
        following["mask"], following["reward"] = (
            here & ~following["terminated"],
            torch.randn(here.shape),
        )
        for steps in (now, following):
            steps["observation"][~steps["mask"][..., 0]] = torch.nan
    return env, batch


def built(kind, env, **options):
    specs = env.observation_spec, env.action_spec
    module = kind(*specs, groups=env.groups, team_sides=sides_by_team(env), hidden=[8], **options)
    for parameter in module.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return module, sides_by_team(env, module)


def joined(row):
    return torch.cat([row[team, "observation"].nan_to_num().flatten() for team in SIZES])


@pytest.mark.parametrize("sides", [ONE_SIDE, TWO_SIDES])
@pytest.mark.parametrize("mixer", [None, "qmix"])
def test_a_mixer_of_unlike_agents_equals_a_loop_over_rows_and_sides(mixer, sides):
    env, batch = unlike_teams(sides)
    module, side = built(QValuePolicy, env, mixer=mixer)
    networks = [module.value_network["a"], *([module.mixer_network["a"]] if mixer else [])]
    loss = (QMixerLoss if mixer else VDNLoss)(*networks, side=side["a"], gamma=GAMMA)
    seats = {"all": ONE_SIDE["all"], "x": ["a1", "b0", "b2"], "y": ["a0", "b1", None]}

    def value(row, name, pick):
        each = [torch.zeros(())] * len(seats[name])
        for seat, agent in enumerate(seats[name]):
            if agent and (own := row[agent[0]][int(agent[1])])["mask"]:
                each[seat] = pick(module.value_network[agent[0]](own[None])["action_value"][0], own)
        if not mixer:
            return sum(each)
        ids = torch.eye(2)[[*sides].index(name)] if sides is TWO_SIDES else torch.zeros(0)
        return networks[1].mixer(torch.stack(each)[:, None], torch.cat([joined(row), ids]))[0]

    errors = []
    for row, (name, agents) in itertools.product(batch, sides.items()):
        now, ahead = ([x[k[0]][int(k[1])] for k in agents] for x in (row, row["next"]))
        if any(x["mask"] for x in now):
            target = sum(
                y["reward"][0] for x, y in zip(now, ahead, strict=True) if x["mask"]
            ) / len(agents)
            if any(x["mask"] for x in ahead):
                target += GAMMA * value(row["next"], name, lambda values, _: values.max()).detach()
            errors.append(value(row, name, lambda values, own: values[own["action"]]) - target)
    ours, expected = (
        loss(team_view(batch, "a", env.groups))["loss_qvalue"],
        torch.stack(errors).square().mean(),
    )
    assert_close(ours, expected)
    gradients = [torch.autograd.grad(x, [*module.parameters()]) for x in (ours, expected)]
    assert_close(*gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("sides", "sees"), [({}, True), (ONE_SIDE, True), ("apart", False)])
def test_a_critic_of_unlike_agents_is_its_network_on_their_observations(sides, sees):
    env, batch = unlike_teams({"a": ["a0", "a1"], "b": ["b0", "b1", "b2"]} if not sees else sides)
    batch["a", "observation"].nan_to_num_()
    critic = built(MultiAgentActorCritic, env)[0].critic_network["a"]
    inputs = torch.stack([joined(row)[: None if sees else 8] for row in batch])
    values = critic(team_view(batch, "a", env.groups))["state_value"]
    assert_close(values[..., 0], critic.network.network(inputs))


@pytest.mark.parametrize("discrete", [False, True])
def test_maddpgs_target_has_the_next_actions_of_the_other_teams_policy(discrete):
    env, batch = unlike_teams(ONE_SIDE, *[lambda _: Bounded(-1, 1, 2)] * (not discrete))
    options = {"centralized_critic": True, "num_qvalue_nets": 1}
    module, side = built(DeterministicActorCritic, env, **options)
    critic = module.qvalue_network["a"]

    def values(row):
        def actions(team, without=-1):
            each = row[team, "action"]
            each = torch.eye(CHOICES[team])[each] if discrete else each
            counts = row[team, "mask"] & (torch.arange(SIZES[team]) != without).unsqueeze(1)
            return each.where(counts, 0).flatten()

        seen = torch.cat([joined(row), actions("b")])
        if not discrete:
            return critic.network(torch.cat([seen, actions("a")])[None])[0]
        each = [torch.cat([seen, torch.eye(2)[i], actions("a", i)]) for i in range(2)]
        return critic.network(torch.stack(each)).gather(1, row["a", "action"][:, None])[:, 0]

    errors = []
    for row in batch:
        following = row["next"].apply(torch.nan_to_num)
        for team, actor in module.actor_network.items():
            actor(following[team])
        ahead = values(following) * following["a", "mask"][:, 0]
        target = row["next", "a", "reward"][:, 0] + GAMMA * ahead
        errors.append((values(row) - target)[row["a", "mask"][:, 0]])
    loss = MADDPGLoss(module.actor_network["a"], critic, side=side["a"], gamma=GAMMA)
    out = loss(team_view(batch, "a", env.groups))
    assert_close(out["loss_value"], torch.cat(errors).square().mean())
    assert {*loss.parameters()}.isdisjoint(module.actor_network["b"].parameters())
    with pytest.raises(UsageError, match="reads the actions of the team 'b'"):
        MADDPGLoss(module.actor_network["a"], critic)


@pytest.mark.parametrize("name", ["dqn", "qmix", "masac"])
def test_team_losses_keep_the_protocol(name):
    env, _ = unlike_teams(ONE_SIDE)
    if name == "masac":
        module, side = built(StochasticActorCritic, env, centralized_critic=True)
        loss = MASACLoss(module.actor_network["a"], module.qvalue_network["a"], side=side["a"])
    else:
        module, side = built(QValuePolicy, env, mixer="qmix")
        loss = DQNLoss(module.value_network["a"], double_dqn=True)
        if name == "qmix":
            loss = QMixerLoss(module.value_network["a"], module.mixer_network["a"], side=side["a"])
    check_loss(loss, example_batch(module, env.observation_spec, team="a"))


@pytest.mark.parametrize("loss", ["vdn", "maddpg", "masac"])
def test_unlike_agents_with_choices_find_the_best_joint_action(loss):
    alpha = {"loss.alpha_init": 0.2} if loss == "masac" else {}
    assert score(off_policy(game("Unlike", sides=UNLIKE), 600, loss), **alpha)["return_mean"] == 3


@pytest.mark.parametrize(
    "mixer", ["qmix", f"{EXAMPLES}/qplex.py:QPLEXMixer"], ids=["qmix", "qplex"]
)
def test_qplex_fits_payoffs_that_no_monotonic_mixer_can(mixer):
    recipe = off_policy(game("Tangled", sides=UNLIKE), 1200, "qmix", eps_end=1.0, mixer=mixer)
    run = rl_train.train(recipe, quiet=True)
    assert rl_train.evaluate(run, episodes=1)["return_mean"] == 8
    error = run.metrics["scout/loss_qvalue"]
    assert error > 1 if mixer == "qmix" else error < 0.05


def test_happo_weighs_an_advantage_by_the_ratio_of_the_agent_that_has_learnt():
    happo, keep, weighed = rl_core.load("loss", f"{EXAMPLES}/happo.py:HAPPOLoss"), Keep(), {}

    class Watched(happo):
        def before_batch(self, batch):
            before = batch["advantage"]
            super().before_batch(batch)
            weighed[*self.others] = batch["advantage"] / before

    changes = {"loss.name": Watched, "learner.name": f"{EXAMPLES}/happo.py:InRandomOrder"}
    recipe = on_policy(game("Unlike", sides=UNLIKE), 1)
    module = rl_train.train(recipe, overrides=changes, hooks=[keep]).components["module"]
    (_, ones), ((first,), ratios) = weighed.items()
    steps = keep.batches[0][first]
    log_prob = module.actor_network[first].get_dist(steps).log_prob(steps["action"])
    assert_close(ones, torch.ones_like(ones))
    assert_close(ratios[..., 0], (log_prob - steps["action_log_prob"]).exp())
    assert (ratios - 1).abs().max() > 0.05
    assert score(recipe | {"frames": 1600}, **changes)["return_mean"] == 3


@pytest.mark.parametrize(
    ("loss", "module"),
    [("ppo", "ActorCritic"), ("vdn", "QValues"), ("dqn", "QValues"), ("masac", "SoftActorCritic")],
)
def test_agents_that_talk_learn_what_only_the_other_sees(loss, module):
    name = f"{EXAMPLES}/team_network.py:Talking{module}"
    assert score(recipe_of(loss, game("Whisper"), 1000, name=name))["return_mean"] == 1


@pytest.mark.parametrize("collector", ["steps", "self-play"])
@pytest.mark.parametrize("reads_mask", [False, True])
def test_an_actor_that_reads_its_team_mates_scores_what_it_did(collector, reads_mask):
    talking = rl_core.load("module", f"{EXAMPLES}/team_network.py:TalkingActorCritic")

    class Mean(torch.nn.Module):
        def forward(self, x):
            return x + x.mean(-2, keepdim=True)

    class Mixing(MultiAgentActorCritic):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            self.actor_network["red"].network = torch.nn.Sequential(Mean(), torch.nn.Linear(2, 3))

    sides = {"sides": {x: [x] for x in ("red_0", "red_1", "red_2", "blue")}}
    changes = {"module": {"name": talking if reads_mask else Mixing}, "env": sides}
    changes |= {"collector": {"name": collector, "steps": 8}, "learner": {"learning_rate": 0.0}}
    run = rl_train.train(merged(RECIPES["pettingzoo"], changes, {"frames": 48}))
    assert max(abs(row["red/kl_approx"]) for row in rows(run)) < 1e-10


def test_a_mixer_starts_near_the_sum():
    values, state = torch.rand(50, 3, 1), 4 * torch.rand(50, 18)
    assert_close(QMixer((18,), 32, 3)(values, state), values.sum(1), atol=0.15, rtol=0)


def test_n_steps_end_where_an_agent_comes_or_goes():
    here = torch.tensor([[1, 1], [1, 1], [1, 0], [1, 0], [1, 0]], dtype=torch.bool)[..., None]
    ends = here & ~torch.cat([here[1:], here[:1] & False])
    steps = TensorDict({"red": {"mask": here}, "time": torch.arange(5)}, [5])
    outcome = {"reward": here * torch.tensor([[1.0], [10.0]]), "terminated": ends}
    steps["next"] = {"red": outcome, "done": ends[:, 0]}
    buffer = ReplayBuffer(storage=LazyTensorStorage(5), batch_size=200)
    buffer.extend(steps)
    sample = buffer.sample(n_steps=3, gamma=0.5)
    rewards = torch.tensor([[1.5, 15], [1, 10], [1.75, 0], [1.5, 0], [1, 0]])
    ended = torch.tensor([[0, 1], [0, 1], [1, 0], [1, 0], [1, 0]], dtype=torch.bool)
    assert_close(sample["next", "red", "reward"][..., 0], rewards[sample["time"]])
    assert_close(sample["next", "red", "terminated"][..., 0], ended[sample["time"]])
    assert_close(sample["steps_to_next_obs"][:, 0], torch.tensor([2, 1, 3, 2, 1])[sample["time"]])


def test_a_running_scale_reaches_every_team_of_a_side_and_values_keep_their_units():
    recipe = off_policy(game("Tangled", sides=UNLIKE), 800, "vdn", eps_end=1.0)
    run = rl_train.train(recipe, overrides={"learner.reward_scale": "running"}, quiet=True)
    payoffs = torch.tensor([8.0, 0, 2, 0, 3, -2, 2, -2, 3])
    scaled = payoffs.mean() / payoffs.std(correction=0)
    assert run.metrics["scout/pred_value"] == pytest.approx(float(scaled), abs=0.15)
    values = rl_train.load_policy(run).value({"scout": [1.0] * 3, "runner": [1.0]})
    assert sum(values.values()) == pytest.approx(10 / 3 + 10 / 3 - 14 / 9, abs=1)


@pytest.mark.parametrize("name", ["pettingzoo", "masac"])
def test_a_team_has_a_rate_of_its_own(name):
    changes = {"teams.red.learner.learning_rate": 0.25, "learner.learning_rate": 0.5}
    run = rl_train.train(RECIPES[name] | {"frames": 32}, out="run", overrides=changes)
    assert [run.metrics[f"{x}/learning_rate"] for x in ("red", "blue")] == [0.25, 0.5]
    run = rl_train.resume("run", frames=48, overrides={"teams.red.learner.learning_rate": 0.125})
    assert [run.metrics[f"{x}/learning_rate"] for x in ("red", "blue")] == [0.125, 0.5]


def test_a_team_starts_from_anothers_weights():
    recipe = on_policy(game("Duel"), 160, normalize_observations=True)
    first = rl_train.train(recipe, out="first").components["module"]
    swapped = {"red": {"init_from": "first", "init_team": "blue"}, "blue": {"init_from": "first"}}
    with rl_train.Trainer(recipe | {"teams": swapped}) as trainer:
        module = trainer.run.components["module"]
        for name, team in itertools.product(("actor_network", "critic_network"), swapped):
            ours, theirs = getattr(module, name)[team], getattr(first, name)["blue"]
            assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (off_policy(game("Unlike"), 1, "qmix"), "must know the sides of the teams scout, runner"),
        (off_policy(game("Unlike"), 1, "vdn"), "must know the sides"),
        (on_policy(game("Shirker", sides=BOTH), 1), "set env.individual_rewards = true"),
        (
            on_policy(
                game("Differ", sides={x: [x] for x in BOTH["all"]}, transforms=["common-reward"]), 1
            ),
            "would mix the rewards of the sides",
        ),
        (
            off_policy(game("Unlike", sides=UNLIKE), 1, "vdn")
            | {"teams": {"scout": {"loss": {"name": "dqn"}}}},
            "or name a loss",
        ),
        (
            off_policy(game("Duel", group_map={"both": ["red", "blue"]}), 200, "vdn"),
            "always add up to 0, so its agents are rivals",
        ),
        (
            off_policy(game("Meet", sides={x: [x] for x in BOTH["all"]}), 1, "maddpg"),
            "are on several sides",
        ),
        (
            TEAM_RECIPES["qmix, sides across teams"] | {"teams": {"blue": {"frozen": True}}},
            "none of them can be frozen alone",
        ),
    ],
)
def test_sides_that_cannot_be_known_or_kept_are_asked_for(recipe, message):
    with pytest.raises(UsageError, match=message):
        rl_train.train(recipe)


def test_vdn_on_tic_tac_toe_has_each_sides_own_reward():
    env = {"name": "pettingzoo", "id": "classic/tictactoe-v3", "num_envs": 8}
    keep = Keep()
    run = rl_train.train(off_policy(env, 64, "vdn"), overrides={"loss.gamma": 0.0}, hooks=[keep])
    view = team_view(keep.batches[0].reshape(-1), "player", ["player"])
    loss, reward = run.components["loss"]["player"], view["next", "reward"][..., 0]
    values = loss.value_network(view.copy())["action_value"].gather(-1, view["action"][..., None])
    assert reward.any()
    assert_close(loss(view)["td_error"], (values[..., 0] - reward).abs())


def test_a_side_is_cut_or_ends_by_itself_and_counts_what_a_leaver_is_paid():
    class Staggered(TwoOnTwo):
        """Red is cut in step 1. blue_0 leaves then, and is paid 4 when blue_1 ends in step 2."""

        def step(self, actions):
            first, present = len(actions) == 4, self.agents
            self.agents = ["blue_1"] * first
            cut = {x: x.startswith("red") for x in present}
            ended = {x: not cut[x] and x not in self.agents for x in present}
            rewards = {} if first else {"blue_0": 4.0}
            return {x: self.see(x) for x in present}, rewards, ended, cut, {}

    sides = {x: [f"{x}_0", f"{x}_1"] for x in ("red", "blue")}
    steps = rl_core.rollout(PettingZooEnv(Staggered, sides=sides), 2)["next"]
    flags = {
        (x, y): steps[x, y][..., 0].tolist() for x in sides for y in ("terminated", "truncated")
    }
    assert flags["red", "truncated"] == [[1, 1], [0, 0]]
    assert flags["blue", "terminated"] == [[0, 0], [1, 1]]
    assert flags["red", "terminated"] == flags["blue", "truncated"] == [[0, 0], [0, 0]]
    assert steps["blue", "reward"][..., 0].tolist() == [[0, 0], [2, 2]]


def test_a_game_that_is_won_in_self_play_is_not_valued_further():
    env = {"name": "tensor-team", "id": "connect_four_v3", "num_envs": 8}
    changes, keep = {"collector.name": "self-play", "collector.steps": 20}, Keep()
    run = rl_train.train(off_policy(env, 1, "vdn"), overrides=changes, hooks=[keep])
    steps = keep.batches[0].reshape(-1)
    view = team_view(steps[steps["next", "done"][:, 0]], "player", ["player"])
    loss = run.components["loss"]["player"]
    values = loss.value_network(view.copy())["action_value"].gather(-1, view["action"][..., None])
    errors = (values - view["next", "reward"]).abs() * view["mask"]
    assert len(view)
    assert_close(loss(view)["td_error"], errors[..., 0])


def test_a_sides_second_team_may_have_a_memory():
    recipe = off_policy(game("Unlike", sides=UNLIKE), 128, "qmix")
    run = rl_train.train(recipe, overrides={"teams.runner.module.memory": "gru"}, out="run")
    assert run.metrics["scout/updates"]
    with pytest.raises(UsageError, match="made for the old ones"):
        rl_train.resume(
            "run", frames=200, overrides={"env.sides": {"a": ["scout"], "b": ["runner"]}}
        )


@pytest.mark.parametrize("memory", [None, "gru"])
def test_a_loaded_policy_hears_a_leaver_as_it_did_in_training(memory):
    name, keep = f"{EXAMPLES}/team_network.py:TalkingActorCritic", Keep()
    recipe = on_policy(game("Martyrs", sides=BOTH), 1, name=name, memory=memory)
    run = rl_train.train(recipe, overrides={"learner.learning_rate": 0.0}, hooks=[keep])
    steps = keep.batches[0]["agent"]
    (step, *_) = steps[~steps["acted"].all(-2)[..., 0]]
    policy, heard = rl_train.load_policy(run), []
    policy.module.register_forward_hook(lambda *call: heard.append(call[-1]["agent", "logits"]))
    policy({"agent_1": [1.0]}, step.get("recurrent_state", None))
    assert_close(heard[0][1], step["logits"][1], atol=1e-7, rtol=1e-4)
