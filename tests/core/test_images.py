import pytest
import torch
from tensordict import TensorDict
from torch import nn

from rl_core import Bounded, Categorical, Composite, Unbounded
from rl_core.nn import ActorCritic, ObservationEncoder
from rl_core.testing import check_module, example_batch
from rl_objectives import ClipPPOLoss


def picture(*shape):
    return Bounded(0, 255, shape, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("shape", "channels_first"),
    [
        ((84, 84, 4), lambda x: x.permute(0, 3, 1, 2)),
        ((4, 84, 84), lambda x: x),
        ((40, 50), lambda x: x[:, None]),
        ((2, 40, 50, 3), lambda x: x.permute(0, 1, 4, 2, 3).flatten(1, 2)),
    ],
)
def test_any_layout_gives_stable_baselines3s_features(shape, channels_first):
    from gymnasium.spaces import Box
    from stable_baselines3.common.torch_layers import NatureCNN

    encoder, images = ObservationEncoder(picture(*shape)), picture(*shape).rand(6)
    planes = channels_first(images)
    theirs = NatureCNN(Box(0, 255, planes.shape[1:], "uint8"))
    for ours, other in zip(encoder.parameters(), theirs.parameters(), strict=True):
        other.data.copy_(ours)
    features = encoder(TensorDict(observation=images.unflatten(0, (2, 3)), batch_size=[2, 3]))
    torch.testing.assert_close(features.flatten(0, 1), theirs(planes / 255), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "spec", [picture(128), picture(4, 128), picture(7, 7, 3), Bounded(0, 1, (20, 20, 3))]
)
def test_what_is_no_image_of_bytes_is_flattened(spec):
    assert ObservationEncoder(spec).out_features == spec.shape.numel()


def test_an_image_beside_a_vector_passes_the_convolutions_once_a_minibatch():
    spec = Composite(observation=Composite(camera=picture(16, 16, 3), speed=Unbounded(2)))
    module = ActorCritic(spec, Categorical(3), normalize_observations=True)
    check_module(module, spec, Categorical(3))
    batch, calls = example_batch(module, spec), []
    module.update_statistics(batch)
    first = next(x for x in module.modules() if isinstance(x, nn.Conv2d))
    first.register_forward_hook(lambda *_: calls.append(1))
    ClipPPOLoss(module.actor_network, module.critic_network)(batch)["loss_critic"].backward()
    assert len(calls) == 1
    assert first.weight.grad.any()
