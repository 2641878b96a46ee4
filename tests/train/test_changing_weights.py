"""Weights that are frozen, thawed or replaced while a run trains."""

import pytest
import torch
from runs import TINY, TINY_DQN
from torch import nn

import rl_train


class Encoder(nn.Module):
    def __init__(self, trains: bool = True):
        super().__init__()
        self.layer = nn.Linear(4, 8).requires_grad_(trains)

    def forward(self, observation):
        return self.layer(observation)


def encoder_of(trainer):
    return next(x for x in trainer.run.components["module"].modules() if isinstance(x, Encoder))


def moves(trainer):
    """Whether the encoder changes in two batches."""
    before = encoder_of(trainer).layer.weight.clone()
    trainer.step()
    trainer.step()
    return not torch.equal(encoder_of(trainer).layer.weight, before)


@pytest.mark.parametrize("recipe", [TINY, TINY_DQN])
@pytest.mark.parametrize("optimizer", ["adam", "torch.optim:SGD"])
@pytest.mark.parametrize("change", ["thawed", "replaced"])
def test_a_weight_that_the_optimiser_never_had_is_named_once(recipe, optimizer, change, caplog):
    encoder = {"name": Encoder, "trains": change == "replaced"}
    overrides = {"frames": 10**4, "module.encoder": encoder, "optimizer.name": optimizer}
    with rl_train.Trainer(recipe, overrides=overrides) as trainer:
        moves(trainer)
        assert not caplog.text
        if change == "replaced":
            encoder_of(trainer).layer = nn.Linear(4, 8)
        encoder_of(trainer).requires_grad_(True)
        assert not moves(trainer)
    assert caplog.text.count("was frozen or absent when the optimiser was made") == 1
    assert "extractor.layer.weight" in caplog.text


@pytest.mark.parametrize("optimizer", ["adam", "torch.optim:SGD"])
def test_a_weight_that_is_frozen_once_the_run_is_built_trains_when_thawed(optimizer, caplog):
    overrides = {"frames": 10**4, "module.encoder": Encoder, "optimizer.name": optimizer}
    with rl_train.Trainer(TINY, overrides=overrides) as trainer:
        for trains in (False, True, False):
            encoder_of(trainer).requires_grad_(trains)
            assert moves(trainer) == trains
    assert not caplog.text
