"""A compiled update is the eager one: for every loss, and in whole runs of every kind."""

import copy
from pathlib import Path

import pytest
import torch
import toys  # noqa: F401
from policies import minibatch, our_networks, torchrl_networks
from runs import TINY, TINY_DQN, untimed, weights
from tensordict import NonTensorStack, TensorDict
from thorough import few
from torch.testing import assert_close

import rl_objectives
import rl_train
from rl_bench._rows import offpolicy
from rl_core import UpdateStep
from rl_envs import TensorEnv
from rl_train import Adam

CLOSE = {"atol": 1e-5, "rtol": 1e-5}


def for_real(*case):
    return pytest.param(*case, marks=pytest.mark.inductor)


def assert_same_updates(loss, data, sizes, pad_to=None, **options):
    """Over two batches of updates on minibatches of these sizes."""
    results = []
    for compile in (False, True):
        own = copy.deepcopy(loss)
        step = UpdateStep(own, Adam(own.parameters(), 1e-3, **options), compile=compile)
        torch.manual_seed(1)
        metrics = []
        for progress in (0.0, 0.5):
            indices = [torch.randperm(len(data))[:size] for size in sizes]
            step.descend(data, indices, progress, pad_to=pad_to)
            metrics.append(step.end_batch())
        results.append((own.state_dict(), metrics, torch.rand(1)))
    assert_close(*results, **CLOSE)
    moved = zip(loss.parameters(), own.parameters(), strict=True)
    assert max((x - y).abs().max() for x, y in moved) > 1e-3


def with_masked_nans(data):
    data["mask"] = mask = torch.rand(*data.shape, 1) < 0.7
    data["observation"] = data["observation"].where(mask, torch.nan)
    return data


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        for_real("ClipPPOLoss", "masked", {"clip_epsilon": (0.05, 0.1), "clip_value": 0.1}),
        ("ClipPPOLoss", "mixed", {"entropy_bonus": False}),
        ("KLPENPPOLoss", "normal", {"dtarg": 1e-4}),
        ("PPOLoss", "tanh-normal", {"entropy_bonus": False, "loss_critic_type": "l1"}),
        ("A2CLoss", "categorical", {"reduction": "sum"}),
        ("ReinforceLoss", "normal", {"reduction": "none"}),
        for_real("GRPOLoss", "categorical", {"kl_to_ref_coeff": 0.1, "aggregation": "prompt_mean"}),
    ],
)
def test_policy_losses_with_masks_and_uneven_minibatches(graphs, name, kind, options):
    actor, critic = our_networks(kind)
    networks, shape = ([actor], (12, 4)) if name == "GRPOLoss" else ([actor, critic], (40,))
    data = with_masked_nans(minibatch(actor, critic, *shape, masked_actions=kind == "masked"))
    loss = getattr(rl_objectives, name)(*networks, normalize_advantage=True, **options)
    assert_same_updates(loss, data, [10, 7, 9], 10, schedule="cosine", weight_decay=0.1)
    first_differs = isinstance(loss, rl_objectives.A2CLoss)  # only later updates have a ratio
    assert graphs == ["the update"] * (1 + first_differs)


@pytest.mark.parametrize("kind", ["categorical", "tanh-normal"])
def test_torchrls_networks(graphs, kind):
    actor, critic = torchrl_networks(kind)
    loss = rl_objectives.ClipPPOLoss(actor, critic)
    assert_same_updates(loss, minibatch(actor, critic, 20), [10, 10])
    assert graphs == ["the update"]


@pytest.mark.parametrize(
    ("kind", "options", "forms"),
    [
        for_real("dqn", {"double_dqn": True, "target_update_interval": 3}, 1),
        ("ddpg", {}, 1),
        ("td3", {"policy_delay": 3, "tau": 0.3}, 2),
        for_real("sac", {"min_alpha": 0.999}, 1),
        ("redq", {}, 1),
        ("cql", {"num_random": 2}, 1),
        ("iql", {}, 1),
    ],
)
def test_off_policy_losses_with_their_noise_and_targets(graphs, kind, options, forms):
    module, data = offpolicy.example(kind, width=16, rows=40)
    data = with_masked_nans(data).set("priority_weight", torch.rand(40))
    data["steps_to_next_obs"] = torch.randint(1, 4, (40, 1))
    assert_same_updates(offpolicy.our_loss(kind, module, **options), data, [16, 11, 13, 16], 16)
    assert graphs == ["the update"] * forms


def test_a_minibatch_with_no_real_step_moves_nothing(graphs):
    actor, critic = our_networks("normal")
    data = minibatch(actor, critic, 8).set("mask", torch.zeros(8, 1, dtype=torch.bool))
    loss = rl_objectives.ClipPPOLoss(actor, critic)
    before = copy.deepcopy(loss.state_dict())
    step = UpdateStep(loss, Adam(loss.parameters(), 0.1, weight_decay=0.1), compile=True)
    assert step(data)[0]["count"] == 0
    assert step.end_batch()["grad_norm"] == 0
    assert_close(loss.state_dict(), before, atol=0, rtol=0)
    assert not step.optimizer.state_dict()["steps"].any()
    assert graphs == ["the update"]


TEAMS = {"name": "pettingzoo", "id": "toy_teams:Skirmish", "num_envs": 2}
TENSOR = {"name": "tensor", "id": "Pendulum-v1", "num_envs": 3, "max_episode_steps": 7}
STACKED = TENSOR | {"transforms": [{"name": "frame-stack", "N": 2}, {"name": "reward-sum"}]}
EVALUATED = {
    "eval_frames": 100,
    "eval_episodes": 30,
    "env": TENSOR | {"id": "CartPole-v1", "max_episode_steps": 70},
}
SAC = TINY_DQN | {"loss": {"name": "sac"}, "env": {"id": "Pendulum-v1", "num_envs": 3}}
# Adam would make a whole step of the rounding error in a bias that batch norm cancels.
FLASH = {"loss.name": "flash-sac", "module.critic_hidden": [4, 6, 4], "optimizer.eps": 0.1}
UPDATE, LOSS, ACTING, ESTIMATOR = "the update", "the loss", "acting", "the estimator"
WHOLE, IN_STAGES = {ACTING, ESTIMATOR, UPDATE}, {ACTING, ESTIMATOR, LOSS}
PURE = {"acting and stepping", ESTIMATOR, UPDATE}


def normalised():
    return torch.nn.Sequential(torch.nn.Linear(3, 4, bias=False), torch.nn.BatchNorm1d(4))


RUNS = {
    "fillers": (TINY, {"module.normalize_observations": True, "loss.name": "ppo-kl"}, WHOLE),
    "groups": (TINY, {"learner.param_groups": {"critic_network": {"lr": 0.01}}}, WHOLE),
    "recurrent": (TINY, {"module.name": "recurrent", "collector.steps": 6}, WHOLE),
    "lstm": (TINY, {"module.name": "recurrent", "module.memory": "lstm"}, WHOLE),
    "teams": (TINY, {"env": TEAMS, "frames": 96, "learner.minibatch_size": 7}, WHOLE),
    "self-play": (TINY, {"env": TEAMS, "frames": 96, "collector.name": "self-play"}, WHOLE),
    "episodes": (TINY, {"loss.name": "grpo", "env": TENSOR}, {UPDATE, ACTING}),
    "transforms": (TINY, {"env": STACKED, "module.distribution": "tanh-normal"}, PURE),
    "evaluation": (TINY, EVALUATED, {*PURE, "evaluation"}),
    "workers": (TINY, {"collector.name": "sync"}, {ESTIMATOR, UPDATE}),
    "lazy": (TINY, {"module": {"name": "ranks:lazy"}}, WHOLE),
    "rmsprop": (TINY, {"optimizer.name": "torch.optim:RMSprop"}, IN_STAGES),
    "target_kl": (TINY, {"learner.target_kl": 1e-5}, WHOLE),
    "micro-batches": (TINY, {"learner.micro_batch_size": 12}, IN_STAGES),
    "batch norm": (SAC, {"module.encoder": {"name": normalised}}, {UPDATE, ACTING}),
    "tqc": (SAC, {"loss.name": "tqc", "module.critic": "policies:OwnCritic"}, {UPDATE, ACTING}),
    "crossq": (SAC, {"loss.name": "crossq", "optimizer.eps": 0.1}, {UPDATE, ACTING}),
    "flash-sac": (SAC, FLASH, {UPDATE, ACTING}),
    "pqn": (TINY, {"loss": {"name": "pqn"}}, WHOLE),
    "n-step": (
        TINY_DQN,
        {"learner.n_steps": 3, "module.normalize_observations": True},
        {UPDATE, ACTING},
    ),
    "priorities": (TINY_DQN, {"sampler.name": "prioritized"}, {UPDATE, ACTING}),
}


USUAL = ["fillers", "lstm", "self-play", "transforms", "evaluation", "target_kl", "micro-batches"]
USUAL += ["tqc", "flash-sac", "pqn", "priorities"]


@pytest.mark.parametrize("name", few(RUNS, *USUAL))
def test_a_compiled_run_follows_the_eager_one(graphs, caplog, name):
    recipe, changes, compiled = RUNS[name]
    recipe = recipe | {key: x for key, x in changes.items() if "." not in key}
    changes = {key: x for key, x in changes.items() if "." in key}
    for compile in (False, True):
        rl_train.train(recipe, out=str(compile), overrides=changes | {"compile": compile})
    assert "cannot compile" not in caplog.text
    assert set(graphs) == compiled
    assert len(graphs) <= 6
    assert_close(weights("True"), weights("False"), atol=1e-4, rtol=1e-4)
    assert_close(untimed("True"), untimed("False"), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("pure", [False, True])
def test_an_input_that_is_more_than_tensors_is_acted_on_eagerly(graphs, caplog, pure):
    class Labelled(TensorEnv):
        def reset(self, td=None):
            return super().reset(td).set("label", NonTensorStack("left", "right"))

        def step(self, td):
            return super().step(td).set(("next", "label"), td.get("label"))

    def policy(td):
        return td.set("action", torch.tensor([int(x == "right") for x in td["label"]]))

    policy.in_keys, policy.out_keys = ["label"], ["action"]
    env = Labelled("CartPole-v1", num_envs=2)
    env.pure = pure
    batch = next(iter(rl_train.Collector(env, policy, steps=8, compile=True)))
    assert batch["action"].tolist() == [[0] * 8, [1] * 8]
    assert caplog.text.count("runs eagerly: the entry 'label' is not a tensor") == 1
    assert not graphs


class Rising(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.level = torch.nn.Parameter(torch.zeros(()))

    def forward(self, td):
        return TensorDict(loss_level=-self.level * td["x"].mean(), level=self.level.detach())


@pytest.mark.parametrize("compile", [False, True])
def test_a_metric_that_shares_a_weights_memory_is_read_before_the_step(graphs, compile):
    loss = Rising()
    loss.level.grad = torch.tensor(1000.0)  # left by other code, and no part of the update
    step = UpdateStep(loss, Adam(loss.parameters(), 1.0), compile=compile)
    for _ in range(4):
        step(TensorDict(x=torch.ones(2), batch_size=[2]))
    assert step.end_batch()["level"] == pytest.approx((0 + 1 + 2 + 3) / 4, abs=1e-3)
    assert graphs == ["the update"] * compile


def test_the_scaffolded_loss_compiles_on_masked_batches(graphs, cli, caplog):
    cli("new-plugin", "mine", "--kind", "loss")
    (source,) = Path("mine").rglob("loss.py")
    rl_train.train(TINY | {"compile": True, "loss": {"name": f"{source}:PenaltyLoss"}})
    assert "the update" in graphs
    assert not caplog.text


class Selecting(rl_objectives.PPOLoss):
    def forward(self, td):
        value = self.critic_network(td[td["advantage"].squeeze(-1) > 0])["state_value"]
        return TensorDict(loss_value=value.sum())


def test_the_warning_of_an_eager_loss_points_into_the_users_file(graphs, caplog):
    unpadded = {"compile": True, "loss": Selecting, "env.vectorization_mode": "sync"}
    rl_train.train(TINY, overrides=unpadded)
    assert "depends on the values in a tensor (test_updates.py, line" in caplog.text


@pytest.mark.parametrize("compile", [False, True])
def test_gradients_that_were_added_through_the_optimiser_count(graphs, compile):
    loss = Rising()
    step = UpdateStep(loss, Adam(loss.parameters(), 1.0), compile=compile)
    step.optimizer.backward(loss(TensorDict(x=torch.full((2,), 5.0), batch_size=[2])))
    step(TensorDict(x=torch.ones(2), batch_size=[2]))
    assert step.end_batch()["grad_norm"] == pytest.approx((5 + 1) / 2)
