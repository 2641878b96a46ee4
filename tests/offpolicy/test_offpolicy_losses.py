import copy
import math

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from thorough import few
from torch import nn

from rl_bench._rows.offpolicy import LOSSES, example, our_loss, torchrl_loss, torchrl_networks
from rl_core import Bounded, Composite, Unbounded, UsageError
from rl_core.testing import check_loss, example_batch
from rl_offpolicy import (
    CQLLoss,
    DDPGLoss,
    DeterministicActorCritic,
    DQNLoss,
    IQLLoss,
    SACLoss,
    StochasticActorCritic,
    TD3Loss,
)

OBSERVATIONS = Composite(observation=Unbounded(8))
VARIANTS = [
    *((kind, {}) for kind in LOSSES),
    ("dqn", {"double_dqn": True, "loss_function": "smooth_l1"}),
    ("ddpg", {"delay_actor": True, "loss_function": "l1"}),
    ("td3", {"policy_noise": 0.9, "noise_clip": 0.7}),
    ("sac", {"alpha_init": 0.3, "target_entropy": -1.5, "loss_function": "l2"}),
    ("redq", {"sub_sample_len": 4, "alpha_init": 0.3}),
    ("cql", {"temperature": 2.0, "min_q_weight": 3.0, "deterministic_backup": False}),
    ("iql", {"expectile": 0.9, "temperature": 20.0}),
]


@pytest.fixture
def same_noise(monkeypatch):
    """Every draw of an action's noise is the same, in whatever order and shape a side draws."""
    normal, unit = torch.tensor([0.3, -1.2, 0.8, -0.1]), torch.tensor([0.1, 0.9, 0.4, 0.7])

    def fix():
        monkeypatch.setattr(torch.Tensor, "normal_", lambda x: x.copy_(normal))
        monkeypatch.setattr(torch, "randn_like", lambda x: normal.expand_as(x))
        monkeypatch.setattr(torch.Tensor, "uniform_", uniform)
        monkeypatch.setattr(torch, "randperm", lambda n, **options: (3 * torch.arange(n) + 1) % n)

    def uniform(x, low=0, high=1, **options):
        return x.copy_(low + (high - low) * unit) if x.shape[-1] == 4 else x.zero_()

    return fix


def minimised(out):
    return {k: x for k, x in out.items() if str(k).startswith("loss") and k != "loss_actor_bc"}


def shake(module):
    for parameter in module.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)


def trained(loss):
    return {key: x for key, x in loss.named_parameters() if x.requires_grad}


@pytest.mark.parametrize("replayed", [False, True], ids=["plain", "weighted-n-step"])
@pytest.mark.parametrize(("kind", "options"), VARIANTS, ids=str)
def test_values_and_gradients_are_torchrls(kind, options, replayed, same_noise):
    module, data = example(kind, width=16, rows=24)
    if replayed:
        data["priority_weight"] = torch.rand(24)
        if kind not in ("redq", "iql"):  # TorchRL's drop this entry; see the worked targets
            data["steps_to_next_obs"] = torch.randint(1, 4, (24, 1))
    ours, earlier = our_loss(kind, module, **options), torchrl_loss(kind, module, **options)
    shake(module)  # so that the targets are not the trained networks
    theirs = torchrl_loss(kind, module, **options)
    for (key, x), old in zip(theirs.named_children(), earlier.children(), strict=True):
        if key.startswith("target_"):
            x.data.update_(old.data)
    same_noise()

    found, expected = minimised(ours(data)), minimised(theirs(data.clone()))
    expected = {"loss_qvalue": expected["loss"]} if kind == "dqn" else expected
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)

    sum(found.values()).backward()
    sum(expected.values()).backward()
    for parameter in module.parameters():  # lay our gradients out as TorchRL lays out weights
        parameter.data = parameter.grad
    gradients = trained(torchrl_loss(kind, module, **options))
    if "log_alpha" in gradients:
        gradients["log_alpha"] = ours.log_alpha.grad
    wanted = {key: x.grad for key, x in trained(theirs).items()}
    torch.testing.assert_close(gradients, wanted, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("kind", LOSSES)
def test_torchrls_networks_give_what_ours_do(kind, same_noise):
    module, data = example(kind, width=16, rows=12)
    ours, networks = our_loss(kind, module), torchrl_networks(kind, module)
    options = {"action_spec": Bounded(-1, 1, 4)} if kind in ("td3", "cql") else {}
    foreign = type(ours)(*networks, **options)
    check_loss(foreign, data)
    same_noise()
    outs = [loss(data) for loss in (ours, foreign)]
    torch.testing.assert_close(*map(dict, outs), atol=1e-5, rtol=1e-4)
    for out in outs:
        sum(minimised(out).values()).backward()
    norms = [sum(x.grad.square().sum() for x in trained(y).values()) for y in (ours, foreign)]
    torch.testing.assert_close(*norms, atol=0, rtol=1e-3)


@pytest.mark.parametrize("kind", few(LOSSES, "dqn", "sac"))
def test_it_compiles_whole_and_once(kind):
    torch.compiler.reset()
    module, data = example(kind, width=8, rows=6)
    data.update({"priority_weight": torch.rand(6), "steps_to_next_obs": torch.ones(6, 1).long()})
    loss = our_loss(kind, module)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for step in range(4):
        with torch._dynamo.config.patch(error_on_recompile=step > 1):  # TD3 has two forms
            outs = []
            for forward in (compiled, loss):
                torch.manual_seed(step)
                out = forward(data)
                total, weights = sum(minimised(out).values()), list(trained(loss).values())
                outs.append(
                    (dict(out), torch.autograd.grad(total, weights, materialize_grads=True))
                )
        torch.testing.assert_close(*outs)
        loss.after_step()


def table(values):
    """A Q-network whose observation is a one-hot state, and whose weights are the table."""
    layer = nn.Linear(len(values), len(values[0]), bias=False)
    layer.weight.data = torch.tensor(values).t().clone()
    return TensorDictModule(layer, ["observation"], ["action_value"])


def step(*, terminated=False, truncated=False, **entries):
    flags = {"terminated": [[terminated]], "truncated": [[truncated]]}
    following = {"observation": [[0.0, 1.0]], "reward": [[1.0]], **flags}
    return TensorDict({"observation": [[1.0, 0.0]], "action": [0], "next": following, **entries}, 1)


@pytest.mark.parametrize(
    ("entries", "target"),
    [
        ({}, 10),
        ({"truncated": True}, 10),
        ({"terminated": True}, 1),
        ({"terminated": True, "truncated": True}, 1),
        ({"steps_to_next_obs": [[2]]}, 9.1),
    ],
)
def test_worked_targets(entries, target):
    out = DQNLoss(table([[0.0, 0.0], [10.0, 5.0]]), gamma=0.9)(step(**entries))
    assert out["td_error"].item() == pytest.approx(target)
    assert out["loss_qvalue"].item() == pytest.approx(target**2)


def test_a_nan_after_termination_is_not_read():
    data = step(terminated=True)
    data["next", "observation"].fill_(torch.nan)
    assert DQNLoss(table([[0.0, 0.0], [10.0, 5.0]]))(data)["loss_qvalue"] == 1


@pytest.mark.parametrize(
    ("double", "allowed", "ahead"), [(0, 1, 9), (0, 0, 5), (1, 1, 9), (1, 0, 2)]
)
def test_the_next_action_is_an_allowed_one(double, allowed, ahead):
    network = table([[0.0, 0.0, 0.0], [9.0, 5.0, 2.0]])
    loss = DQNLoss(network, gamma=1, double_dqn=bool(double))
    network.module.weight.data[:, 1] = torch.tensor([8.0, 1.0, 3.0])
    data = step(action_mask=[[True] * 3])
    with pytest.raises(UsageError, match=r"'next\.action_mask'"):
        loss(data)
    data["next", "action_mask"] = torch.tensor([[bool(allowed), True, True]])
    assert loss(data)["td_error"] == 1 + ahead


@pytest.mark.parametrize("kind", LOSSES)
def test_masked_steps_are_as_if_absent(kind, same_noise):
    module, data = example(kind, width=8, rows=12)
    loss = our_loss(kind, module)
    same_noise()
    real = torch.rand(12) < 0.6
    expected = loss(data[real])
    data["observation"][~real] = torch.nan
    found = loss(data.set(("collector", "mask"), real).reshape(3, 4))
    assert found["td_error"].shape == (3, 4)
    found["td_error"] = found["td_error"].flatten()[real]
    torch.testing.assert_close(dict(found), dict(expected))


def test_the_target_entropy_of_six_actions_is_minus_six():
    observations, actions = OBSERVATIONS.batched(5), Bounded(-1, 1, (2, 3)).batched(5)
    module = StochasticActorCritic(observations, actions, hidden=[8])
    loss = SACLoss(module.actor_network, module.qvalue_network)
    out = loss(example_batch(module, observations))
    out["loss_alpha"].backward()
    assert (out["entropy"] - loss.log_alpha.grad).item() == pytest.approx(-6)


def test_alpha_keeps_to_its_limits_or_stays_fixed():
    module, data = example("redq", width=8, rows=4)
    loss = our_loss("redq", module, max_alpha=1.0)
    for start, end in ((5, 1), (-5, 0.1)):
        loss.log_alpha.data.fill_(start)
        loss.after_step()
        assert loss(data)["alpha"].item() == pytest.approx(end)
    assert "loss_alpha" not in our_loss("sac", module, fixed_alpha=True)(data)


def constant_critics(module, values):
    for parameter in module.qvalue_network.parameters():
        parameter.data.zero_()
    parameter.data += torch.tensor(values).view(-1, 1, 1)  # the last bias


def test_redq_takes_the_least_of_a_fresh_pair():
    module, data = example("redq", width=8, rows=1)
    constant_critics(module, range(10))
    loss = our_loss("redq", module, gamma=1, alpha_init=1e-9, min_alpha=None)
    data["next"].update({"reward": torch.full((1, 1), -9.0), "terminated": torch.zeros(1, 1) > 0})
    least = torch.tensor([18 - round(loss(data)["td_error"].item()) for _ in range(600)])
    chances = torch.arange(9, -1, -1) / 45
    torch.testing.assert_close(least.bincount(minlength=10) / 600, chances, atol=0.05, rtol=0)


def test_cql_integrates_over_the_actions_own_range():
    """With Q = 0 each of the three kinds of draw estimates the volume, 5 * 5."""
    spec = Bounded(-2, 3, 2)
    module = StochasticActorCritic(OBSERVATIONS, spec, hidden=[8])
    constant_critics(module, [0.0, 0.0])
    loss = CQLLoss(
        module.actor_network, module.qvalue_network, action_spec=spec.batched(7), num_random=500
    )
    found = loss(example_batch(module, OBSERVATIONS))["loss_cql"].item()
    assert found == pytest.approx(2 * math.log(25 * 1500), abs=0.05)


def test_td3_noise_is_a_share_of_the_range(same_noise):
    spec = Bounded(0, 20, 4)
    actor = TensorDictModule(lambda x: x[:, :4] * 0 + 19, ["observation"], ["action"])
    critic = TensorDictModule(nn.Linear(4, 1, bias=False), ["action"], ["state_action_value"])
    critic.module.weight.data.fill_(1)
    loss = TD3Loss(
        actor, [critic, copy.deepcopy(critic)], action_spec=spec, policy_noise=1, gamma=1
    )
    data = example("td3", width=1, rows=1)[1].set("action", torch.zeros(1, 4))
    data["next"].update({"reward": torch.zeros(1, 1), "terminated": torch.zeros(1, 1) > 0})
    same_noise()
    assert loss(data)["td_error"].item() == pytest.approx(20 + 14 + 20 + 18)


def test_targets_follow_on_time_and_the_actor_is_delayed():
    spec = Bounded(-1, 1, 4)
    module = DeterministicActorCritic(OBSERVATIONS, spec, hidden=[8], normalize_observations=True)
    make = lambda: TD3Loss(module.actor_network, module.qvalue_network, action_spec=spec, tau=0.25)  # noqa: E731
    loss, data = make(), example_batch(module, OBSERVATIONS)
    start = copy.deepcopy(module.qvalue_network.state_dict())
    shake(module)
    module.update_statistics(data)
    assert "loss_actor" in loss(data)
    loss.after_step()
    torch.testing.assert_close(loss.target_qvalue_network.state_dict(), start)

    loss, saved = make(), loss.state_dict()
    loss.load_state_dict(saved)
    assert "loss_actor" not in loss(data)
    loss.after_step()
    assert "loss_actor" in loss(data)
    for key, x in module.qvalue_network.state_dict().items():
        expected = x if "moments" in key else 0.75 * start[key] + 0.25 * x
        torch.testing.assert_close(loss.target_qvalue_network.state_dict()[key], expected)


@pytest.mark.parametrize("kind", LOSSES[1:])
def test_the_actors_loss_trains_no_part_of_the_critic(kind):
    module, data = example(kind, width=8, rows=6)
    critics = module.qvalue_network
    critics.encoder = nn.Sequential(critics.encoder, nn.Linear(8, 8))  # as a convolution would be
    loss = our_loss(kind, module)
    out = loss(data)
    out["loss_actor"].backward(retain_graph=True)
    assert all(x.grad is None for x in critics.parameters())
    out["loss_value" if kind == "ddpg" else "loss_qvalue"].backward()
    assert critics.encoder[1].weight.grad.any()
    shake(critics.encoder)
    before = loss.target_qvalue_network.encoder[1].weight.clone()
    loss.after_step()
    loss.after_step()
    assert not torch.equal(before, loss.target_qvalue_network.encoder[1].weight)


@pytest.mark.parametrize("kind", ["dqn", "ddpg", "sac", "iql"])
@pytest.mark.parametrize(
    "key", ["action", ("next", "reward"), ("next", "terminated"), "priority_weight"], ids=str
)
def test_a_shape_that_would_broadcast_is_refused(kind, key):
    module, data = example(kind, width=8, rows=4)
    data["priority_weight"] = torch.ones(4)
    data[key] = data[key][:, 0] if data[key].ndim > 1 else data[key][:, None]
    with pytest.raises(UsageError, match=f"{key if isinstance(key, str) else key[1]}'.*shape"):
        our_loss(kind, module)(data)


def test_networks_that_cannot_work_are_refused():
    soft, hard = (example(kind, width=8, rows=1)[0] for kind in ("iql", "td3"))
    lazy = TensorDictModule(nn.LazyLinear(2), ["observation"], ["action_value"])
    for make, message in [
        (lambda: SACLoss(hard.actor_network, hard.qvalue_network), "needs a stochastic actor"),
        (lambda: DDPGLoss(soft.actor_network, soft.qvalue_network), "a deterministic actor"),
        (lambda: IQLLoss(soft.actor_network, lazy, soft.value_network), "a list of modules"),
        (lambda: DQNLoss(soft.value_network), "writes 'action_value'"),
        (lambda: DQNLoss(lazy), "lazy layers"),
        (lambda: our_loss("redq", soft, sub_sample_len=3), "there are 2 critics"),
        (lambda: our_loss("redq", soft, alpha_init=0.01), "must lie from min_alpha"),
        (lambda: our_loss("sac", soft, delay_actor=True), "no option 'delay_actor'"),
    ]:
        with pytest.raises(UsageError, match=message):
            make()


@pytest.mark.parametrize(("high", "entropy"), [(1, -6), (3, -6), (0.1, -6 + 6 * math.log(0.1))])
def test_the_target_entropy_fits_the_range(high, entropy):
    module = StochasticActorCritic(OBSERVATIONS, Bounded(-high, high, 6), hidden=[])
    loss = SACLoss(module.actor_network, module.qvalue_network)
    assert loss.target_entropy == pytest.approx(entropy)
    assert loss.target_entropy < 6 * math.log(2 * high)  # that of a uniform action


def test_a_number_of_critics_that_changes_the_algorithm_is_pointed_out(caplog):
    module = DeterministicActorCritic(OBSERVATIONS, Bounded(-1, 1, 2), hidden=[])
    DDPGLoss(module.actor_network, module.qvalue_network)
    assert "meant for one critic, but num_qvalue_nets is 2" in caplog.text
