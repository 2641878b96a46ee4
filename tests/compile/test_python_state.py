"""Nothing that a loss reads from Python is frozen: it is followed, or the loss runs eagerly."""

import copy
import cProfile
import dataclasses
import functools
import itertools
import math
import multiprocessing
import os
import pickle
import random
import time
import types
import weakref

import numpy as np
import pytest
import torch
from policies import minibatch, our_networks
from runs import TINY, rows, weights
from tensordict import TensorDict
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import rl_train
from rl_core import NonFiniteError, UpdateStep, UsageError
from rl_envs import GymEnv
from rl_objectives import ClipPPOLoss
from rl_offpolicy import QValuePolicy
from rl_train import Adam

GAIN, COUNTER = 1.0, itertools.count()
OLDER_DYNAMO = torch.__version__ < "2.13"


@dataclasses.dataclass(slots=True)
class Count:
    steps: int = 0


class Decay(Count):
    __slots__ = ()

    def __call__(self):
        self.steps += 1
        return 1 / self.steps


class Notes(dict):
    gain = 1.0

    def __init__(self):
        self.gain = 0.5


class Gain:
    gain = 0.5


class Own(nn.Module):
    """A stranger's loss, whose prediction goes through `extra`."""

    shared = 1.0

    def __init__(self, extra):
        super().__init__()
        self.network, self.extra = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1)), extra
        self.coeff, self.calls, self.flag, self.pair = 0.5, 0, True, (0.1, 0.9)
        self.config = types.SimpleNamespace(table={"weight": 2.0}, items=[1.0], C_2=1.0)
        self.scale, self.array, self.history = torch.ones(()), np.ones(1, np.float32), []
        self.norm, self.dropout = nn.BatchNorm1d(1), nn.Dropout(0.5)
        self.gains, self.decay = types.SimpleNamespace(**{"a b": 1.0}), Decay()
        self.notes, self.hidden = Notes(), Gain()
        self.weak = weakref.ref(self.hidden)
        self.other, self.value = torch.full((), 2.0), multiprocessing.Value("d", 1.0)
        self.rng, self.random = np.random.default_rng(0), random.Random(0)

    def forward(self, td):
        error = self.extra(self, self.network(td["x"])) - td["y"]
        return TensorDict(loss_own=error.square().mean())


def train(extra, change, compile, *, pad_to=None):
    global GAIN, COUNTER
    COUNTER = itertools.count()
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    GAIN = Own.shared = 1.0
    os.environ["GAIN"] = "1"
    loss, data = Own(extra), TensorDict(x=torch.randn(8, 3), y=torch.randn(8, 1), batch_size=[8])
    step, metrics = UpdateStep(loss, Adam(loss.parameters(), 0.01), compile=compile), []
    for batch in range(1, 10):
        step.descend(data, [torch.arange(6), torch.arange(2, 8)] * 2, pad_to=pad_to)
        metrics.append(step.end_batch())
        change(loss, batch)
    return loss.state_dict(), metrics, loss.calls, loss.scale, loss.coeff, len(loss.history)


def assert_follows(extra, change=lambda loss, batch: None, **options):
    assert_close(*(train(extra, change, x, **options) for x in (True, False)), atol=1e-4, rtol=1e-4)


def setting(name, value):
    return lambda loss, batch: setattr(loss, name, value(batch))


COEFF = setting("coeff", lambda batch: 1 / (batch + 2))


def counting(self, x):
    self.calls += 1
    self.coeff *= 0.9
    return x * self.coeff / self.calls


def running_mean(self, x):
    self.scale = 0.9 * self.scale + 0.1 * x.detach().mean()
    return x - self.scale


def swapping(self, x):
    self.scale, self.other = self.other, self.scale
    return x * self.scale


def in_a_closure():
    gain = 1.0

    def change(loss, batch):
        nonlocal gain
        gain = 1.0 if batch == 9 else batch / 2

    return lambda self, x: x * gain, change


def in_a_global(loss, batch):
    global GAIN
    GAIN = batch / 2


def at(when, act):
    return lambda loss, batch: act(loss) if batch == when else None


FOLLOWED = {  # what the loss does, what changes between batches, and how many graphs that takes
    "arithmetic": (lambda s, x: (1 - s.coeff) * x / s.coeff**2 - s.coeff, COEFF, 1),
    "math": (lambda s, x: x * math.log2(s.coeff) + math.sqrt(s.coeff), COEFF, 1),
    "keywords": (lambda s, x: x.clamp(-1, max=s.coeff), COEFF, 1),
    "factories": (lambda s, x: x * torch.tensor(s.coeff) + torch.full_like(x, s.coeff), COEFF, 1),
    "a choice": (lambda s, x: torch.where(x > s.coeff, s.coeff, x) + 0.1 * x, COEFF, 1),
    "a type check": (lambda s, x: x * s.coeff if isinstance(s.coeff, float) else x, COEFF, 1),
    "a distribution": (lambda s, x: torch.distributions.Normal(x, s.coeff).rsample(), COEFF, 1),
    "a branch": (lambda s, x: x * max(s.coeff, 0.22), COEFF, 1),
    "a pair": (lambda s, x: x * s.pair[1], at(3, lambda s: setattr(s, "pair", (0.0, 0.3))), 1),
    "float": (lambda s, x: x * float(s.coeff), COEFF, 1),
    "a new object": (lambda s, x: setattr(s, "last", {"x": x}) or x, COEFF, 1),
    "a computed name": (
        lambda s, x: x * getattr(s.config, f"C_{len(s.pair)}"),
        lambda s, n: setattr(s.config, "C_2", n / 2),
        1,
    ),
    "the environment": (
        lambda s, x: x * float(os.environ["GAIN"]),
        at(3, lambda s: os.environ.update(GAIN="2")),
        1,
    ),
    "a swap": (swapping, lambda *_: None, 1),
    "a made-up name": (lambda self, x: getattr(self, "".join("ffeoc"[::-1])) * x, COEFF, 1),
    "a dict": (
        lambda s, x: x * s.config.table["weight"],
        lambda loss, batch: loss.config.table.update(weight=batch / 2),
        1,
    ),
    "a list": (
        lambda s, x: x * s.config.items[0],
        lambda loss, batch: loss.config.items.__setitem__(0, batch / 2),
        1,
    ),
    "numpy's numbers": (
        lambda s, x: x * np.exp(-s.coeff) * np.sqrt(2),
        setting("coeff", lambda batch: np.float32(batch / 4)),
        2,
    ),
    "all fields": (
        lambda s, x: x * sum(vars(s.gains).values()),
        lambda s, n: setattr(s.gains, "a b", n / 2),
        1,
    ),
    "inherited slots": (lambda s, x: x * s.decay(), lambda *_: None, 1),
    "a weak reference": (
        lambda s, x: x * s.weak().gain,
        lambda s, n: setattr(s.weak(), "gain", n / 2),
        1,
    ),
    "a class": (lambda s, x: x * s.shared, lambda _, batch: setattr(Own, "shared", batch / 2), 1),
    "a global": (lambda s, x: x * GAIN, in_a_global, 1),
    "a closure": (*in_a_closure(), 1),
    "a whole number": (lambda s, x: x / (1 + s.calls), setting("calls", int), 1),
    "a flag": (lambda s, x: x if s.flag else -x, setting("flag", lambda batch: batch % 2 == 0), 2),
    "a new tensor": (lambda s, x: x * s.scale, setting("scale", lambda n: torch.tensor(n / 2)), 1),
    "an array": (lambda s, x: x * torch.tensor(s.array), at(3, lambda s: s.array.fill(2)), 1),
    "its own counters": (counting, lambda *_: None, 1),
    "its own tensor": (running_mean, lambda *_: None, 1),
    "layers with state": (lambda s, x: x + s.dropout(s.norm(x)), at(3, lambda s: s.eval()), 2),
    "a frozen layer": (lambda s, x: x, at(2, lambda s: s.network[0].requires_grad_(False)), 2),
    "a patched method": (
        lambda s, x: x,
        at(2, lambda s: setattr(s.network[0], "forward", lambda x: x.new_ones(6, 4))),
        2,
    ),
    "a new hook": (
        lambda s, x: x,
        at(2, lambda s: s.network[0].register_forward_hook(lambda _, x, out: 2 * out)),
        2,
    ),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_what_changes_is_followed_with_no_graph_for_each_value(graphs, caplog, name):
    extra, change, count = FOLLOWED[name]
    assert_follows(extra, change)
    if OLDER_DYNAMO and name in ("all fields", "a frozen layer"):
        pytest.skip("the numbers are right, but this torch runs it eagerly")
    assert "cannot compile" not in caplog.text
    assert graphs == ["the update"] * count


@functools.cache
def projection():
    return torch.ones(1)


def from_a_shared_value(self, x):
    self.value.value += 1
    return x / self.value.value


EAGER = {
    "if": (lambda s, x: x if x.sum() > 0 else -x, "values in a tensor (test_python_state.py, line"),
    "item": (lambda s, x: x * x.mean().item(), "depends on the values in a tensor"),
    "a mask as an index": (lambda s, x: x + x[x > 0].sum() / 9, "depends on the values in a"),
    "numpy": (lambda s, x: x * float(x.detach().numpy().max()), "depends on the values in a"),
    "random": (lambda s, x: x * random.choice([1, 2]), "it calls Random.choice()"),
    "one's own random": (lambda s, x: x * s.random.uniform(0, 1), "draws from a random.Random"),
    "np.random": (lambda s, x: x * np.random.rand(), "it calls RandomState.rand()"),
    "generator": (lambda s, x: x * s.rng.random(), "it calls random()"),
    "a fresh generator": (lambda s, x: x + 0 * np.random.default_rng().random(), "(test_python"),
    "a shared value": (from_a_shared_value, "(test_python"),
    "iterator": (lambda s, x: x * next(COUNTER), "COUNTER keeps changing"),
    "clock": (lambda s, x: x + 0 * time.time(), "calls time()"),
    "print": (lambda s, x: print("here") or x, "calls print()"),
    "history": (lambda s, x: s.history.append(x) or x, "history keeps changing"),
    "data": (lambda s, x: setattr(s.scale, "data", s.scale * 0.9) or x * s.scale, "(test_python"),
    "seeding": (lambda s, x: torch.manual_seed(1) and x + torch.randn(()), "calls manual_seed()"),
    "freezing": (lambda s, x: s.network[0].requires_grad_(False) and x, "calls requires_grad_()"),
    "cached": (lambda s, x: x * projection(), "calls projection(), whose results are cached"),
    "a dict's attribute": (lambda s, x: x * s.notes.gain, "the attribute gain of a dict"),
    "log": (lambda s, x: x * math.log(s.coeff), "coeff keeps changing"),
    "constant": (lambda s, x: functional.leaky_relu(x, s.coeff), "where torch takes a constant"),
}


@pytest.mark.parametrize("name", EAGER)
def test_what_cannot_be_followed_runs_eagerly_after_one_line(graphs, caplog, name):
    extra, reason = EAGER[name]
    assert_follows(extra, COEFF)
    if OLDER_DYNAMO and name in ("iterator", "log"):
        pytest.skip("the numbers are right, but this torch comes by them in another way")
    (line,) = (x.getMessage() for x in caplog.records if x.name == "rl_train")
    assert line.startswith("cannot compile the update")
    assert reason in line
    assert len(graphs) <= 8 * ("keeps changing" in line)


@pytest.mark.parametrize("draw", [random.random, lambda: random.randint(1, 2)])
def test_pythons_draws_are_never_frozen(graphs, draw):
    """Some versions of Dynamo follow them, and others leave them to eager code."""
    assert_follows(lambda s, x: x * draw())


def test_a_gradient_hook_is_never_dropped(graphs, caplog):
    assert_follows(lambda s, x: x, at(2, lambda s: s.network[0].bias.register_hook(torch.neg)))
    assert "has a gradient hook" in caplog.text


def test_a_loss_that_ignores_the_mask_sees_the_same_padding_eagerly(graphs):
    assert_follows(lambda s, x: x + s.norm(x) + torch.randn_like(x), pad_to=8)
    assert graphs == ["the update"]


class Constrained(ClipPPOLoss):
    """Its multiplier has an optimiser of its own, and a term that ignores `mask` starts at 0."""

    def __init__(self, actor_network, critic_network):
        super().__init__(actor_network, critic_network)
        self.register_buffer("multiplier", torch.zeros(()))
        self.own = torch.optim.SGD([self.multiplier], 0.1)

    def forward(self, td):
        values = self.critic_network(td.select("observation"))["state_value"]
        return super().forward(td).set("loss_cost", self.multiplier * values.square().mean())

    def after_batch(self, metrics):
        self.multiplier.grad = -torch.tensor(1 + metrics["loss_cost"])
        self.own.step()


def test_a_multiplier_that_the_loss_steps_itself_is_followed_on_uneven_batches(graphs, caplog):
    runs = [rl_train.train(TINY | {"compile": x, "loss": Constrained}) for x in (False, True)]
    assert len({row["frames"] % 64 for row in rows(runs[0].directory)}) > 1
    assert_close(*(run.components["loss"].state_dict() for run in runs), atol=1e-5, rtol=1e-5)
    assert runs[1].components["loss"].multiplier > 0.4
    assert "the update" in graphs
    assert not caplog.text


def test_the_collectors_module_may_be_replaced(graphs):
    env = GymEnv("CartPole-v1", num_envs=2)
    first, second = (QValuePolicy(env.observation_spec, env.action_spec) for _ in range(2))
    collector = rl_train.Collector(env, first, steps=3, compile=True)
    batches = iter(collector)
    next(batches)
    collector.module = second
    batch = next(batches)
    assert_close(batch["action_value"], second(batch.select("observation"))["action_value"])
    assert graphs == ["acting"]


def test_an_after_step_that_cannot_be_traced_leaves_the_loss_compiled(graphs, monkeypatch):
    def after_step(self):
        self.history.append(self.network[0].bias[0].item())

    monkeypatch.setattr(Own, "after_step", after_step, raising=False)
    assert_follows(lambda s, x: x)
    assert graphs == ["the loss"]


class Schedule:
    def rl_iteration_end(self, run):
        loss, learner, left = (
            run.components["loss"],
            run.components["learner"],
            1 - run.frames / 400,
        )
        loss.clip_epsilon, loss.entropy_coeff, loss.critic_coeff = 0.002 * left, left, 2 * left
        learner.learning_rate, learner.optimizers[()].max_grad_norm = 0.01 * left, left


def test_a_hooks_schedules_need_no_second_graph(graphs):
    for compile in (False, True):
        rl_train.train(TINY | {"compile": compile}, out=str(compile), hooks=[Schedule()])
    assert_close(weights("True"), weights("False"), atol=1e-5, rtol=1e-5)
    assert graphs.count("the update") == 1


def ppo_step():
    actor, critic = our_networks("normal")
    loss = ClipPPOLoss(actor, critic)
    step = UpdateStep(loss, Adam(loss.parameters(), 0.1), team="red", compile=True)
    return loss, step, minibatch(actor, critic, 12)


def test_no_weight_moves_from_a_nan_on(graphs):
    loss, step, data = ppo_step()
    data["value_target"][5] = torch.nan
    first, bad, last = torch.arange(12).split(4)
    step.descend(data, [first])
    good = copy.deepcopy((loss.state_dict(), step.optimizer.state_dict()))
    step.descend(data, [bad, last])
    with pytest.raises(NonFiniteError, match="for the team 'red', loss_critic became NaN"):
        step.end_batch()
    assert_close((loss.state_dict(), step.optimizer.state_dict()), good, atol=0, rtol=0)
    step.descend(data, [last])
    assert step.end_batch()["red/updates"] == 1
    assert step.optimizer.state_dict()["steps"][0] == 2
    assert graphs == ["the update"]


def test_a_mistake_in_the_batch_is_reported_as_it_is_eagerly(graphs, caplog):
    _, step, data = ppo_step()
    with pytest.raises(UsageError, match="no entry 'advantage'"):
        step(data.exclude("advantage"))
    assert "cannot compile" not in caplog.text


def test_a_compiled_step_can_be_copied_and_profiled(graphs):
    _, step, data = ppo_step()
    with cProfile.Profile() as profile:
        step(data)
        step.end_batch()
    assert any("end_batch" in str(entry.code) for entry in profile.getstats())
    copies = [step, copy.deepcopy(step), pickle.loads(pickle.dumps(step))]
    first, *others = (dict(each(data)[0]) for each in copies)
    assert_close(others, [first, first])
    assert graphs == ["the update"] * 3
