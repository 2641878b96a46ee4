import copy

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

from rl_core import UsageError
from rl_train import Adam


def losses(network, x):
    out = network(x)
    return TensorDict(
        loss_a=out.square().mean(), loss_b=out.mean(), other=out.sum(), count=1.0 * len(x)
    )


@pytest.mark.parametrize("max_grad_norm", [None, 0.05])
def test_steps_equal_torchs_adamw_with_clipping(max_grad_norm):
    ours = nn.ModuleList([nn.Linear(3, 2), nn.Linear(3, 2)])
    theirs = copy.deepcopy(ours)
    options = {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}
    optimizer = Adam(ours.parameters(), 0.01, max_grad_norm=max_grad_norm, **options)
    reference = torch.optim.AdamW(theirs.parameters(), 0.01, **options)
    for step in range(9):
        x = torch.randn(5, 3)
        for index in (0, 1) if step % 3 == 0 else (0,):  # the second is only sometimes trained
            out = losses(theirs[index], x)
            (out["loss_a"] + out["loss_b"]).backward()
        used = ours[:2] if step % 3 == 0 else ours[:1]
        optimizer.backward(sum((losses(part, x) for part in used[1:]), losses(used[0], x)))
        norm = nn.utils.clip_grad_norm_(theirs.parameters(), max_grad_norm or 1e9)
        reference.step(), reference.zero_grad()
        assert optimizer.step()["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    assert_close(ours.state_dict(), theirs.state_dict())


def test_micro_batches_are_weighted_by_their_count():
    whole = nn.Linear(3, 2)
    pieces, x = copy.deepcopy(whole), torch.randn(10, 3)
    norms = []
    for network, parts in ((whole, [x]), (pieces, x.split([0, 1, 7, 2]))):
        optimizer = Adam(network.parameters(), 0.1, eps=1.0)
        for part in parts:
            optimizer.backward(losses(network, part))
        norms.append(optimizer.step()["grad_norm"])
    assert norms[0] == pytest.approx(norms[1])
    assert_close(whole.state_dict(), pieces.state_dict())


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [2, 2, 2]), ("linear", [2, 1.5, 0]), ("cosine", [2, 1 + 0.5**0.5, 0])],
)
def test_schedules(schedule, rates):
    weight = nn.Parameter(torch.zeros(()))
    optimizer = Adam([weight], 2, schedule=schedule)
    for progress, rate in zip((0, 0.25, 1), rates, strict=True):
        before = weight.item()
        optimizer.backward(TensorDict(loss_x=weight * 0.1))
        assert optimizer.step(progress)["learning_rate"] == pytest.approx(rate)
        assert before - weight.item() == pytest.approx(rate, abs=1e-3)


@pytest.mark.parametrize(
    ("loss", "message"), [(lambda w: w + torch.inf, "loss_x became"), (torch.sqrt, "the gradient")]
)
def test_a_non_finite_loss_or_gradient_leaves_the_weights(loss, message):
    weight = nn.Parameter(torch.zeros(()))
    optimizer = Adam([weight], 1)
    optimizer.backward(TensorDict(loss_x=loss(weight)))
    with pytest.raises(UsageError, match=message):
        optimizer.step()
    assert weight == 0
