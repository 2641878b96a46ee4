"""A feature extractor of the user's own."""

from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

from rl_core import Bounded, Categorical, Composite, Unbounded, UsageError
from rl_core.nn import ObservationEncoder


class Keeps(nn.Module):
    def forward(self, x):
        self.given = x
        return x["image"].flatten(1)[:, :3]


@pytest.mark.parametrize("batch", [(), (5,), (2, 3, 4)])
def test_it_gets_one_batch_axis_scaled_bytes_normalised_numbers_and_indices(batch):
    image = Bounded(0, 255, (8, 9, 3), dtype=torch.uint8)
    spec = Composite(image=image, more=Composite(speed=Unbounded((2, 2)), gear=Categorical(4)))
    encoder = ObservationEncoder(spec, normalize=True, encoder=Keeps)
    samples = TensorDict(observation=spec.rand(50), batch_size=[50])
    encoder.update_statistics(samples)
    x = spec.rand(batch)
    out = encoder(TensorDict(observation=x, batch_size=batch))
    given, rows, speeds = (
        encoder.extractor.given,
        x.reshape(-1),
        samples["observation", "more", "speed"],
    )
    assert (out.shape, encoder.out_features, given.shape) == ((*batch, 3), 3, rows.shape)
    assert_close(given["image"], rows["image"] / 255)
    assert_close(given["more", "gear"], rows["more", "gear"])
    standard = (rows["more", "speed"] - speeds.mean(0)) / speeds.std(0, correction=0)
    assert_close(given["more", "speed"], standard, atol=1e-4, rtol=1e-4)


def test_finding_its_size_moves_no_statistics_and_a_name_loads_it():
    source = "from torch import nn\ndef net(spec): return nn.BatchNorm1d(spec.shape[0])"
    Path("nets.py").write_text(source)
    extractor = ObservationEncoder(Unbounded(3), encoder="nets.py:net").extractor
    assert (extractor.training, extractor.num_batches_tracked) == (True, 0)


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        (nn.Linear, "needs in_features, out_features"),
        (nn.Linear(4, 2), r"fails on a batch of observations, \[2, 3\]"),
        (nn.Flatten(0), r"must return \[batch, features\]; for 2 rows it gave \[6\]"),
        (lambda: 3, "must be an nn.Module or make one"),
    ],
)
def test_one_that_does_not_fit_is_refused(encoder, message):
    with pytest.raises(UsageError, match=message):
        ObservationEncoder(Unbounded(3), encoder=encoder)
