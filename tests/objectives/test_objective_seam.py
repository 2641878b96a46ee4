"""The pure loss terms, and overriding `objective`."""

import math

import pytest
import torch
from torch.testing import assert_close

from rl_core import Categorical, Composite, Unbounded, UsageError
from rl_core.nn import ActorCritic
from rl_core.testing import check_loss, example_batch
from rl_objectives import A2CLoss, ClipPPOLoss, GRPOLoss, KLPENPPOLoss, PPOLoss
from rl_objectives.functional import clipped_surrogate, kl_estimate, value_loss

SPEC = Composite(observation=Unbounded(3))


def test_the_clipped_surrogate_on_worked_numbers():
    log_ratio = torch.tensor([0.5, 0.5, 1.1, 2.0, 2.0]).log().requires_grad_()
    gain = clipped_surrogate(log_ratio, torch.tensor([1.0, -1, 1, 1, -1]), (0.2, 0.3))
    assert_close(gain, torch.tensor([0.5, -0.8, 1.1, 1.3, -2]))
    assert_close(torch.autograd.grad(gain.sum(), log_ratio)[0], torch.tensor([0.5, 0, 1.1, 0, -2]))


def test_the_value_loss_on_worked_numbers():
    value, target, old = torch.tensor([[3.0, 0.5], [3, 0], [0, 0]])
    assert value_loss(value, target).tolist() == [0, 0.25]
    assert value_loss(value, target, "smooth_l1").tolist() == [0, 0.125]
    assert value_loss(value, target, "l1").tolist() == [0, 0.5]
    assert value_loss(value, target, "l2", old_value=old, clip_value=1).tolist() == [4, 0.25]


def test_kl_estimates_against_the_exact_divergence():
    p, q = torch.tensor([[0.5, 0.3, 0.2], [0.45, 0.33, 0.22]], dtype=torch.float64)
    exact = sum(a * math.log(a / b) for a, b in zip(p.tolist(), q.tolist(), strict=True))
    means = {x: (p * kl_estimate((q / p).log(), x)).sum().item() for x in ("k1", "k2", "k3")}
    assert (means["k1"], means["k3"]) == pytest.approx((exact, exact))
    assert means["k2"] == pytest.approx(exact, rel=0.05)
    assert kl_estimate(torch.linspace(-3, 3, 50)).min() >= 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: clipped_surrogate(x, x[:, None]), r"\[4\], but advantage has \[4, 1\]"),
        (lambda x: value_loss(x[:, None], x), "but target has"),
        (lambda x: value_loss(x, x, clip_value=1), "needs old_value"),
        (lambda x: value_loss(x, x, "mse"), "not one of"),
        (lambda x: kl_estimate(x, "k4"), "not one of"),
    ],
)
def test_nothing_broadcasts_and_nothing_is_guessed(call, message):
    with pytest.raises(UsageError, match=message):
        call(torch.ones(4))


def cubed(self, first, advantage):
    return first**3 * advantage


@pytest.mark.parametrize("how", ["subclass", "instance", "class", "compiled"])
@pytest.mark.parametrize("kind", [PPOLoss, ClipPPOLoss, KLPENPPOLoss, GRPOLoss, A2CLoss])
def test_an_objective_is_what_is_minimised_however_it_was_replaced(kind, how, monkeypatch):
    module = ActorCritic(SPEC, Categorical(3))
    batch = example_batch(module, SPEC)
    networks = [module.actor_network, *[module.critic_network] * (kind is not GRPOLoss)]
    loss = (kind if how in ("instance", "class") else type("Mine", (kind,), {"objective": cubed}))(
        *networks
    )
    if how == "instance":
        loss.objective = lambda *args: cubed(None, *args)
    elif how == "class":
        monkeypatch.setattr(kind, "objective", cubed)
    check_loss(loss, batch)
    real = batch["mask"] = torch.rand(6, 4, 1) < 0.7
    first = module.get_dist(batch).log_prob(batch["action"])
    first = first if kind is A2CLoss else first - batch["action_log_prob"]
    wanted = -cubed(None, first, batch["advantage"][..., 0])[real[..., 0]].mean()
    if how == "compiled":
        torch.compiler.reset()
        loss = torch.compile(loss, fullgraph=True, backend="eager")
    assert_close(loss(batch)["loss_objective"], wanted)


def test_an_objective_that_is_already_averaged_is_refused():
    module = ActorCritic(SPEC, Categorical(3))
    loss = type("Mine", (PPOLoss,), {"objective": lambda self, r, a: (r * a).mean()})(module)
    with pytest.raises(UsageError, match=r"Mine.objective must return a value for each step"):
        loss(example_batch(module, SPEC))
