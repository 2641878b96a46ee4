"""`Compiled` finds all that a function writes, and follows the tensors that it is given."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from rl_compile import Compiled

WRITES = {
    "through data": lambda x: x.data.mul_(0.5),
    "foreach": lambda x: torch._foreach_mul_([x], 0.5),
    "statistics in a view": lambda x: functional.batch_norm(torch.eye(2), *x, training=True),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_that_torch_does_not_count_happens_once(graphs, name):
    write, x, expected = WRITES[name], torch.ones(2, 2), torch.ones(2, 2)
    write(expected)
    assert Compiled(lambda _, tensors: write(tensors[0]), "a test")(None, [x])
    assert_close(x, expected)


def test_another_layout_at_the_same_address_is_followed(graphs):
    compiled, x = Compiled(lambda _, tensors: tensors[0] * 2, "a test"), torch.rand(2, 2)
    for given in (x, x.T, x):
        assert_close(compiled(None, [given])[0][0], given * 2)


@pytest.mark.parametrize(
    ("write", "compiles"),
    [
        (lambda x: x * 2, True),
        (lambda x: x.mul_(2), True),
        (lambda x: x[0].mul_(2), True),
        (lambda x: x.reshape(-1).mul_(2), False),  # a copy
        (lambda x: x.T.contiguous().mul_(2), False),  # no copy
    ],
)
def test_a_write_reaches_a_strided_input_just_if_it_does_eagerly(graphs, write, compiles):
    x, expected = torch.zeros(2, 3).T.add_(1), torch.ones(2, 3).T
    write(expected)
    compiled = Compiled(lambda _, tensors: write(tensors[0]).sum(), "a test")
    if not compiled(None, [x]):
        write(x)
    assert_close(x, expected)
    assert (compiled.failure is None) is compiles


def test_a_new_stop_tensor_stops_the_calls(graphs):
    count, stops = torch.zeros(()), [torch.tensor(False), torch.tensor(False)]
    compiled = Compiled(lambda _, tensors: tensors[0].copy_(count.add_(1) % 3 == 0), "a test")
    for stop in stops:
        assert sum(times for _, times in compiled(None, [stop], 10, stop)) == 3


def test_code_for_one_shape_never_runs_on_another(graphs):
    state = {"history": torch.ones(2)}

    def grow(_, tensors):
        state["history"] = torch.cat([state["history"], tensors[0]])

    compiled = Compiled(grow, "a test")
    assert len(compiled(None, [torch.ones(1)], 9)) == len(graphs)
    assert compiled.failure == "a tensor's shape keeps changing"


def test_a_repeated_call_sees_what_numpy_has_written(graphs):
    state, total = {"calls": 0}, torch.zeros(2)

    def add(_, tensors):
        state["calls"] += 1  # so that each call goes through Dynamo
        total.add_(tensors[0])

    compiled, given = Compiled(add, "a test"), [torch.zeros(2) for _ in range(3)]
    for x in given:
        compiled(None, [x])
    given[-1].numpy()[:] = 1
    assert compiled.again()
    assert_close(total, torch.ones(2))


@pytest.mark.parametrize("stops", [False, True])
def test_values_that_are_kept_but_never_read_are_the_last_calls(graphs, stops):
    state, stop = dict.fromkeys("abc", torch.zeros(())), torch.tensor(False)

    def count(_, tensors):
        state["a"], state["b"], state["c"] = state["b"], state["c"], state["c"] + 1
        stop.copy_(state["c"] == 20)

    assert Compiled(count, "a test")(None, [], *((50, stop) if stops else (20,)))
    assert [*state.values()] == [18, 19, 20]


def test_values_that_it_only_writes_are_the_last_calls_too(graphs):
    state, time = {"before": None, "now": None}, torch.zeros(())

    def count(_, tensors):
        state["before"], state["now"] = state["now"], time.add_(1).clone()

    assert Compiled(count, "a test")(None, [], 20)
    assert [*state.values()] == [19, 20]
