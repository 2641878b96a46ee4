import copy
import pickle

import pytest
import torch
import torchrl.modules
from thorough import few
from torch import nn
from torch.testing import assert_close

from rl_marl import MultiAgentConvNet, MultiAgentMLP, MultiAgentNetBase

AGENTS = 3


class Mine(MultiAgentNetBase):
    def _build_single_net(self, *, device, width):
        first = nn.LazyLinear(5) if width is None else nn.Linear(width, 5)
        return nn.Sequential(first, nn.LayerNorm(5), nn.PReLU(), nn.Linear(5, 2))


def mlp(lazy=False, **options):
    return MultiAgentMLP(None if lazy else 4, 2, AGENTS, depth=2, num_cells=6, **options), (4,)


def prelu_mlp(lazy=False, **options):
    return mlp(lazy, activation_class=nn.PReLU, **options)


def conv(lazy=False, **options):
    sizes = {"in_features": None if lazy else 2, "num_cells": [3, 4], "kernel_sizes": 3}
    return MultiAgentConvNet(AGENTS, **sizes, **options), (2, 9, 11)


def mine(lazy=False, **options):
    width = None if lazy else 4 * (AGENTS if options["centralized"] else 1)
    return Mine(n_agents=AGENTS, agent_dim=-2, width=width, **options), (4,)


@pytest.fixture(params=[(c, s) for c in (False, True) for s in (False, True)], ids=str)
def mode(request):
    return dict(zip(("centralized", "share_params"), request.param, strict=True))


every_kind = pytest.mark.parametrize("kind", [mlp, prelu_mlp, conv, mine])


@every_kind
@pytest.mark.parametrize("batch", [(), (1,), (5,), (2, 3)])
@pytest.mark.parametrize("lazy", [False, True])
def test_outputs_and_gradients_equal_a_loop_over_agents(kind, mode, batch, lazy):
    network, shape = kind(lazy, **mode)
    x, axis = torch.randn(*batch, AGENTS, *shape, requires_grad=True), len(batch)
    out = network(x)
    singles = [network.agent_network(agent) for agent in range(AGENTS)]
    inputs = [torch.cat(x.unbind(axis), axis)] * AGENTS if mode["centralized"] else x.unbind(axis)
    expected = torch.stack([net(own) for net, own in zip(singles, inputs, strict=True)], axis)
    assert_close(out, expected)
    weights = torch.randn_like(out)
    grads = torch.autograd.grad(out, [x, *network.parameters()], weights)
    expected.backward(weights)
    assert_close(grads[0], x.grad)
    for grad, *each in zip(grads[1:], *(net.parameters() for net in singles), strict=True):
        stacked = torch.stack([parameter.grad for parameter in each])
        assert_close(
            grad, stacked.sum(0) if mode["share_params"] else stacked, atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize(
    ("name", "arguments", "shape"),
    [("MultiAgentMLP", (None, 2, AGENTS), (4,)), ("MultiAgentConvNet", (AGENTS,), (2, 30, 30))],
)
def test_outputs_and_printing_equal_torchrls(name, arguments, shape, mode):
    ours = globals()[name](*arguments, num_cells=[4, 4], **mode)
    theirs = getattr(torchrl.modules, name)(*arguments, num_cells=[4, 4], **mode)
    x = torch.randn(5, AGENTS, *shape)
    ours(x)
    if mode["share_params"]:
        theirs(x)
    else:  # TorchRL's unshared networks cannot always start lazy
        sized = {"in_features": 2} if "Conv" in name else {}
        arguments = [4 if argument is None else argument for argument in arguments]
        theirs = getattr(torchrl.modules, name)(*arguments, num_cells=[4, 4], **sized, **mode)
    for key, parameter in ours.net.named_parameters():
        theirs.params[tuple(key.split("."))].data.copy_(parameter)
    assert_close(ours(x), theirs(x))
    assert repr(ours) == repr(theirs)


@pytest.mark.parametrize("share_params", [True, False])
def test_printing_before_and_after_the_sizes_are_known(share_params):
    network = MultiAgentConvNet(2, centralised=True, share_params=share_params)
    expected = f"""MultiAgentConvNet(
    ConvNet(
      (0): LazyConv2d(0, 32, kernel_size=(5, 5), stride=(2, 2))
      (1): ELU(alpha=1.0)
      (2): Conv2d(32, 32, kernel_size=(5, 5), stride=(2, 2))
      (3): ELU(alpha=1.0)
      (4): Conv2d(32, 32, kernel_size=(5, 5), stride=(2, 2))
      (5): ELU(alpha=1.0)
      (6): SquashDims()
    ),
    n_agents=2,
    share_params={share_params},
    centralized=True,
    agent_dim=-4)"""
    assert str(network) == expected
    network(torch.zeros(2, 3, 32, 32))
    assert str(network) == expected.replace("LazyConv2d(0,", "Conv2d(6,")


@every_kind
@pytest.mark.parametrize("lazy", [False, True])
def test_they_are_ordinary_modules(kind, mode, lazy):
    network, shape = kind(lazy, **mode)
    network = pickle.loads(pickle.dumps(copy.deepcopy(network))).double()
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    x = torch.randn(5, AGENTS, *shape, dtype=torch.float64)
    with torch.inference_mode():
        before = network(x)
    weights = copy.deepcopy(network.state_dict())
    network(x).sin().sum().backward()
    optimizer.step()
    assert all(not torch.equal(value, weights[key]) for key, value in network.state_dict().items())
    trained = network(x)
    fresh = kind(lazy, **mode)[0].double()
    fresh.load_state_dict(network.state_dict())
    for other in (copy.deepcopy(network), pickle.loads(pickle.dumps(network)), fresh):
        assert_close(other(x), trained)
        assert repr(other) == repr(network)
    assert_close(network.float()(x.float()), trained.float(), atol=1e-4, rtol=1e-4)
    network.reset_parameters()
    assert not any(torch.allclose(network(x.float()), old.float()) for old in (before, trained))


@pytest.mark.parametrize("kind", few([mlp, conv, mine], mlp))
def test_they_compile(kind, mode):
    torch.compiler.reset()
    network, shape = kind(True, **mode)
    x = torch.randn(5, AGENTS, *shape)
    assert_close(torch.compile(network, backend="aot_eager")(x), network(x))
    torch.compiler.reset()
    assert_close(torch.compile(network, backend="aot_eager", fullgraph=True)(x), network(x))


@pytest.mark.parametrize("lazy", [False, True])
def test_each_agent_starts_as_its_own_network_would(lazy):
    network = MultiAgentMLP(None if lazy else 100, 64, 4, centralized=False, share_params=False)
    network(torch.zeros(4, 100))
    weight = network.net[0].weight
    for _ in range(2):
        assert weight.abs().amax((1, 2)).tolist() == pytest.approx([0.1] * 4, rel=0.01)
        assert len(weight[:, 0, 0].unique()) == 4
        for module in network.modules():  # the usual idiom
            getattr(module, "reset_parameters", lambda: None)()
    nn.Sequential(network).apply(
        lambda m: isinstance(m, nn.Linear) and nn.init.orthogonal_(m.weight)
    )
    assert_close(weight @ weight.mT, torch.eye(64).expand(4, 64, 64))


@pytest.mark.parametrize("kind", [mlp, prelu_mlp])
def test_dropout_differs_between_agents_and_stops_in_eval(kind, mode):
    network, _ = kind(True, dropout=0.5, **mode)
    x = torch.ones(20, AGENTS, 4)
    assert not torch.equal(network(x), network(x))
    network.apply(
        lambda m: (
            isinstance(m, nn.Linear)
            and nn.init.constant_(m.weight, 0.1).sum() + nn.init.zeros_(m.bias)
        )
    )
    out = network(x)
    assert torch.equal(out[:, 0], out[:, 1]) == all(mode.values())
    assert torch.equal(network.eval()(x), network(x))


def count_operations(network, x):
    with torch.profiler.profile() as profile:
        network(x)
    names = [event.name for event in profile.events() if not event.cpu_parent]
    return len(names), [e.name for e in profile.events()].count("aten::_convolution")


def test_the_number_of_operations_does_not_grow_with_the_agents():
    options = {"centralized": False, "share_params": False, "num_cells": [4, 4]}
    counts = [
        (
            count_operations(MultiAgentMLP(4, 2, n, **options), torch.zeros(5, n, 4)),
            count_operations(
                MultiAgentConvNet(n, in_features=1, **options), torch.zeros(5, n, 1, 16, 16)
            ),
        )
        for n in (2, 50)
    ]
    assert counts[0] == counts[1]
    assert counts[0][1][1] == 2


def test_a_shared_centralised_network_computes_once():
    network, _ = mlp(centralized=True, share_params=True)
    assert network(torch.zeros(5, AGENTS, 4)).stride(1) == 0


@pytest.mark.parametrize(
    ("kind", "shape", "message"),
    [
        (mlp, (5, 2, 4), r"3 agents on axis -2, but its shape is \[5, 2, 4\]"),
        (mlp, (4,), "3 agents on axis -2"),
        (mlp, (3, 5), "expected 4 features for each agent"),
        (conv, (2, 9, 11), "3 agents on axis -4"),
        (conv, (3, 1, 9, 11), "expected 2 channels for each agent"),
        (conv, (3, 2, 6, 11), "at least 7 by 7"),
    ],
)
def test_a_wrong_shape_says_what_was_expected(kind, mode, shape, message):
    with pytest.raises(ValueError, match=message):
        kind(**mode)[0](torch.zeros(shape))


def test_the_two_spellings():
    assert mlp(centralised=True, centralized=True, share_params=True)[0].centralized
    with pytest.raises(ValueError, match="disagree"):
        mlp(centralised=True, centralized=False, share_params=True)
    with pytest.raises(TypeError, match="needs both centralized and share_params"):
        mlp(share_params=True)


def test_a_hook_on_an_unshared_layer_acts():
    network = MultiAgentMLP(3, 2, 4, centralized=False, share_params=False)
    network.net[-1].register_forward_hook(lambda layer, inputs, out: out * 0 + 7)
    assert network(torch.randn(5, 4, 3)).unique().tolist() == [7]
