"""Mixers and off-policy team losses, against TorchRL on the same weights, and plain sums."""

import copy

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl import modules, objectives
from torchrl.objectives.multiagent import QMixerLoss as TheirQMixerLoss

import rl_marl
from rl_core import Bounded, Categorical, Composite, Unbounded, UsageError
from rl_core.batch import team_view
from rl_offpolicy import (
    DeterministicActorCritic,
    DistributionalDQNLoss,
    DQNLoss,
    MADDPGLoss,
    MASACLoss,
    QMixerLoss,
    QValuePolicy,
    StochasticActorCritic,
    VDNLoss,
)

AGENTS, ROWS, GAMMA = 3, 16, 0.9
SEEN = Composite(red=Composite(observation=Unbounded(5)).batched(AGENTS))


def build(kind, action, state=False, **options):
    seen = Composite({**SEEN, "state": Unbounded(4)}) if state else SEEN
    actions = Composite(red=Composite(action=action).batched(AGENTS))
    module = kind(seen, actions, groups=["red"], hidden=[8], **options)
    batch = seen.rand(ROWS).update(actions.rand(ROWS)).set("next", seen.rand(ROWS))
    ended = (torch.rand(ROWS, 1, 1) < 0.3).expand(ROWS, AGENTS, 1)
    batch["next", "red"].update(
        {"reward": torch.randn(ended.shape), "terminated": ended, "done": ended}
    )
    return module, team_view(batch, "red", ["red"])


def assert_same(ours, theirs, parameters):
    assert_close(ours, theirs)
    gradients = [torch.autograd.grad(x, parameters) for x in (ours, theirs)]
    assert_close(*gradients, atol=1e-5, rtol=1e-4)
    assert any(x.abs().max() > 1e-4 for x in gradients[0])


class Calling(nn.Module):
    def __init__(self, network, call):
        super().__init__()
        self.network, self.call = network, call

    def forward(self, td):
        return self.call(self.network, td)


class Plain(nn.Module):
    """Calls one of our networks on tensors, with weights that TorchRL may swap for its targets."""

    def __init__(self, network, keys, call):
        super().__init__()
        self.hidden, self.keys = (Calling(network, call),), keys
        self.names = {
            f"p{i}": name for i, (name, _) in enumerate(self.hidden[0].named_parameters())
        }
        for own, name in self.names.items():
            setattr(self, own, self.hidden[0].get_parameter(name))

    def forward(self, *values):
        td = TensorDict(dict(zip(self.keys, values, strict=True)), values[0].shape[:1])
        weights = {name: getattr(self, own) for own, name in self.names.items()}
        return torch.func.functional_call(self.hidden[0], weights, (td,))


def wrapped(network, keys, outputs, call=None):
    call = call or (lambda network, td: network(td)[outputs[0]])
    return TensorDictModule(Plain(network, keys, call), keys, outputs)


@pytest.mark.parametrize("batch", [(), (7,), (2, 7)])
def test_mixers_are_torchrls(batch):
    values, state = torch.randn(*batch, AGENTS, 1), torch.randn(*batch, 4, 2)
    ours, theirs = (x.QMixer((4, 2), 6, AGENTS, "cpu") for x in (rl_marl, modules))
    ours.load_state_dict(theirs.state_dict())
    assert_close(ours(values, state), theirs(values, state))
    assert_close(*(x.VDNMixer(AGENTS, "cpu")(values) for x in (rl_marl, modules)))
    assert (ours(values + torch.rand_like(values), state) >= ours(values, state)).all()
    with pytest.raises(ValueError, match="the state has shape"):
        ours(values, state[..., 0])
    with pytest.raises(ValueError, match="should end in"):
        ours(values[..., :2, :], state)


@pytest.mark.parametrize("state", [False, True])
@pytest.mark.parametrize("mixer", ["qmix", "vdn"])
def test_qmix_and_vdn_are_torchrls(mixer, state):
    module, rows = build(QValuePolicy, Categorical(4), state, mixer=mixer, agent_id=True)
    network, mixing = module.value_network["red"], module.mixer_network["red"]
    ours = (
        QMixerLoss(network, mixing, gamma=GAMMA)
        if mixer == "qmix"
        else VDNLoss(network, gamma=GAMMA)
    )
    greedy = modules.QValueModule("categorical", out_keys=["action", "action_value", "local"])
    local = TensorDictSequential(wrapped(network, ["observation"], ["action_value"]), greedy)
    keys = ["local", "state" if state else "observation"]
    mix = lambda x, td: x(td.set("chosen_action_value", td["local"]))["chosen_action_value"]  # noqa: E731
    theirs = TheirQMixerLoss(
        local,
        wrapped(mixing, keys, ["chosen_action_value"], mix),
        delay_value=True,
        action_space="categorical",
    )
    theirs.set_keys(action_value="action_value", local_value="local", action="action")
    theirs.make_value_estimator(gamma=GAMMA)
    objectives.SoftUpdate(theirs, tau=0.1)
    for parameter in module.parameters():  # so that the targets are not the trained networks
        parameter.data += 0.2 * torch.randn_like(parameter)
    team = rows.clone()
    team["next", "reward"] = rows["next", "reward"].mean(1)
    team["next", "done"] = team["next", "terminated"] = rows["next", "done"][:, 0]
    assert_same(ours(rows)["loss_qvalue"], theirs(team)["loss"], [*module.parameters()])


@pytest.mark.parametrize("shared", [True, False])
def test_maddpg_is_torchrls(shared):
    options = {"centralized_critic": True, "num_qvalue_nets": 1, "share_params": shared}
    module, rows = build(DeterministicActorCritic, Bounded(-2, 3, 2), **options)
    actor, critic = module.actor_network["red"], module.qvalue_network["red"]
    theirs = objectives.DDPGLoss(
        wrapped(actor, ["observation"], ["action"]),
        wrapped(critic, ["observation", "action"], ["state_action_value"]),
    )
    theirs.make_value_estimator(gamma=GAMMA)
    objectives.SoftUpdate(theirs, tau=0.1)
    ours = MADDPGLoss(actor, critic, gamma=GAMMA)
    for parameter in module.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    for key, network in (("loss_actor", actor), ("loss_value", critic)):
        assert_same(ours(rows)[key], theirs(rows.clone())[key], [*network.parameters()])


@pytest.mark.filterwarnings("ignore")
def test_masac_is_torchrls(monkeypatch):
    options = {"centralized_critic": True, "num_qvalue_nets": 1}
    module, rows = build(StochasticActorCritic, Bounded(-1, 1, 2), True, **options)
    actor, critic = module.actor_network["red"], module.qvalue_network["red"]

    def parameters(network, td):
        normal = network.get_dist(td).normal
        return normal.loc, normal.scale

    policy = modules.ProbabilisticActor(
        wrapped(actor, ["observation"], ["loc", "scale"], parameters),
        ["loc", "scale"],
        distribution_class=modules.TanhNormal,
        return_log_prob=True,
    )
    settings = {"alpha_init": 0.3, "target_entropy": -2.0, "loss_function": "l2"}
    value = wrapped(critic, ["state", "action"], ["state_action_value"])
    theirs = objectives.SACLoss(policy, [value], num_qvalue_nets=1, **settings)
    theirs.make_value_estimator(gamma=GAMMA)
    objectives.SoftUpdate(theirs, tau=0.1)
    ours, noise = MASACLoss(actor, critic, gamma=GAMMA, **settings), torch.tensor([0.3, -1.2])
    monkeypatch.setattr(torch.Tensor, "normal_", lambda x: x.copy_(noise))
    monkeypatch.setattr(torch, "randn_like", lambda x: noise.expand_as(x))
    mine, expected = ours(rows), theirs(rows.clone())
    for key in ("loss_qvalue", "loss_alpha", "entropy"):
        assert_close(mine[key], expected[key])
    assert_same(mine["loss_actor"], expected["loss_actor"], [*actor.parameters()])


def with_absences(rows):
    """Some are dead with garbage in their entries, some die now, and some arrive."""
    rows, here = rows.clone(), torch.rand(ROWS, AGENTS, 1) < 0.7
    here[:, 0] = True
    ending = here & (torch.rand(here.shape) < 0.4)
    rows["mask"], rows["next", "terminated"] = here, ending
    rows["next", "mask"] = ~ending & (here | (torch.rand(here.shape) < 0.5))
    rows["observation"][~here[..., 0]] = rows["next", "reward"][~here] = torch.nan
    rows["next", "observation"][~rows["next", "mask"][..., 0]] = torch.nan
    return rows


def test_vdn_adds_up_those_who_are_there():
    module, rows = build(QValuePolicy, Categorical(4))
    rows, network = with_absences(rows), module.value_network["red"]
    errors = []
    for row in rows:
        now, ahead = (network(x.copy())["action_value"] for x in (row, row["next"]))
        here, there = (x["mask"][:, 0].nonzero()[:, 0] for x in (row, row["next"]))
        reward = sum(row["next", "reward"][x, 0] for x in here) / AGENTS
        target = reward + GAMMA * sum(ahead[x].max() for x in there)
        errors.append(sum(now[x, row["action"][x]] for x in here) - target)
    out = VDNLoss(network, gamma=GAMMA)(rows)
    assert_close(out["td_error"], torch.stack(errors).abs())
    assert_close(out["loss_qvalue"], torch.stack(errors).square().mean())
    assert out["count"] == ROWS


def test_a_centralised_critic_ignores_the_absent():
    module, rows = build(StochasticActorCritic, Bounded(1, 3, 2), centralized_critic=True)
    loss, rows = (
        MASACLoss(module.actor_network["red"], module.qvalue_network["red"]),
        with_absences(rows),
    )
    other = rows.apply(lambda x: x.nan_to_num(5.0) if x.is_floating_point() else x)
    other["action"][~rows["mask"][..., 0]] = 2.5
    results = []
    for each in (rows, other):
        torch.manual_seed(0)
        out = loss(each)
        results.append(
            (
                dict(out),
                torch.autograd.grad(out["loss_actor"] + out["loss_qvalue"], [*module.parameters()]),
            )
        )
    assert_close(*results)
    assert_close(*(loss.qvalue_network(x.copy())["state_action_value"] for x in (rows, other)))


def test_a_recurrent_loss_equals_stepping_each_sequence():
    module, _ = build(QValuePolicy, Categorical(4), memory="gru", state_size=6)
    network, length = module.value_network["red"], 5
    loss = DQNLoss(network, gamma=GAMMA, double_dqn=True)
    slow = copy.deepcopy(network)
    for parameter in module.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    seen, shape = torch.randn(2, length + 1, AGENTS, 5), (2, length, AGENTS)
    following = {"reward": torch.randn(*shape, 1), "terminated": torch.zeros(*shape, 1, dtype=bool)}
    rows = TensorDict(
        observation=seen[:, :-1],
        action=torch.randint(4, shape),
        recurrent_state=torch.randn(*shape, 6),
        next=TensorDict(observation=seen[:, 1:], **following, batch_size=shape[:2]),
        batch_size=shape[:2],
    )
    rows["collector", "mask"] = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 0, 0]], dtype=bool)

    def stepped(each):
        state, values = rows["recurrent_state"][:, 0], []
        for observation in seen.unbind(1):
            td = each(
                TensorDict(observation=observation, recurrent_state=state, batch_size=[2, AGENTS])
            )
            state = td["next", "recurrent_state"]
            values.append(td["action_value"])
        return torch.stack(values, 1)

    values = stepped(network)
    ahead = stepped(slow)[:, 1:].gather(-1, values[:, 1:].argmax(-1, keepdim=True)).detach()
    errors = (
        values[:, :-1].gather(-1, rows["action"][..., None]) - following["reward"] - GAMMA * ahead
    )
    expected = errors[rows["collector", "mask"]].square().mean()
    assert_same(loss(rows)["loss_qvalue"], expected, [*module.parameters()])


def test_a_critic_that_sees_one_agent_is_not_taken_for_maddpgs():
    module, _ = build(DeterministicActorCritic, Bounded(-1, 1, 2), num_qvalue_nets=1)
    with pytest.raises(UsageError, match=r'centralized_critic = true.*"ddpg"'):
        MADDPGLoss(module.actor_network["red"], module.qvalue_network["red"])


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("centralized", [True, False])
def test_a_positive_agent_dim_counts_from_the_front(centralized, shared):
    class Linear(rl_marl.MultiAgentNetBase):
        def _build_single_net(self, *, device):
            return nn.LazyLinear(4)

    options = {"n_agents": AGENTS, "centralized": centralized, "share_params": shared}
    front, back, x = (
        Linear(agent_dim=1, **options),
        Linear(agent_dim=-2, **options),
        torch.randn(7, AGENTS, 5),
    )
    front(x), back(x)
    back.load_state_dict(front.state_dict())
    assert_close(front(x), back(x))
    with pytest.raises(ValueError, match="agents on axis 1"):
        front(x[0])


def test_a_team_widens_only_its_own_range_of_returns():
    seen = Composite(red=SEEN["red"], blue=SEEN["red"])
    action = Composite(action=Categorical(2)).batched(AGENTS)
    actions = Composite(red=action, blue=action)
    module = QValuePolicy(seen, actions, groups=["red", "blue"], num_atoms=3, v_min=0, v_max=4)
    networks = module.value_network
    DistributionalDQNLoss(networks["red"]).after_batch({"cut_below": 0.0, "cut_above": 1.0})
    assert networks["red"].support.tolist() == [0, 4, 8]
    assert networks["blue"].support.tolist() == [0, 2, 4]
