"""CrossQ against TorchRL, TQC against sb3-contrib, and FlashSAC and PQN against plain loops."""

import copy

import pytest
import torch
from device_recipes import RECIPES, TEAM_RECIPES, merged
from runs import assert_same_run
from sb3_contrib.common.utils import quantile_huber_loss
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close
from torchrl import objectives

import rl_train
from rl_bench._rows.offpolicy import example, torchrl_networks
from rl_core import Bounded, Composite, Unbounded, UsageError
from rl_offpolicy import CrossQLoss, FlashSACLoss, StochasticActorCritic, TQCLoss

SPECS = Composite(observation=Unbounded(8)), Bounded(-1, 1, 4)
CLOSE = {"atol": 2e-5, "rtol": 1e-3}


@pytest.fixture
def data():
    _, steps = example("sac", width=16, rows=24)
    steps["next", "terminated"][::3] = True
    steps["next", "done"] = steps["next", "terminated"].clone()
    return steps


def fix_noise(monkeypatch):
    noise = torch.tensor([0.3, -1.2, 0.8, -0.1])
    monkeypatch.setattr(torch.Tensor, "normal_", lambda x: x.copy_(noise))
    monkeypatch.setattr(torch, "normal", lambda mean, deviation: mean + deviation * noise)
    monkeypatch.setattr(torch, "randn_like", lambda x: noise.expand_as(x))


def moved(kind, module, **options):
    """A loss whose targets differ from the module's critics."""
    loss = kind(module.actor_network, module.qvalue_network, alpha_init=0.3, **options)
    for weight in (x for x in module.parameters() if x.requires_grad):
        weight.data += 0.3 * torch.randn_like(weight)
    return loss


def drawn(loss, td):
    dist = loss.actor_network.get_dist(td.select("observation"))
    return (action := dist.rsample()), dist.log_prob(action)


class Normalised(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(12, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 1))

    def forward(self, observation, action):
        return super().forward(torch.cat([observation, action], -1))


def test_crossq_equals_torchrls(data, monkeypatch):
    actor, _ = torchrl_networks("sac", example("sac", width=16, rows=1)[0])
    keys = ["observation", "action"], ["state_action_value"]
    critics = [TensorDictModule(Normalised(), *keys) for _ in range(2)]
    theirs = objectives.CrossQLoss(
        copy.deepcopy(actor), copy.deepcopy(critics), alpha_init=0.3, loss_function="l2"
    )
    ours = CrossQLoss(actor, critics, alpha_init=0.3)
    fix_noise(monkeypatch)
    found, wanted = ours(data), theirs(data.clone())
    for key in ("loss_qvalue", "loss_actor", "loss_alpha"):
        assert_close(found[key], wanted[key], **CLOSE)
    for out in (found, wanted):
        (out["loss_qvalue"] + out["loss_actor"]).backward()
    gradients = theirs.qvalue_network_params["module", "0", "weight"].grad
    assert_close(torch.stack([x.module[0].weight.grad for x in critics]), gradients, **CLOSE)
    assert not any("target" in name for name, _ in ours.named_children())


def test_tqc_equals_sb3_contribs(data, monkeypatch):
    module = StochasticActorCritic(*SPECS, hidden=[8], num_quantiles=7, num_qvalue_nets=3)
    loss = moved(TQCLoss, module, gamma=0.9)
    critics, following = module.qvalue_network, data["next"]
    following["reward"] *= 3  # so that errors lie on both sides of the Huber loss's bend
    fix_noise(monkeypatch)

    def quantiles(network, td, action):
        return network.network(torch.cat([td["observation"], action], -1)).transpose(0, 1)

    action, log_prob = drawn(loss, following)
    ahead = quantiles(loss.target_qvalue_network, following, action).flatten(1).sort().values
    soft = ahead[:, : 3 * (7 - 2)] - 0.3 * log_prob[:, None]
    target = (following["reward"] + 0.9 * ~following["terminated"] * soft).detach()
    now = quantiles(critics, data, data["action"])
    action, log_prob = drawn(loss, data)
    wanted = {
        "loss_qvalue": quantile_huber_loss(now, target[:, None], sum_over_quantiles=False),
        "loss_actor": (0.3 * log_prob - quantiles(critics, data, action).mean((1, 2))).mean(),
    }
    found = loss(data)
    for key, network in (("loss_qvalue", critics), ("loss_actor", module.actor_network)):
        assert_close(found[key], wanted[key], **CLOSE)
        gradients = (torch.autograd.grad(x[key], [*network.parameters()]) for x in (found, wanted))
        assert_close(*gradients, **CLOSE)


def test_flash_sac_equals_a_loop_over_the_atoms(data, monkeypatch):
    options = {"hidden": [6, 8, 6], "norm": "batch", "residual": True, "num_atoms": 5}
    loss = moved(FlashSACLoss, StochasticActorCritic(*SPECS, **options), gamma=0.9)
    loss.qvalue_network.support.copy_(support := torch.linspace(-1.5, 2.5, 5))
    fix_noise(monkeypatch)
    own, following = copy.deepcopy(loss), data["next"]
    with torch.no_grad():
        action, log_prob = drawn(own, following)
        later = torch.cat([following["observation"], action], -1)
    both = torch.cat([torch.cat([data["observation"], data["action"]], -1), later])
    slow = copy.deepcopy(own.qvalue_network.network)  # in train mode, as the target is to run
    slow.load_state_dict(own.target_qvalue_network.network.state_dict())
    masses, atoms = slow(both)[:, 24:].softmax(-1).detach(), [-1, -0.5, 0, 0.5, 1]
    target = torch.zeros(24, 5)
    for row in range(24):
        least = min(masses[:, row], key=lambda x: x @ torch.tensor(atoms))
        for atom, mass in zip(atoms, least, strict=True):
            ahead = 0 if following["terminated"][row] else 0.9 * (atom - 0.3 * log_prob[row])
            place = (following["reward"][row] + ahead).clamp(-1.5, 2.5)
            target[row] += mass * (1 - (support - place).abs()).relu()
    log_masses = own.qvalue_network.network(both)[:, :24].log_softmax(-1)
    action, log_prob = drawn(own, data)
    logits = own.qvalue_network.eval().network(torch.cat([data["observation"], action], -1))
    wanted = {
        "loss_qvalue": -(target * log_masses).sum((0, 2)).mean(),
        "loss_actor": (0.3 * log_prob - (logits.softmax(-1) @ support).amin(0)).mean(),
    }
    found = loss(data)
    for key, name in (("loss_qvalue", "qvalue_network"), ("loss_actor", "actor_network")):
        assert_close(found[key], wanted[key], **CLOSE)
        weights = (getattr(x, name).network.weight1 for x in (loss, own))
        assert_close(*map(torch.autograd.grad, (found[key], wanted[key]), weights), **CLOSE)
    assert loss.target_entropy == -2

    loss.after_step()
    for network in (loss.actor_network.network, loss.qvalue_network.network):
        assert_close(network.weight1.norm(dim=-2).mean(), torch.tensor(1.0))
        assert (network.weight3.norm(dim=-2) - 1).abs().max() > 0.1
    slow = loss.target_qvalue_network.support
    assert_close(slow, 0.98 * torch.tensor(atoms) + 0.02 * support)


def test_pqn_regresses_on_pengs_return_over_the_allowed_choices():
    changes = {"collector.steps": 12, "estimator.gamma": 0.9, "env.max_episode_steps": 5}
    with rl_train.Trainer(RECIPES["pqn"], overrides=changes, quiet=True) as trainer:
        parts = trainer.run.components
        batch = next(iter(parts["collector"]))
        following = batch["next"]
        following["terminated"][0, 6] = following["done"][0, 6] = True
        following["reward"] = torch.randn(2, 12, 1)

        def values(td):
            seen = TensorDict(observation=td["observation"], batch_size=td.shape)
            return parts["module"].value_network(seen)["action_value"]

        best = values(following).masked_fill(~following["action_mask"], -torch.inf).amax(-1)
        assert not torch.equal(best, values(following).amax(-1))
        returns = torch.zeros(2, 12)
        for row, time in ((row, time) for row in range(2) for time in reversed(range(12))):
            ahead = best[row, time].item() * (not following["terminated"][row, time])
            if time < 11 and not following["done"][row, time]:
                ahead = 0.35 * ahead + 0.65 * returns[row, time + 1]
            returns[row, time] = following["reward"][row, time, 0] + 0.9 * ahead
        taken = values(batch).gather(-1, batch["action"][..., None])[..., 0]
        out = parts["loss"](parts["estimator"](batch))
        assert_close(out["loss_qvalue"], (taken - returns).square().mean())


@pytest.mark.parametrize("name", ["crossq", "flash-sac", "tqc, own critic", "pqn", "lstm"])
def test_resuming_is_exact(name):
    recipe = merged(RECIPES[name], {"frames": 48})
    rl_train.train(recipe, out="whole", quiet=True)
    with rl_train.Trainer(recipe, out="parts", quiet=True) as trainer:
        trainer.step(), trainer.step()
    rl_train.resume("parts", quiet=True)
    assert_same_run("parts", "whole")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("crossq", {"loss.tau": 0.1}, "no target networks"),
        ("crossq", {"env.id": "CartPole-v1"}, "needs continuous actions"),
        ("flash-sac", {"module.num_atoms": "none"}, "module that has num_atoms"),
        ("flash-sac", {"loss.loss_function": "l1"}, "takes no loss_function"),
        ("tqc, own critic", {"module.num_quantiles": 2}, "would leave none"),
        ("sac", {"module.num_quantiles": 5}, 'the loss "tqc"'),
        ("sac", {"module.num_atoms": 5}, 'the loss "flash-sac"'),
        ("independent sac", {"loss.name": "crossq"}, "absent agents"),
        ("pqn", {"module.memory": "gru"}, "neither module.memory"),
        ("dqn", {"loss.name": "pqn", "learner.name": "off-policy"}, "needs fresh steps"),
    ],
)
def test_what_does_not_go_together_is_refused(name, changes, message):
    recipe = (RECIPES | TEAM_RECIPES)[name] | {"frames": 8}
    with pytest.raises(UsageError, match=message):
        rl_train.train(recipe, overrides=changes, quiet=True)
