"""Every kind of recipe, on the simulated accelerator."""

import math

import pytest
import torch
from device_recipes import RECIPES, merged, prepare
from runs import weights
from simulated_device import SECOND, WITHOUT_FLOAT64

import rl_train
from rl_train import Trainer


def one_batch(trainer, device):
    with trainer:
        metrics = trainer.step()
        assert {x.device for x in trainer.run.components["module"].parameters()} == {
            torch.device(device)
        }
    assert all(map(math.isfinite, metrics.values()))
    assert any(x for key, x in metrics.items() if key.endswith("updates"))
    return weights("run")


@pytest.mark.parametrize("name", RECIPES)
def test_it_trains_resumes_across_devices_evaluates_and_exports(name):
    recipe = merged(prepare(name), {"device": SECOND})
    before = one_batch(Trainer(recipe, out="run", quiet=True), SECOND)
    for device in ("cpu", WITHOUT_FLOAT64):
        after = one_batch(Trainer.resume("run", device=device, quiet=True), device)
        assert not all(torch.equal(x, after[key]) for key, x in before.items())
        before = after

    here, there = (rl_train.evaluate("run", episodes=2, device=x) for x in ("cpu", WITHOUT_FLOAT64))
    if name == "vmas":  # its episodes come from the device's own generator
        assert there["episodes"] == 2
    else:
        assert there == pytest.approx(here, rel=1e-4)

    policy = rl_train.load_policy("run", device=SECOND)
    if name.startswith("language"):
        import transformers

        tokens = torch.tensor([[2, 3, 4]])
        exported = transformers.AutoModelForCausalLM.from_pretrained(rl_train.export("run", "out"))
        found, wanted = policy.model(tokens.to(SECOND)).logits, exported(tokens).logits
        torch.testing.assert_close(found.cpu(), wanted, atol=0.05, rtol=0.05)
        return
    inputs = [policy.example(3)]
    if policy.state_key:
        inputs.append(rl_train.load_policy("run")(*inputs)[1])
    exported = torch.export.load(rl_train.export("run", "policy.pt2")).module()
    torch.testing.assert_close(policy(*inputs), exported(*inputs), check_device=False)


def test_a_warm_start_crosses_devices():
    first = rl_train.train(RECIPES["sac"] | {"frames": 16, "device": SECOND}, out="first")
    for device in (SECOND, "cpu"):
        with rl_train.Trainer(RECIPES["sac"] | {"init_from": "first", "device": device}) as trainer:
            ours, theirs = (run.components["loss"].log_alpha for run in (trainer.run, first))
            assert ours.item() == theirs.item()
            trainer.step()
