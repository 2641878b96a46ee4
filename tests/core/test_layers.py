import copy

import numpy as np
import pytest
import torch
import torchrl.modules
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

from rl_core.nn import MLP, ConvNet
from rl_core.nn._tanh import _compiled


def plain(mlp):
    return nn.Sequential(*mlp)


@pytest.mark.parametrize(
    ("ours", "theirs", "options", "shape"),
    [
        (MLP, torchrl.modules.MLP, {"in_features": 3, "out_features": 4}, (5, 3)),
        (MLP, torchrl.modules.MLP, {"out_features": 2, "num_cells": 7, "depth": 2}, (2, 5, 3)),
        (ConvNet, torchrl.modules.ConvNet, {}, (3, 9, 9)),
        (ConvNet, torchrl.modules.ConvNet, {"num_cells": [4, 5], "strides": 2}, (2, 3, 1, 9, 9)),
    ],
)
def test_networks_equal_torchrls(ours, theirs, options, shape):
    ours, theirs, x = ours(**options), theirs(**options), torch.randn(shape)
    assert repr(ours) == repr(theirs)
    expected = theirs(x)
    ours.load_state_dict(theirs.state_dict())
    assert_close(ours(x), expected)


@given(
    batch=st.sampled_from([(), (1,), (7,), (3, 5), (0,), (600,)]),
    sizes=st.lists(st.sampled_from([1, 3, 64]), min_size=2, max_size=4),
    activation=st.sampled_from([nn.Tanh, nn.ReLU]),
    last=st.booleans(),
)
def test_the_fused_mlp_equals_its_layers(batch, sizes, activation, last):
    mlp = MLP(sizes[0], sizes[-1], None, sizes[1:-1], activation, activate_last_layer=last)
    x = torch.randn(*batch, sizes[0], requires_grad=True)
    weights = torch.randn(*batch, sizes[-1])
    results = []
    for network in (mlp, plain(mlp)):
        out = network(x)
        results.append([out, *torch.autograd.grad((out * weights).sum(), [x, *mlp.parameters()])])
    assert "Node" in results[0][0].grad_fn.name()
    assert_close(*results, atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        assert_close(mlp(x), results[1][0])


@pytest.mark.parametrize("batch", [(4,), (4, 5)])
def test_the_fused_mlp_has_second_derivatives(batch):
    mlp, x = MLP(3, 2, num_cells=[8, 8]), torch.randn(*batch, 3, requires_grad=True)
    results = []
    for network in (mlp, plain(mlp)):
        (slope,) = torch.autograd.grad(network(x).square().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), list(mlp.parameters())))
    assert_close(*results)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_what_watches_the_layers_still_sees_them():
    mlp, x, other = MLP(3, 2, num_cells=[8]), torch.randn(4, 3), torch.randn(4, 3)
    expected = plain(mlp)(other)
    assert_close(torch.vmap(mlp)(other), expected)
    assert_close(torch.jit.trace(mlp, x)(other), expected)
    assert_close(torch.export.export(mlp, (x,)).module()(other), expected)
    assert_close(copy.deepcopy(mlp).double()(other.double()).float(), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert mlp(x).dtype == torch.bfloat16
    with torch.no_grad(), forward_ad.dual_level():
        dual = forward_ad.make_dual(x, other)
        assert_close(*(forward_ad.unpack_dual(net(dual)).tangent for net in (mlp, plain(mlp))))
    patched = copy.deepcopy(mlp)
    patched[1].forward = torch.zeros_like
    assert_close(patched(x), mlp[2].bias.expand(4, 2))
    mlp[1].register_forward_hook(lambda *_: torch.zeros(4, 8))
    assert_close(mlp(x), mlp[2].bias.expand(4, 2))


def test_a_changed_weight_is_noticed_before_the_backward_pass():
    mlp = MLP(3, 2, num_cells=[8])
    out = mlp(torch.randn(4, 3))
    with torch.no_grad():
        mlp[2].weight.zero_()
    with pytest.raises(RuntimeError, match="inplace operation"):
        out.sum().backward()


def test_options_that_disagree_on_the_depth():
    with pytest.raises(ValueError, match="disagree on the number of layers"):
        ConvNet(num_cells=[4, 4], strides=[1, 1, 1])


def test_parameters_that_tensordict_swaps_in():
    mlp, x = MLP(3, 2, num_cells=[8]), torch.randn(4, 3)
    with TensorDict.from_module(mlp).apply(torch.zeros_like).to_module(mlp):
        assert not mlp(x).any()


def test_the_compiled_tanh_is_right_to_the_last_bits():
    x = np.r_[np.linspace(-12, 12, 200_000), np.logspace(-30, 38, 999)].astype(np.float32)
    x = np.r_[x, np.float32([np.inf, -np.inf, np.nan, 0])]
    expected = np.tanh(x.astype(np.float64))
    _compiled()(x)
    np.testing.assert_allclose(x, expected, rtol=4e-7)
    assert np.nanmax(np.abs(x)) == 1
