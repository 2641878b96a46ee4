"""What is asked of the simulated accelerator and of a real GPU alike."""

import math

import pytest
import torch
from device_recipes import merged, prepare
from runs import weights
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import rl_train
from rl_train import Trainer


class DrawingOnTheCpu(TorchDispatchMode):
    """Gives a device the random numbers that the CPU would get."""

    DRAWS = ("normal", "uniform", "rand", "multinomial", "exponential", "bernoulli")

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if not name.startswith(self.DRAWS):
            return op(*args, **kwargs)
        given = next((x for x in args if isinstance(x, torch.Tensor)), None)
        device = kwargs.get("device") or ("cpu" if given is None else given.device)
        on_cpu = kwargs | ({"device": "cpu"} if "device" in kwargs else {})
        drawn = op(*tree_map_only(torch.Tensor, torch.Tensor.cpu, args), **on_cpu)
        return given.copy_(drawn) if name.endswith("_") else drawn.to(device)


def one_batch(trainer, device):
    with trainer:
        metrics = trainer.step()
        assert {x.device for x in trainer.run.components["module"].parameters()} == {
            torch.device(device)
        }
    assert all(map(math.isfinite, metrics.values()))
    assert any(x for key, x in metrics.items() if key.endswith("updates"))
    return weights("run")


def check_a_runs_life(name, first, last):
    """It trains on `first`, goes on on the CPU and then on `last`, is evaluated and is exported."""
    recipe = merged(prepare(name), {"device": first})
    before = one_batch(Trainer(recipe, out="run", quiet=True), first)
    for device in ("cpu", last):
        after = one_batch(Trainer.resume("run", device=device, quiet=True), device)
        assert not all(torch.equal(x, after[key]) for key, x in before.items())
        before = after

    here, there = (rl_train.evaluate("run", episodes=2, device=x) for x in ("cpu", last))
    if name in ("vmas", "self-play, tensor"):  # the device's own generator decides their episodes
        assert there["episodes"] == 2
    else:
        assert there == pytest.approx(here, rel=1e-4)

    policy = rl_train.load_policy("run", device=first)
    if name.startswith("language"):
        import transformers

        tokens = torch.tensor([[2, 3, 4]])
        exported = transformers.AutoModelForCausalLM.from_pretrained(rl_train.export("run", "out"))
        found, wanted = policy.model(tokens.to(first)).logits, exported(tokens).logits
        torch.testing.assert_close(found.cpu(), wanted, atol=0.05, rtol=0.05)
        return
    inputs = [policy.example(3)]
    if policy.has_state:
        inputs.append(rl_train.load_policy("run")(*inputs)[1])
    exported = torch.export.load(rl_train.export("run", "policy.pt2")).module()
    torch.testing.assert_close(policy(*inputs), exported(*inputs), check_device=False)
