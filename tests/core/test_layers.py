import pytest
import torch
import torchrl.modules
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from rl_core.nn import MLP, ConvNet, activation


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


def test_options_that_disagree_on_the_depth():
    with pytest.raises(ValueError, match="disagree on the number of layers"):
        ConvNet(num_cells=[4, 4], strides=[1, 1, 1])


@pytest.mark.parametrize("rows", [3, 300])
def test_the_default_tanh_is_torchs_with_its_derivatives_and_under_transforms(rows):
    layer, x = activation("tanh")(), (4 * torch.randn(64, rows)).T.requires_grad_()

    def derivatives(tanh):
        (first,) = torch.autograd.grad((y := tanh(x)).sin().sum(), x, create_graph=True)
        return y, first, *torch.autograd.grad(first.square().sum(), x)

    assert_close(derivatives(layer), derivatives(torch.tanh))
    assert ("Numpy" in layer(x).grad_fn.name()) == (rows == 300)
    stacked = torch.stack([x, -x]).detach()
    assert_close(torch.vmap(layer)(stacked), stacked.tanh())
    traced = make_fx(layer)(stacked[0])
    assert_close(traced(stacked[1]), stacked[1].tanh())
