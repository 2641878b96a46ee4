"""Whatever changes a graph's machine code changes its key in the cache."""

import pytest
import torch
from torch.nn import functional

from rl_compile import _lowering


def key_of(function):
    graph = torch.fx.Graph()
    graph.output(graph.call_function(function, (graph.placeholder("x"), 2)))
    return _lowering.key(_lowering.describe(torch.fx.GraphModule({}, graph)), [torch.ones(1)], [])


def test_torchs_functions_with_one_qualified_name_differ():
    assert key_of(functional.max_pool2d) == key_of(functional.max_pool2d)
    assert key_of(functional.max_pool2d) != key_of(functional.adaptive_max_pool2d)
    assert key_of(functional.softmax) != key_of(torch.masked.softmax)


def test_a_users_function_is_never_cached_though_its_package_is_named_like_ours():
    def scaled(x, factor):
        return x * factor

    scaled.__module__ = "rl_mine"
    assert key_of(scaled) != key_of(scaled)


def test_a_users_operator_is_never_cached():
    library = torch.library.Library("mine", "FRAGMENT")
    library.define("scaled(Tensor x, int factor) -> Tensor")
    for operator in (torch.ops.mine.scaled, torch.ops.mine.scaled.default):
        assert key_of(operator) != key_of(operator)
    for operator in (torch.ops.aten.mul, torch.ops.aten.mul.Scalar):
        assert key_of(operator) == key_of(operator)


@pytest.mark.parametrize(
    ("variable", "matters"),
    [("TORCHINDUCTOR_CPP_ENABLE_UNSAFE_MATH_OPT_FLAG", True), ("TORCHINDUCTOR_CACHE_DIR", False)],
)
def test_inductors_variables_count(monkeypatch, variable, matters):
    before = key_of(torch.mul)
    monkeypatch.setenv(variable, "1")
    assert (key_of(torch.mul) != before) is matters


def test_asking_for_deterministic_algorithms_counts(monkeypatch):
    before = key_of(torch.mul)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert key_of(torch.mul) != before


def test_the_precision_of_a_gpus_products_counts():
    before = key_of(torch.mul)
    with torch.backends.flags(fp32_precision="tf32"):
        assert key_of(torch.mul) != before
