"""SAC and IQL on choices, the duelling head, and the distributional loss."""

import copy
import math

import pytest
import torch
from device_recipes import RECIPES
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close

import rl_train
from rl_bench._rows.offpolicy import example
from rl_core import Bounded, Categorical, Composite, Unbounded, UsageError
from rl_core.testing import check_loss
from rl_offpolicy import (
    DistributionalDQNLoss,
    DQNLoss,
    IQLLoss,
    OffPolicyLoss,
    QValuePolicy,
    SACLoss,
    StochasticActorCritic,
)
from rl_offpolicy._losses.distributional import project

SPECS = Composite(observation=Unbounded(8)), Categorical(4)


def transitions(replayed=False):
    data = example("dqn", width=1, rows=24)[1]
    if replayed:
        data.update(
            {"priority_weight": torch.rand(24), "steps_to_next_obs": torch.randint(1, 4, (24, 1))}
        )
    return data


def shake(module):
    for parameter in module.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)


def linear_copy(stack, member=None):
    """One hidden layer of ours, in torch's own layers."""
    weights = [x.detach() if member is None else x.detach()[member] for x in stack.parameters()]
    first, second = nn.Linear(*weights[0].shape), nn.Linear(*weights[2].shape)
    for layer, weight, bias in ((first, *weights[:2]), (second, *weights[2:])):
        layer.load_state_dict({"weight": weight.t(), "bias": bias.flatten()})
    return nn.Sequential(first, nn.ReLU(), second)


def sac_networks(module, writes="action_value"):
    from torchrl import modules

    logits = TensorDictModule(
        linear_copy(module.actor_network.network), ["observation"], ["logits"]
    )
    actor = modules.ProbabilisticActor(
        logits, ["logits"], distribution_class=torch.distributions.Categorical
    )
    stack = module.qvalue_network.network
    return actor, [
        TensorDictModule(linear_copy(stack, n), ["observation"], [writes]) for n in (0, 1)
    ]


def compare_with_torchrl(ours, make_theirs, module, data, names):
    """Values, and then gradients, which `make_theirs` lays out as TorchRL lays out weights."""
    earlier = make_theirs()
    shake(module)  # so that the targets are not the trained networks
    theirs = make_theirs()
    for (key, x), old in zip(theirs.named_children(), earlier.children(), strict=True):
        if key.startswith("target_"):
            x.data.update_(old.data)
    found, expected = ours(data), theirs(data.clone())
    assert_close(
        [found[x] for x in names], [expected[x] for x in names.values()], atol=1e-5, rtol=1e-4
    )
    for out in (found, expected):
        sum(x for key, x in out.items() if key.startswith("loss")).backward()
    for parameter in module.parameters():
        parameter.data = parameter.grad
    gradients = {key: x for key, x in make_theirs().named_parameters() if x.requires_grad}
    if "log_alpha" in gradients:
        gradients["log_alpha"] = ours.log_alpha.grad
    assert_close(
        gradients,
        {key: x.grad for key, x in theirs.named_parameters() if x.requires_grad},
        atol=2e-5,
        rtol=1e-3,
    )


@pytest.mark.parametrize("replayed", [False, True], ids=["plain", "weighted-n-step"])
@pytest.mark.parametrize(
    "options", [{"target_entropy_weight": 0.7}, {"target_entropy": 0.2}], ids=str
)
def test_sac_on_choices_is_torchrls(options, replayed):
    from torchrl import objectives

    module, options = StochasticActorCritic(*SPECS, hidden=[16]), options | {"alpha_init": 0.3}

    def make_theirs():
        loss = objectives.DiscreteSACLoss(
            *sac_networks(module),
            action_space="categorical",
            num_actions=4,
            loss_function="l2",
            **options,
        )
        objectives.SoftUpdate(loss, tau=0.005)
        return loss

    ours = SACLoss(module.actor_network, module.qvalue_network, **options)
    names = ["loss_qvalue", "loss_actor", "loss_alpha", "alpha", *["entropy"] * (not replayed)]
    compare_with_torchrl(ours, make_theirs, module, transitions(replayed), {x: x for x in names})


def test_sac_on_choices_can_go_by_the_mean_of_its_critics():
    module, data = StochasticActorCritic(*SPECS, hidden=[16]), transitions()
    networks, alpha = (module.actor_network, module.qvalue_network), 0.3
    found = SACLoss(*networks, alpha_init=alpha, average_critics=True)(data)

    def soft_value(seen):
        log_p = linear_copy(module.actor_network.network)(seen).log_softmax(-1)
        values = torch.stack([linear_copy(module.qvalue_network.network, n)(seen) for n in (0, 1)])
        return values, (log_p.exp() * (values.mean(0) - alpha * log_p)).sum(-1)

    (values, now), (_, ahead) = (soft_value(x["observation"]) for x in (data, data["next"]))
    target = data["next", "reward"][:, 0] + 0.99 * ahead * ~data["next", "terminated"][:, 0]
    errors = values[:, torch.arange(24), data["action"]] - target
    assert_close(found["loss_qvalue"], errors.square().sum(0).mean())
    assert_close(found["loss_actor"], -now.mean())
    module = StochasticActorCritic(SPECS[0], Bounded(-1, 1, 2), hidden=[16])
    with pytest.raises(UsageError, match="average_critics is for choices"):
        SACLoss(module.actor_network, module.qvalue_network, average_critics=True)


def test_iql_on_choices_is_torchrls():
    from torchrl import modules, objectives

    module = StochasticActorCritic(*SPECS, hidden=[16], state_value=True)
    options = {"expectile": 0.8, "temperature": 0.5}

    def make_theirs():
        value = modules.ValueOperator(linear_copy(module.value_network.network), ["observation"])
        networks = *sac_networks(module, "state_action_value"), value
        loss = objectives.DiscreteIQLLoss(
            *networks, action_space="categorical", loss_function="l2", **options
        )
        objectives.SoftUpdate(loss, tau=0.005)
        return loss

    ours = IQLLoss(module.actor_network, module.qvalue_network, module.value_network, **options)
    names = {x: x for x in ("loss_qvalue", "loss_actor", "loss_value")}
    data = transitions(replayed=True).exclude("steps_to_next_obs")  # which TorchRL's IQL drops
    compare_with_torchrl(ours, make_theirs, module, data, names)
    with pytest.raises(UsageError, match="one index for each step"):
        ours(data.set("action", data["action"] + 0.5))


def test_iql_imitates_only_the_policys_own_decisions():
    module, data = StochasticActorCritic(*SPECS, hidden=[16], state_value=True), transitions()
    loss = IQLLoss(module.actor_network, module.qvalue_network, module.value_network)
    expected = loss(data[:10])["loss_actor"]
    assert_close(loss(data.set("acted", torch.arange(24)[:, None] < 10))["loss_actor"], expected)


def test_sac_takes_torchrls_networks_for_choices():
    module, data = StochasticActorCritic(*SPECS, hidden=[16]), transitions()
    foreign = SACLoss(*sac_networks(module))
    check_loss(foreign, data)
    assert_close(
        dict(foreign(data)), dict(SACLoss(module.actor_network, module.qvalue_network)(data))
    )


def test_masked_choices_count_for_sac_as_if_they_were_not_there():
    wide = StochasticActorCritic(SPECS[0], Categorical(6), hidden=[16])
    shake(wide)
    narrow = StochasticActorCritic(*SPECS, hidden=[16])
    narrow.load_state_dict(
        {k: x[..., :4] if k[-1] == "1" else x for k, x in wide.state_dict().items()}
    )
    data = transitions()
    masked = data.clone()
    masked["action_mask"] = masked["next", "action_mask"] = (torch.arange(6) < 4).expand(24, -1)
    outs = [
        SACLoss(x.actor_network, x.qvalue_network, alpha_init=0.5)(td)
        for x, td in ((wide, masked), (narrow, data))
    ]
    assert_close(*map(dict, outs))
    (outs[0]["loss_actor"] + outs[0]["loss_qvalue"]).backward()
    assert all(x.grad.isfinite().all() for x in wide.parameters())
    assert not wide.actor_network.network.bias1.grad[4:].any()


def test_sacs_warm_up_takes_each_allowed_choice_alike():
    module = StochasticActorCritic(*SPECS, hidden=[4], init_random_frames=10)
    module.actor_network.network.bias1.data[0] = 50
    td = (
        SPECS[0]
        .rand(6000)
        .set("action_mask", torch.tensor([True, False, True, True]).expand(6000, -1))
    )
    assert_close(
        module(td.copy())["action"].bincount() / 2000,
        torch.tensor([1.0, 0, 1, 1]),
        atol=0.1,
        rtol=0,
    )
    module.update_statistics(td)
    assert not module(td.copy())["action"].any()


class AtomsFirst(nn.Module):
    def forward(self, x):
        return x.unflatten(-1, (4, -1)).mT


@pytest.mark.parametrize("replayed", [False, True], ids=["plain", "weighted-n-step"])
def test_the_distributional_loss_is_torchrls(replayed):
    from torchrl import data, modules, objectives

    module = QValuePolicy(*SPECS, hidden=[16], num_atoms=11, v_min=-2, v_max=3)

    def make_theirs():
        network = nn.Sequential(*linear_copy(module.value_network.network), AtomsFirst())
        actor = modules.DistributionalQValueActor(
            network, torch.linspace(-2, 3, 11), spec=data.Categorical(4)
        )
        loss = objectives.DistributionalDQNLoss(actor, gamma=0.9)
        objectives.SoftUpdate(loss, tau=0.005)
        return loss

    ours = DistributionalDQNLoss(module.value_network, gamma=0.9)
    compare_with_torchrl(ours, make_theirs, module, transitions(replayed), {"loss_qvalue": "loss"})


@given(st.integers(2, 9), st.integers(0, 999))
def test_a_projection_keeps_the_mass_and_the_clipped_mean(atoms, seed):
    torch.manual_seed(seed)
    support, masses = torch.linspace(-1, 3, atoms), torch.rand(5, 7).softmax(-1)
    returns = (3 * torch.randn(5, 7)).where(
        torch.rand(5, 7) < 0.7, support[torch.randint(atoms, (5, 7))]
    )
    target = project(returns, masses, support)
    assert (target >= 0).all()
    assert_close(target.sum(-1), torch.ones(5))
    assert_close(target @ support, (masses * returns.clamp(-1, 3)).sum(-1))


@pytest.mark.parametrize(
    ("reward", "terminated", "allowed", "target", "clipped"),
    [
        (0.5, False, [1, 1], [0, 0.5, 0.5], 0),  # 0.5 + 2 / 2
        (0.5, False, [1, 0], [0.5, 0.5, 0], 0),
        (0.25, True, [1, 1], [0.75, 0.25, 0], 0),
        (1.5, False, [1, 1], [0, 0, 1], 1),
    ],
)
def test_worked_distributional_targets(reward, terminated, allowed, target, clipped):
    """In the next state, choice 0 surely returns 0 and choice 1 returns 2."""
    network = QValuePolicy(
        Composite(observation=Unbounded(1)),
        Categorical(2),
        hidden=[],
        num_atoms=3,
        v_min=0,
        v_max=2,
    ).value_network
    now = torch.tensor([0.2, 0.3, 0.5])
    network.network.bias0.data = now.log().repeat(2)
    network.network.weight0.data = torch.tensor([[99.0, 0, 0, 0, 0, 99]])
    following = {
        "observation": [[math.nan if terminated else 1.0]],
        **{"reward": [[reward]], "terminated": [[terminated]], "action_mask": [allowed]},
    }
    step = TensorDict({"observation": [[0.0]], "action": [0], "next": following}, 1)
    out = DistributionalDQNLoss(network, gamma=0.5)(step)
    assert_close(out["loss_qvalue"], -(torch.tensor(target) * now.log()).sum())
    assert_close(
        [out["pred_value"].item(), out["target_clipped"].item()],
        [1.3, float(clipped)],
        atol=1e-5,
        rtol=0,
    )


def test_the_duelling_head_is_torchrls():
    from torchrl.modules.models.models import DuelingMlpDQNet

    network = QValuePolicy(*SPECS, hidden=[16], dueling=True).value_network
    theirs, td = DuelingMlpDQNet(4), transitions()
    theirs.features = nn.Identity()
    theirs.value, theirs.advantage = map(linear_copy, network.network.children())
    assert_close(network(td)["action_value"], theirs(td["observation"]))


def test_a_duelling_distribution_is_centred_atom_by_atom():
    network = QValuePolicy(*SPECS, hidden=[16], dueling=True, num_atoms=5).value_network
    td = network(transitions())
    assert_close(td["atom_logits"].mean(1), network.network.value(td["observation"]))
    assert_close(td["action_value"], td["atom_logits"].softmax(-1) @ torch.linspace(-10, 10, 5))
    check_loss(DQNLoss(copy.deepcopy(network)), transitions())


def test_mistakes_are_named():
    with pytest.raises(UsageError, match="with num_atoms"):
        DistributionalDQNLoss(QValuePolicy(*SPECS).value_network)
    with pytest.raises(UsageError, match="takes no loss_function"):
        DistributionalDQNLoss(QValuePolicy(*SPECS, num_atoms=3).value_network, loss_function="l1")
    with pytest.raises(UsageError, match="must be less than v_max"):
        QValuePolicy(*SPECS, num_atoms=3, v_min=10)
    with pytest.raises(UsageError, match='for several choices, take the loss "ppo-clip"'):
        QValuePolicy(SPECS[0], Categorical(3, 2))
    with pytest.raises(UsageError, match="each low below its high"):
        StochasticActorCritic(SPECS[0], Bounded(torch.zeros(2), torch.tensor([1.0, 0.0]), 2))


def test_a_loss_of_ones_own_is_given_the_action_masks():
    class Looks(OffPolicyLoss):
        def __init__(self, value_network):
            super().__init__(value_network)
            self.value_network = value_network

        def terms(self, steps):
            assert not steps.next["action_mask"].all()
            return {"loss_q": self.value_network(steps.now)["action_value"].mean()}

    changes = {
        "env": {"id": "masked:InInfo"},
        "loss": Looks,
        "module.name": "q-value",
        "frames": 64,
    }
    assert rl_train.train(RECIPES["dqn"], overrides=changes, quiet=True).metrics["updates"]
    with pytest.raises(KeyError, match=r"check `module\.name`"):
        rl_train.train(RECIPES["dqn"], overrides=changes | {"module": {}}, quiet=True)
