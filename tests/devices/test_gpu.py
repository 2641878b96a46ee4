"""Every kind of recipe on a real CUDA GPU, against the CPU's numbers. Nothing is downloaded."""

import warnings
from pathlib import Path

import pytest
import torch
from device_checks import DrawingOnTheCpu, check_a_runs_life
from device_recipes import RECIPES, TEAM_RECIPES, merged, prepare
from launching import finish, torchrun
from runs import assert_same_run, weights
from torch.testing import assert_close

import rl_train
from rl_compile import Compiled
from rl_core import NonFiniteError
from rl_core.batch import to_device
from rl_train import Trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
GPU = "cuda:0"
EVERY = list(RECIPES | TEAM_RECIPES)


def batches(trainer, count):
    with trainer:
        return [trainer.step() for _ in range(count)]


@pytest.mark.parametrize("name", EVERY)
def test_it_trains_resumes_across_devices_evaluates_and_exports(name):
    check_a_runs_life(name, GPU, GPU)


@pytest.mark.parametrize("name", [x for x in EVERY if "bfloat16" not in x])
def test_updates_on_the_gpus_batch_equal_the_cpus(name):
    """With gradients so long that they are clipped, and an `eps` under which that shows."""
    recipe = merged(prepare(name), {"optimizer": {"max_grad_norm": 0.01, "eps": 0.01}})
    results, batch = [], None
    for out, device in (("there", GPU), ("here", "cpu")):
        with Trainer(recipe | {"device": device}, out=out, quiet=True) as trainer:
            parts = trainer.run.components
            batch = next(iter(parts["collector"])) if batch is None else batch
            torch.manual_seed(0)
            with DrawingOnTheCpu():
                metrics = [parts["learner"].update(to_device(batch, device)) for _ in range(2)]
            results.append((metrics, parts["module"].state_dict()))
    assert_close(*results, check_device=False, atol=1e-4, rtol=1e-3)


UNSAVED = ("vmas", "float64", "batched, adaptive", "pettingzoo")  # their episodes start afresh


@pytest.mark.parametrize("name", [x for x in EVERY if x != "async"])
def test_a_seed_repeats_and_resuming_is_exact(name):
    recipe = merged(prepare(name), {"device": GPU})
    batches(Trainer(recipe, out="whole", quiet=True), 3)
    batches(Trainer(recipe, out="parts", quiet=True), 3 if name in UNSAVED else 1)
    if name not in UNSAVED:
        batches(Trainer.resume("parts", quiet=True), 2)
    assert_same_run("parts", "whole")


@pytest.mark.parametrize(
    "name",
    [
        *("tensor", "dict", "dqn", "pixels", "iql", "vdn", "a2c, rmsprop", "recurrent", "sac"),
        *("flash-sac", "crossq", "pqn", "batched, adaptive", "mappo, tensor", "self-play, tensor"),
    ],
)
def test_a_compiled_run_equals_the_eager_one(name, caplog):
    """With a small `eps`, Adam would follow the rounding of a bias before a batch norm."""
    recipe = merged(prepare(name), {"device": GPU, "optimizer": {"eps": 0.01}})
    caplog.set_level("INFO", "rl_train")
    for out, compile in (("eager", False), ("compiled", True), ("again", True)):
        caplog.clear()
        batches(Trainer(recipe | {"compile": compile}, out=out), 3)
        assert "eagerly" not in caplog.text
        assert "called plainly" not in caplog.text
    assert_same_run("compiled", "again")
    assert_close(weights("compiled"), weights("eager"), atol=1e-4, rtol=1e-3)


def test_a_compiled_function_that_waits_for_the_gpu_is_called_plainly(caplog):
    def factor(_, tensors):
        return torch.linalg.cholesky(tensors[0] + torch.eye(2, device=GPU))

    compiled, matrix = Compiled(factor, "it"), torch.zeros(2, 2, device=GPU)
    for square, root in ((3, 2), (8, 3)):
        ((found, _),) = compiled(None, [matrix.fill_diagonal_(square)])
        assert_close(found, root * torch.eye(2, device=GPU))
    assert "called plainly" in caplog.text
    assert torch.rand(9, device=GPU).std() > 0


@pytest.mark.parametrize("compile", [False, True])
def test_a_nan_keeps_the_last_good_weights(compile):
    with Trainer(RECIPES["ppo"] | {"device": GPU, "compile": compile}, quiet=True) as trainer:
        trainer.step()
        module = trainer.run.components["module"]
        good = {key: x.clone() for key, x in module.state_dict().items()}
        trainer.run.components["loss"].entropy_coeff = float("nan")
        with pytest.raises(NonFiniteError, match="loss_entropy"):
            trainer.step()
        assert_close(module.state_dict(), good, atol=0, rtol=0)


def waits_in_a_batch(recipe, out):
    with Trainer(recipe | {"device": GPU}, out=out, quiet=True) as trainer:
        trainer.step()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                trainer.step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
    return [f"{x.filename}:{x.lineno}" for x in caught if "synchronizing" in str(x.message)]


@pytest.mark.parametrize(
    ("name", "more"),
    [
        *[(x, {"learner": {"epochs": 3}}) for x in ("ppo", "recurrent", "grpo", "pettingzoo")],
        *[(x, {"learner": {"updates_per_frame": 0.75}}) for x in ("dqn", "td3", "sac", "cql")],
        ("tensor", {"collector": {"steps": 8}}),
    ],
)
def test_further_updates_and_steps_do_not_wait_for_the_gpu(name, more):
    recipe = prepare(name)
    few, many = waits_in_a_batch(recipe, "few"), waits_in_a_batch(merged(recipe, more), "many")
    assert 0 < len(many) <= len(few), sorted(many)


def test_a_sweep_runs_on_the_gpu_after_this_process_has_used_it():
    torch.ones(1, device=GPU)
    rl_train.sweep(RECIPES["ppo"] | {"device": GPU, "frames": 16}, seeds=2, out="sweep", quiet=True)
    assert len([*Path("sweep").rglob("weights.safetensors")]) >= 2


RANK = """
import os, sys, torch, device_recipes, rl_train
os.environ["NCCL_HOSTID"] = os.environ["RANK"]  # or NCCL refuses two ranks on one GPU
name, backend = sys.argv[1:]
if backend:
    torch.distributed.init_process_group(backend)
recipe = device_recipes.RECIPES[name] | {"device": "cuda:0", "frames": 30}
rl_train.train(recipe, out="run", quiet=True)
run = rl_train.resume("run", frames=90, quiet=True)
torch.save(run.components["module"].state_dict(), os.environ["RANK"] + ".pt")
"""


@pytest.mark.parametrize(
    ("name", "backend"),
    [("continuous, normalised", ""), ("td3", ""), ("language, grpo, lora", ""), ("ppo", "nccl")],
)
def test_two_ranks_agree_over_nccl(name, backend, tmp_path, monkeypatch):
    prepare(name)
    (tmp_path / "rank.py").write_text(RANK)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    finish(torchrun("rank.py", name, backend))
    assert_close(torch.load("0.pt"), torch.load("1.pt"), atol=0, rtol=0)
