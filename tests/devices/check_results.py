"""That the simulated accelerator gives the CPU's results, and is as strict as a GPU."""

import copy
import os
import subprocess
import sys

import pytest
import simulated_device
import torch
from device_checks import DrawingOnTheCpu
from device_recipes import merged, prepare
from runs import untimed, weights
from simulated_device import FIRST, SECOND, WITHOUT_FLOAT64, counting
from tensordict import NonTensorStack, TensorDict
from torch.testing import assert_close

import rl_train
from rl_core import Bounded, Categorical, NonFiniteError, UpdateStep
from rl_core.batch import to_device
from rl_train import Adam, TorchOptimizer, Trainer

BOTH = pytest.mark.parametrize("device", [SECOND, WITHOUT_FLOAT64])
CLOSE = {"check_device": False, "atol": 1e-5, "rtol": 1e-4}


def fused_adam(*dtypes):
    weights = [torch.ones(2, dtype=x, device=FIRST) for x in dtypes]
    steps = [torch.ones((), device=FIRST) for _ in dtypes]
    options = {"lr": 1, "beta1": 0.9, "beta2": 0.9, "weight_decay": 0, "eps": 1}
    torch._fused_adamw_(*[weights] * 4, [], steps, **options, amsgrad=False, maximize=False)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: x + torch.ones(2), "one device"),
        (lambda x: x + x.to(SECOND), "one device"),
        (lambda x: x.numpy(), "numpy"),
        (lambda x: x.uniform_(generator=torch.Generator()), "generator"),
        (lambda x: TensorDict(x=x).to("cpu"), "does not block"),
        (lambda x: x.to(WITHOUT_FLOAT64).double(), "float64"),
        (lambda x: fused_adam(torch.float32, torch.bfloat16), "one dtype"),
    ],
)
def test_the_simulation_refuses(misuse, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        misuse(torch.ones(2, device=FIRST))


def test_the_simulation_refuses_a_forked_process():
    if not (child := os.fork()):
        try:
            torch.ones(2, device=FIRST)
        except RuntimeError:
            os._exit(7)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


@BOTH
def test_any_entries_cross_in_one_copy_and_can_be_saved(device):
    entries = {
        "flags": torch.rand(3, 1) < 0.5,
        "numbers": torch.arange(3) - 2**62,
        "strided": torch.randn(5, 3).T,
        "repeated": torch.ones(()).expand(3, 1),
        "nested": {"half": torch.randn(3).bfloat16(), "empty": torch.ones(3, 0), "nothing": {}},
        "wide": torch.tensor([0.5, 1, 2], dtype=torch.float64),
        "text": NonTensorStack("a", "b", "c"),
    }
    td = TensorDict(entries, [3])
    with counting() as events:
        there = to_device(td, device)
        back = to_device(there, "cpu")
    assert events.total() == 2
    assert there["nested", "half"].device == torch.device(device)
    assert back["text"] == ["a", "b", "c"]
    del back["text"], td["text"]
    td["wide"] = td["wide"].float() if device == WITHOUT_FLOAT64 else td["wide"]
    assert_close(back.to_dict(), td.to_dict(), atol=0, rtol=0)
    torch.save(back.to_dict(), "saved.pt")


def test_specs_draw_without_float64():
    there = {"device": WITHOUT_FLOAT64}
    for spec in (
        Categorical([2, 5], **there),
        Bounded(0, 255, 3, dtype=torch.uint8, **there),
        Bounded([0, -torch.inf], torch.inf, **there),
    ):
        value = spec.rand(50)
        assert spec.is_in(value)
        assert value.device == spec.device


def test_a_run_keeps_to_the_second_device_and_makes_it_current():
    class Watch:
        def rl_batch_collected(self, run):
            run.log("current", torch.ones(1, device="sim").device.index)

    simulated_device.runtime.used.clear()
    recipe = merged(prepare("tensor"), {"device": SECOND, "frames": 8, "eval_frames": 8})
    assert rl_train.train(recipe, hooks=[Watch()], quiet=True).metrics["current"] == 1
    assert simulated_device.runtime.used == {1}
    assert torch.accelerator.current_device_index() == 0


@pytest.mark.parametrize("name", ["recurrent", "tensor", "td3"])
def test_a_seed_repeats_and_resuming_is_exact(name):
    recipe = merged(prepare(name), {"device": SECOND, "frames": 16})
    if name == "recurrent":
        recipe = merged(recipe, {"env": {"vectorization_mode": "sync"}})
    rl_train.train(recipe, out="whole", quiet=True)
    rl_train.train(recipe | {"frames": 7}, out="parts", quiet=True)
    rl_train.resume("parts", frames=16, quiet=True)
    assert untimed("parts") == untimed("whole")
    assert_close(weights("parts"), weights("whole"), atol=0, rtol=0)


def test_vmas_follows_its_own_seed():
    from rl_marl import VmasEnv

    def start(seed):
        env = VmasEnv("balance", num_envs=2, device=SECOND)
        env.set_seed(seed)
        torch.rand(seed + len(starts), device=SECOND)  # whatever else draws
        starts.append(next(x for x in env.reset().values(True, True) if x.is_floating_point()))

    starts = []
    for seed in (1, 1, 2):
        start(seed)
    assert torch.equal(starts[0], starts[1])
    assert not torch.equal(starts[0], starts[2])


def test_vmas_runs_in_forked_workers():
    recipe = merged(prepare("vmas"), {"device": SECOND, "frames": 8, "env": {"num_workers": 2}})
    assert rl_train.train(recipe, quiet=True).frames == 8


@BOTH
@pytest.mark.parametrize("name", ["masked, in micro-batches", "a2c, rmsprop", "dqn", "pettingzoo"])
def test_updates_on_the_same_batch_equal_the_cpus(name, device):
    """With gradients so long that they are clipped, and an `eps` under which that shows."""
    recipe = merged(prepare(name), {"optimizer": {"max_grad_norm": 0.01, "eps": 0.01}})
    results, batch = [], None
    for place in ("cpu", device):
        with Trainer(recipe | {"device": place}, out=place.replace(":", ""), quiet=True) as trainer:
            parts = trainer.run.components
            batch = next(iter(parts["collector"])) if batch is None else batch
            torch.manual_seed(0)
            with DrawingOnTheCpu():
                metrics = [parts["learner"].update(to_device(batch, place)) for _ in range(2)]
            results.append((metrics, parts["module"].state_dict()))
    assert_close(*results, **CLOSE)


class Line(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(2))

    def forward(self, td):
        count = td["real"].sum()
        error = ((td["x"] @ self.weight).square() * td["real"]).sum() / count.clamp(min=1)
        return TensorDict(loss_line=error, count=count)


def line_step(device, optimizer=Adam, **options):
    loss = Line().to(device)
    return loss, UpdateStep(loss, optimizer(loss.parameters(), 0.1), **options)


def points(device, *real, x=1.0):
    values = torch.arange(2.0 * len(real)).view(-1, 2) + x
    return to_device(TensorDict({"x": values, "real": torch.tensor(real)}, len(real)), device)


def sgd(parameters, rate):
    return TorchOptimizer(torch.optim.SGD(parameters, rate), max_grad_norm=None)


@BOTH
@pytest.mark.parametrize(("optimizer", "compile"), [(Adam, False), (sgd, False), (Adam, True)])
def test_a_nan_stops_all_steps_and_raises_at_the_batchs_end(device, optimizer, compile, graphs):
    (loss, step), (healthy, alone) = (line_step(device, optimizer, compile=compile) for _ in "ab")
    for x in (1.0, torch.nan, 2.0):
        step(points(device, 1, 1, x=x))
    with pytest.raises(NonFiniteError, match=r"^loss_line became NaN"):
        step.end_batch()
    alone(points(device, 1, 1))
    assert_close(loss.weight, healthy.weight, atol=0, rtol=0)
    assert_close(
        step.optimizer.state_dict().get("steps"), alone.optimizer.state_dict().get("steps")
    )
    for each in (step, alone):
        each(points(device, 1, 1, x=3.0))
    assert step.end_batch()["updates"] == 1
    assert_close(loss.weight, healthy.weight, atol=0, rtol=0)
    assert bool(graphs) == compile


@pytest.mark.parametrize("real", [(0, 0, 0, 0), (0, 0, 1, 1), (1, 0, 1, 1)])
def test_micro_batches_are_weighed_on_the_device_as_on_the_cpu(real):
    results = []
    for device in ("cpu", FIRST):
        loss, step = line_step(device, sgd, micro_batch_size=2)
        step(points(device, *real))
        results.append((step.end_batch(), loss.weight))
    assert_close(*results, **CLOSE)


@BOTH
def test_a_step_that_is_called_directly_answers_and_raises_at_once(device):
    results = []
    for place in ("cpu", device):
        loss, step = line_step(place)
        step.optimizer.backward(loss(points(place, 1, 1)))
        results.append((step.optimizer.step(), loss.weight))
    assert_close(*results, **CLOSE)
    step.optimizer.backward(loss(points(device, 1, 1, x=torch.nan)))
    with pytest.raises(NonFiniteError, match="loss_line"):
        step.optimizer.step()


def test_a_step_of_ones_own_is_not_skipped():
    class Subclass(Adam):
        def step(self, progress=0.0):
            return super().step(progress) | {"own": 1.0}

    class Wrapper:
        def __init__(self, *arguments):
            self.inner = Adam(*arguments)

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def step(self, progress=0.0):
            return self.inner.step(progress) | {"own": 1.0}

    for kind in (Subclass, Wrapper):
        _, step = line_step(FIRST, kind)
        step(points(FIRST, 1, 1))
        assert step.end_batch()["own"] == 1


@pytest.mark.parametrize(("name", "device"), [("tensor", WITHOUT_FLOAT64), ("td3", SECOND)])
def test_a_compiled_run_equals_the_eager_one(name, device, graphs, caplog):
    recipe = merged(prepare(name), {"device": device, "frames": 16})
    for compile in (False, True):
        rl_train.train(recipe | {"compile": compile}, out=f"{compile}", quiet=True)
    assert "the update" in graphs
    assert any(x.startswith("acting") for x in graphs)
    assert "eagerly" not in caplog.text
    assert_close(weights("True"), weights("False"), **CLOSE)


def test_where_inductor_cannot_compile_one_line_says_so(caplog, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    loss, step = line_step(FIRST, compile=True)
    eager, plain = line_step(FIRST)
    for each in (step, plain) * 2:
        each(points(FIRST, 1, 1))
    assert_close((step.end_batch(), loss.weight), (plain.end_batch(), eager.weight))
    (line,) = [x.getMessage() for x in caplog.records if x.name == "rl_train" and x.levelno > 20]
    assert line.startswith("cannot compile the update, so that runs eagerly")
    assert "\n" not in line


@BOTH
def test_searches_find_what_they_find_on_the_cpu(device):
    from llm_models import tiny_lm

    from rl_envs_llm import beam_search, best_of_n, mcts

    here = tiny_lm("llama")
    there = copy.deepcopy(here).to(device)
    for search, options in ((beam_search, {}), (best_of_n, {"n": 3}), (mcts, {"simulations": 3})):
        found = (search(x, "a b", max_new_tokens=2, **options).chains for x in (here, there))
        assert_close(*([(x.tokens, x.score) for x in chains] for chains in found), **CLOSE)
    assert there.backbone.sharing == {"sampling": "packed"}


def test_a_language_model_samples_and_learns_as_on_the_cpu():
    recipe = merged(prepare("language, grpo, lora"), {"frames": 20, "module": {"lora_rank": None}})
    for out, device in (("here", "cpu"), ("there", WITHOUT_FLOAT64)):
        run = rl_train.train(recipe | {"device": device}, out=out, quiet=True)
    assert {*run.components["module"].backbone.sharing.values()} == {"packed"}
    assert_close(untimed("there"), untimed("here"), atol=1e-3, rtol=1e-3)


RANK = """
import os, torch, simulated_device, device_recipes, rl_train
rank = int(os.environ["LOCAL_RANK"])
torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
recipe = device_recipes.RECIPES["ppo"] | {"device": "sim", "frames": 10}
rl_train.train(recipe, out="run", quiet=True)
run = rl_train.resume("run", frames=20, quiet=True)
module = run.components["module"]
batch = next(iter(run.components["collector"]))
with simulated_device.counting() as events:
    updates = run.components["learner"].update(batch)["updates"]
waits = sum(count for (_, line), count in events.items() if "optimizer.py" in line) / updates
found = {key: x.cpu() for key, x in module.state_dict().items()}
torch.save((found, next(module.parameters()).device.index, waits), f"{rank}.pt")
"""


def test_two_ranks_take_a_device_each_and_agree():
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    processes = [
        subprocess.Popen([sys.executable, "-c", RANK], env=env | {"LOCAL_RANK": x}) for x in "01"
    ]
    try:
        assert [x.wait(200) for x in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    (first, *one), (second, *other) = (torch.load(f"{x}.pt") for x in "01")
    assert (one, other) == ([0, 1], [1, 1])
    assert_close(first, second, atol=0, rtol=0)
