"""`Compiled` by itself, on machine code: its tape, its random numbers and its memory."""

import copy
import gc
import os
import shutil
import subprocess
import sys

import pytest
import torch
from tensordict import TensorDict
from thorough import THOROUGH
from torch import nn
from torch.testing import assert_close

from rl_compile import Compiled, _recordings, _torch
from rl_compile._tape import Tape
from rl_core import UpdateStep
from rl_train import Adam


def test_the_faster_tanh_and_the_products_are_right():
    def function(_, tensors):
        x, wide, narrow, large, stack = tensors
        small = [wide @ narrow, wide.T @ wide[:, :3], narrow.T @ wide.T, wide[:, :1] @ narrow[:1]]
        rows = [wide[:1] @ wide.T, wide[:, 3:20] @ wide[5:22], torch.addmm(narrow[0], wide, narrow)]
        blocks = [
            large.T @ large[:, :18],
            large @ large.T,
            large.T @ large,
            large[:290] @ large[:290, 1:].repeat(2, 1)[:531],
        ]
        return [x.tanh(), x.double().tanh(), *small, *rows, *blocks, stack @ stack.mT]

    edges = torch.tensor([torch.inf, -torch.inf, torch.nan, 0])
    x = torch.cat([torch.linspace(-12, 12, 200_000), torch.logspace(-30, 38, 996), edges])
    inputs = [x, *map(torch.randn, [(40, 24), (24, 2), (300, 531), (3, 17, 9)])]
    (((tanh, *others), _),) = Compiled(function, "a test")(None, inputs)
    exact, *expected = function(None, inputs)[1:]
    assert_close(tanh.double(), exact, atol=0, rtol=4e-7, equal_nan=True)
    assert not torch.equal(tanh[:-4], x[:-4].tanh())  # so it is ours that ran
    assert tanh[:-4].abs().max() == 1
    assert_close(others, [exact, *expected], atol=2e-4, rtol=1e-5, equal_nan=True)


class Walk:
    """Its state is replaced at each step, and its history is written in place."""

    def __init__(self, draw):
        self.draw, self.place, self.history = draw, torch.zeros(5), torch.zeros(600, 5)
        self.time, self.over = torch.zeros(1, dtype=torch.int64), torch.tensor(False)

    def __call__(self, limit, tensors):
        self.place = self.place * tensors[0] + self.draw(self.place)
        self.history.index_copy_(0, self.time, self.place[None])
        self.over.copy_(self.time.add_(1)[0] >= limit)


DRAWS = {
    "at once": lambda x: torch.rand_like(x) - torch.rand(2, 5).sum(0),
    "one by one": lambda x: torch.randn_like(x) * torch.empty_like(x).exponential_(),
    "shuffled": lambda x: torch.randperm(5) + torch.rand_like(x),
    "only shuffled": lambda x: torch.randperm(5) - torch.randperm(5) / 7,
    "by torch": lambda x: torch.poisson(x.abs().clamp(max=1)) + torch.rand_like(x),
}


@pytest.mark.parametrize("name", DRAWS)
def test_replays_draw_the_eager_numbers_in_few_native_calls(name, monkeypatch):
    eager, walk, decay = Walk(DRAWS[name]), Walk(DRAWS[name]), [torch.tensor(0.5)]
    for _ in range(410):
        eager(410, decay)
    following, compiled = torch.rand(1), Compiled(walk, "a walk")
    torch.manual_seed(0)
    assert [times for _, times in compiled(410, decay, 100)] == [1, 1, 98]
    held, calls, play = walk.place, [], Tape._play
    monkeypatch.setattr(Tape, "_play", lambda *x: calls.append(x) or play(*x))
    compiled(410, decay, 300)
    assert (len(calls) == 2) is (name != "by torch")
    assert [times for _, times in compiled(410, decay, 50, walk.over)] == [10]
    assert_close([walk.history, walk.place, torch.rand(1)], [eager.history, eager.place, following])
    assert len(walk.history[:410, 0].unique()) > 400
    assert_close(held, walk.history[99], atol=0, rtol=0)  # it was never a buffer of the replays


class Pictures(nn.Module):
    """A user's own loss, with convolutions, batch norm and dropout."""

    def __init__(self):
        super().__init__()
        layers = nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2)
        self.network = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.2), nn.Linear(12, 6))
        self.register_buffer("scale", torch.ones(6))

    def forward(self, td):
        logits = self.network(td["x"]) * self.scale
        return TensorDict(loss_own=nn.functional.cross_entropy(logits, td["y"]))


def replace_everything(step, loss):
    """With the old memory freed, and then spoilt."""
    for weight in loss.parameters():
        weight.data = weight.data.clone()
    loss.scale = loss.scale * 1.1
    loss.network[1].running_mean = loss.network[1].running_mean + 0.5
    step.optimizer.load_state_dict(copy.deepcopy(step.optimizer.state_dict()))
    gc.collect()
    return [torch.full_like(x, torch.nan) for x in loss.parameters() for _ in range(4)]


def learnt_from_pictures(compile):
    torch.manual_seed(0)
    loss = Pictures().to(memory_format=torch.channels_last)
    step, metrics = UpdateStep(loss, Adam(loss.parameters(), 0.01), compile=compile), []
    for batch in range(4):
        data = TensorDict(x=torch.randn(16, 2, 6, 6), y=torch.randint(6, (16,)), batch_size=[16])
        step.descend(data, torch.randperm(16).split(4))
        metrics.append(step.end_batch())
        _spoilt = batch and replace_everything(step, loss)
    assert step.compiles is compile
    return loss.state_dict(), metrics, torch.rand(1)


@pytest.mark.inductor
def test_replaced_weights_buffers_and_moments_are_followed(graphs):
    assert_close(learnt_from_pictures(True), learnt_from_pictures(False), atol=1e-5, rtol=1e-5)
    assert graphs == ["the update"]


CHECKED = """
import os, pkgutil, sys
sys.path.append(os.path.dirname(sys.argv[1]))
pkgutil.resolve_name("test_replay:learnt_from_pictures")(True)
"""


@pytest.mark.skipif(not (THOROUGH and shutil.which("g++")), reason="it needs --thorough and g++")
def test_under_the_address_sanitizer_no_freed_memory_is_touched(tmp_path):
    compiler = tmp_path / "checking"
    compiler.write_text('#!/bin/sh\nunset LD_PRELOAD\nexec g++ -fsanitize=address "$@"')
    compiler.chmod(0o755)
    names = (f"-print-file-name={x}" for x in ("libasan.so", "libstdc++.so"))
    libraries = " ".join(subprocess.check_output(["g++", x], text=True).strip() for x in names)
    env = {"LD_PRELOAD": libraries, "ASAN_OPTIONS": "detect_leaks=0", "CXX": str(compiler)}
    env |= {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", CHECKED, __file__], env=os.environ | env, check=True)
    assert b"__asan_report" in next(tmp_path.rglob("kernels.so")).read_bytes()


def test_a_kernels_error_is_raised():
    compiled = Compiled(lambda _, x: x[0][x[1]] * 2, "a test")
    tensors = [torch.arange(3.0), torch.tensor([2])]
    assert compiled(None, tensors)[0][0] == 4
    tensors[1] += 1
    with pytest.raises(RuntimeError, match="out of bounds"):
        compiled(None, tensors)


THREADED = """
import torch
from rl_compile import Compiled
torch.set_num_threads(2)
def gather(_, tensors):
    x, long, few, one, wide = tensors
    total = x[long].sum()
    lone = x[one] * total
    return total, wide[few] + lone, (x * lone).exp()
compiled = Compiled(gather, "a test")
indices = [torch.arange(100_000), torch.arange(3), torch.tensor([2])]
tensors = [torch.ones(100_000), *indices, torch.ones(3, 100_000)]
for index in indices:
    assert compiled(None, tensors)[0][0][0] == 100_000
    index += 100_000
    try:
        compiled(None, tensors)
    except RuntimeError as error:
        print(error)
    index -= 100_000
"""


def test_a_kernels_error_does_not_abort_a_process_with_threads():
    printed = subprocess.check_output([sys.executable, "-c", THREADED], text=True)
    assert printed.count("index out of bounds") == 3


def add_in_place(_, tensors):
    tensors[0].add_(tensors[1])


def failure_of(tensors):
    compiled, before = Compiled(add_in_place, "a test"), tensors[0].clone()
    assert compiled(None, tensors) == []
    assert_close(tensors[0], before)
    return compiled.failure


def test_tensors_that_overlap_are_left_to_eager_code(graphs):
    x = torch.ones(4)
    assert "another of its tensors shares" in failure_of([x[1:], x[:3]])


def test_an_overlap_is_noticed_after_many_calls_without_one(graphs):
    compiled, x = Compiled(add_in_place, "a test"), torch.zeros(4)
    for _ in range(3):
        assert compiled(None, [x[1:], torch.ones(3)])
    assert compiled(None, [x[1:], x[:3]]) == []
    assert "another of its tensors shares" in compiled.failure
    assert x.tolist() == [0, 3, 3, 3]


def test_a_replay_that_differs_from_the_first_run_is_not_used(graphs, monkeypatch):
    for kind in (Tape, _recordings.Recording):
        monkeypatch.setattr(kind, "replay", lambda *_: 1)
    assert "replay gave other numbers" in failure_of([torch.ones(2), torch.ones(2)])


def test_a_torch_without_one_of_its_private_names_is_named(graphs, monkeypatch):
    monkeypatch.setitem(_torch._DYNAMO, "no_longer_there", True)
    assert "no_longer_there" in failure_of([torch.ones(2), torch.ones(2)])
