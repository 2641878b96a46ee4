import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import set_interaction_type
from torch.testing import assert_close

from rl_core import Bounded, Categorical, Composite, Policy, Unbounded, UsageError
from rl_core.nn import ActorCritic, ObservationEncoder, RunningMoments

OBSERVATIONS = Composite(observation=Unbounded(3))
MIXED = Composite(action=Composite(kind=Categorical(3), force=Bounded(0, 2, (2,))))
ACTIONS = [Categorical(3), Categorical([2, 4]), Bounded(-1, 3, (2,)), Bounded(0, 1, (2, 2)), MIXED]


@pytest.mark.parametrize("actions", ACTIONS, ids=repr)
@pytest.mark.parametrize("shared", [(), (8,)])
def test_acting_and_scoring_agree(actions, shared):
    module = ActorCritic(
        OBSERVATIONS.batched(4), actions.batched(4), shared=shared, distribution="tanh-normal"
    )
    assert isinstance(module, Policy)
    step = module(OBSERVATIONS.rand((50, 2)))
    assert actions.is_in(step if actions is MIXED else step["action"])
    assert set(step.keys()) == {"observation", *module.out_keys}
    for copied in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        for dist in (copied.get_dist(step.copy()), copied.build_dist_from_params(step)):
            assert_close(dist.log_prob(step["action"]), step["action_log_prob"])
    assert module.critic_network(step)["state_value"].shape == (50, 2, 1)


def test_deterministic_actions_are_the_mode():
    module, td = ActorCritic(OBSERVATIONS, Bounded(-1, 1, 2)), OBSERVATIONS.rand(5)
    with set_interaction_type("deterministic"):
        assert_close(module(td)["action"], td["loc"])


def test_action_masks():
    module, td = ActorCritic(OBSERVATIONS, Categorical(3)), OBSERVATIONS.rand(200)
    td["action_mask"] = torch.tensor([True, False, True]).expand(200, 3)
    assert module(td)["action"].unique().tolist() == [0, 2]
    td["action_mask"] = td["action_mask"][:, :1]
    with pytest.raises(
        ValueError, match=r"'action_mask' has shape \[200, 1\], expected \[200, 3\]"
    ):
        module(td)


@pytest.mark.parametrize("actions", [Categorical(3), Categorical([3, 3]), Bounded(-1, 3, (2,))])
@pytest.mark.parametrize("distribution", ["normal", "tanh-normal"])
@pytest.mark.parametrize("options", [{}, {"shared": [8], "activation": "elu"}])
def test_the_numpy_policy_samples_the_same_distribution(actions, distribution, options):
    module = ActorCritic(
        OBSERVATIONS, actions, distribution=distribution, normalize_observations=True, **options
    )
    module.update_statistics(OBSERVATIONS.rand(50) * 3 + 1)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(torch.randn_like(parameter) / 5)
        td = OBSERVATIONS.rand().expand(50).clone()
        act = module.array_policy()
        draws = [act(td["observation"].numpy()) for _ in range(200)]
        expected = [module(td.copy()) for _ in range(200)]
    assert {*draws[0], "action_log_prob"} == set(module.out_keys)
    for key in draws[0].keys() - {"action", "pre_tanh"}:
        assert_close(torch.tensor(draws[0][key]).expand_as(expected[0][key]), expected[0][key])
    ours = torch.tensor(np.concatenate([draw["action"] for draw in draws])).float()
    theirs = torch.cat([step["action"] for step in expected]).float()
    assert_close(torch.std_mean(ours, 0), torch.std_mean(theirs, 0), atol=0.06, rtol=0)


def test_the_encoder_by_hand():
    spec = Composite(
        z=Categorical([2, 3]), pixels=Bounded(0, 255, (1, 2), dtype=torch.uint8), a=Unbounded(())
    )
    observation = {
        "a": torch.tensor([7.0]),
        "pixels": torch.tensor([[[255, 51]]], dtype=torch.uint8),
        "z": torch.tensor([[1, 0]]),
    }
    features = ObservationEncoder(spec)(TensorDict({"observation": observation}, [1]))
    assert_close(features, torch.tensor([[7, 1, 0.2, 0, 1, 1, 0, 0]]))


@given(st.lists(st.integers(0, 20), min_size=1, max_size=6).filter(sum))
def test_running_moments_equal_those_of_all_the_samples(sizes):
    samples, moments = torch.randn(sum(sizes), 2) * 5 + 100, RunningMoments(2)
    for part in samples.split(sizes):
        moments.update(part)
    assert_close(moments.mean, samples.mean(0))
    assert_close(moments.var, samples.var(0, correction=0), atol=1e-3, rtol=1e-3)


def test_the_normaliser_ignores_masked_steps_and_is_saved_with_the_weights():
    module, fresh = (
        ActorCritic(OBSERVATIONS, Categorical(2), normalize_observations=True) for _ in range(2)
    )
    observation = torch.tensor([1.0, 3.0, torch.nan]).view(1, 3, 1).expand(1, 3, 3)
    mask = torch.tensor([True, True, False]).view(1, 3, 1)
    batch = TensorDict(observation=observation, mask=mask, batch_size=[1, 3])
    module.update_statistics(batch)
    fresh.load_state_dict(module.state_dict())
    assert fresh.actor_network.encoder(batch)[0, :2, 0].tolist() == pytest.approx([-1, 1])


def test_specs_that_do_not_fit():
    with pytest.raises(
        UsageError, match=r"needs one agent's 'observation'; the env has \['pixels'\]"
    ):
        ActorCritic(Composite(pixels=Unbounded(3)), Categorical(2))
    with pytest.raises(UsageError, match="finite range"):
        ActorCritic(OBSERVATIONS, Unbounded(2), distribution="tanh-normal")
    with pytest.raises(ValueError, match=r"shape \[2, 4\], which should end in \[3\]"):
        ActorCritic(OBSERVATIONS, Categorical(2))(TensorDict(observation=torch.zeros(2, 4)))
