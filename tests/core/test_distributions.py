import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, set_interaction_type
from torch import distributions as d
from torch.testing import assert_close
from torchrl.modules import ProbabilisticActor

from rl_core.nn import IndependentNormal, MaskedCategorical, TanhNormal


def categorical():
    logits = torch.randn(5, 2, 4)
    return MaskedCategorical(logits, event_dim=1), d.Independent(d.Categorical(logits=logits), 1)


def normal():
    loc, scale = torch.randn(5, 3), torch.rand(5, 3) + 0.2
    return IndependentNormal(loc, scale), d.Independent(d.Normal(loc, scale), 1)


@pytest.mark.parametrize("pair", [categorical, normal])
def test_distributions_equal_torchs(pair):
    (ours, theirs), (other, their_other) = pair(), pair()
    action = ours.sample((7,))
    assert_close(ours.log_prob(action), theirs.log_prob(action))
    assert_close(ours.entropy(), theirs.entropy())
    assert_close(ours.mode, theirs.mode)
    assert_close(ours.kl(other), d.kl_divergence(theirs, their_other))
    assert_close(
        -theirs.log_prob(ours.sample((20_000,))).mean(0), theirs.entropy(), atol=0.05, rtol=0
    )


def test_masked_choices_are_never_taken_and_spoil_no_gradient():
    logits = torch.tensor([[0.0, 50.0, 1.0], [0.0, 0.0, 0.0]], requires_grad=True)
    mask = torch.tensor([[True, False, True], [False, False, False]])
    dist = MaskedCategorical(logits, mask=mask)
    shares = dist.sample((20_000,))[:, 0].bincount() / 20_000
    assert shares[1] == 0
    assert shares.tolist() == pytest.approx([0.269, 0, 0.731], abs=0.01)
    assert dist.mode[0] == 2
    assert dist.entropy().tolist() == pytest.approx([0.5822, 1.0986], abs=1e-4)
    (1000 * (dist.entropy() + dist.kl(dist) + dist.log_prob(dist.mode))).sum().backward()
    assert logits.grad.isfinite().all()


def test_tanh_normal_equals_a_transformed_normal():
    loc, scale = torch.randn(4, 2).double() / 2, torch.full((4, 2), 0.6).double()
    low, high = torch.tensor([-2.0, 0.0]).double(), torch.tensor([2.0, 1.0]).double()
    ours = TanhNormal(loc, scale, low=low, high=high)
    squash = [d.TanhTransform(), d.AffineTransform((high + low) / 2, (high - low) / 2)]
    theirs = d.Independent(d.TransformedDistribution(d.Normal(loc, scale), squash), 1)
    action = ours.sample((5000,))
    assert ((low < action) & (action < high)).all()
    assert_close(ours.log_prob(action), theirs.log_prob(action))
    stranger = theirs.sample((5000,))  # not the action behind the kept `pre_tanh`
    assert_close(ours.log_prob(stranger), theirs.log_prob(stranger), atol=1e-2, rtol=1e-3)
    entropy = torch.stack([ours.entropy() for _ in range(3000)]).mean(0)
    assert_close(entropy, -theirs.log_prob(action).mean(0), atol=0.06, rtol=0)


def test_a_reparameterised_tanh_normal_has_the_gradient_of_a_transformed_normal():
    loc, scale = torch.randn(4, 2, requires_grad=True), torch.full((4, 2), 0.5)
    ours = TanhNormal(loc, scale)
    action = ours.rsample()
    theirs = d.TransformedDistribution(d.Normal(loc, scale), d.TanhTransform())
    grads = [
        torch.autograd.grad(x.log_prob(action).sum(), loc, retain_graph=True)
        for x in (ours, theirs)
    ]
    assert_close(*grads, atol=1e-3, rtol=1e-3)


def test_they_serve_in_a_torchrl_actor():
    network = TensorDictModule(lambda x: (x, x.exp()), ["x"], ["loc", "scale"])
    actor = ProbabilisticActor(network, ["loc", "scale"], distribution_class=TanhNormal)
    with set_interaction_type("deterministic"):
        assert_close(actor(TensorDict(x=torch.ones(2)))["action"], torch.ones(2).tanh())


def test_a_logit_of_minus_infinity_rules_a_choice_out():
    logits = torch.tensor([[0.0, -torch.inf, 1.0]], requires_grad=True)
    entropy = MaskedCategorical(logits).entropy()
    assert_close(entropy, torch.distributions.Categorical(logits=logits).entropy())
    assert torch.autograd.grad(entropy, logits)[0].isfinite().all()
