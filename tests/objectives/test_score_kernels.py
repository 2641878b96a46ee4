import pytest
import torch
import torchrl.modules
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from rl_core.nn import IndependentNormal, MaskedCategorical, TanhNormal
from rl_objectives._losses.fused_scores import fused_scores

BATCHES = st.sampled_from([(), (1,), (7,), (3, 2)])


def agree(make, parameters, action, *, entropy=True):
    """The kernel against the distribution's own methods: values and first two derivatives."""
    parameters = [x.detach().requires_grad_() for x in parameters]
    results, weights = [], torch.randn(2, *make(*parameters).batch_shape)
    for fused in (True, False):
        dist = make(*(x + 0.01 * parameters[0].sin() for x in parameters))  # they may be related

        def plain(dist=dist):
            torch.manual_seed(1)
            return dist.log_prob(action), dist.entropy() if entropy else None

        torch.manual_seed(1)
        scores = fused_scores(dist, action, entropy, plain) if fused else plain()
        assert ("_Node" in scores[0].grad_fn.name()) == fused
        total = sum((x * weights[i]).sum() for i, x in enumerate(scores[: 1 + entropy]))
        first = torch.autograd.grad(total, parameters, retain_graph=True)
        again = torch.autograd.grad(total, parameters, create_graph=True)
        second = torch.autograd.grad(sum(x.square().sum() for x in again), parameters)
        results.append((scores, first, again, second))
    assert_close(*results, atol=2e-4, rtol=2e-4)


@given(BATCHES, st.sampled_from([(1,), (5,), (2, 3)]), st.booleans(), st.sampled_from([1, 40]))
def test_choices(batch, shape, masked, spread):
    logits = torch.randn(*batch, *shape) * spread
    mask = torch.rand_like(logits) < 0.6 if masked else None

    def make(x):
        return MaskedCategorical(x, mask=mask, event_dim=len(shape) - 1)

    agree(make, [logits], make(logits).sample())


def test_a_logit_of_minus_infinity_rules_a_choice_out():
    logits = torch.tensor([[0.0, -torch.inf, 1.0]], requires_grad=True)
    dist, action = MaskedCategorical(logits), torch.tensor([2])
    expected = torch.distributions.Categorical(logits=logits).entropy()
    for entropy in (dist.entropy(), fused_scores(dist, action, True, None)[1]):
        assert_close(entropy, expected)
        assert torch.autograd.grad(entropy, logits)[0].isfinite().all()


def test_a_choice_that_does_not_exist_is_an_error():
    dist, action = MaskedCategorical(torch.randn(2, 3)), torch.tensor([0, 3])
    with pytest.raises(RuntimeError, match="out of bounds"):
        fused_scores(dist, action, False, lambda: (dist.log_prob(action), None))


@given(BATCHES, st.sampled_from([(), (3,), (2, 2)]), st.booleans())
def test_normals(batch, shape, entropy):
    loc, action, scale = torch.randn(3, *batch, *shape).unbind()

    def make(loc, scale):
        return IndependentNormal(loc, scale, event_dim=len(shape))

    agree(make, [loc, scale.abs() + 0.5], action, entropy=entropy)


@given(BATCHES, st.sampled_from([0, 20]), st.sampled_from(["kept", "lost", "stale"]), st.booleans())
def test_squashed_normals(batch, shift, pre_tanh, ranged):
    loc, scale = torch.randn(*batch, 2) / 2 + shift, torch.rand(*batch, 2) / 2 + 0.5
    bounds = {"low": torch.tensor([-2.0, 0.0]), "high": torch.tensor([2.0, 0.5])} if ranged else {}
    acted = TanhNormal(loc, scale, **bounds)
    action = acted.sample()
    stored = {"kept": acted.pre_tanh, "lost": None, "stale": -acted.pre_tanh}[pre_tanh]
    agree(lambda *x: TanhNormal(*x, pre_tanh=stored, **bounds), [loc, scale], action)


@pytest.mark.parametrize(
    "bounds", [{}, {"low": torch.tensor([-2.0, 0.0]), "high": 3 * torch.ones(2)}]
)
def test_torchrls_squashed_normal(bounds):
    loc, scale = torch.randn(9, 2) / 2, torch.rand(9, 2) / 2 + 0.5
    action = torchrl.modules.TanhNormal(loc, scale, **bounds).sample()
    action[0] = torch.as_tensor(bounds.get("high", 1.0))
    agree(lambda *x: torchrl.modules.TanhNormal(*x, **bounds), [loc, scale], action, entropy=False)
