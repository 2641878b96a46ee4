import pytest
import torch
import torchrl.modules
from torch.testing import assert_close

from rl_core.nn import MLP, ConvNet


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
