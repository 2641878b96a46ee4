import math

import pytest
import torch

from rl_core import Bounded, Categorical, Composite, Unbounded

SPECS = [
    Unbounded((2, 3)),
    Bounded(-1, 2, (4,)),
    Bounded([0, -math.inf, -math.inf, 3], [math.inf, 0, math.inf, 3]),
    Bounded(0, 255, (2, 2), dtype=torch.uint8),
    Bounded(-3.4e38, 3.4e38, 2),
    Categorical(3),
    Categorical([2, 5]),
    Composite(a=Unbounded(2), b=Composite(c=Categorical(4))),
]


@pytest.mark.parametrize("spec", SPECS, ids=repr)
def test_random_values_are_in_the_spec_however_it_is_batched(spec):
    assert spec.is_in(spec.rand())
    assert spec.is_in(spec.rand((100,)))
    batched = spec.batched(5, 6)
    assert batched.shape == (5, 6, *spec.shape)
    assert batched.zero().shape == batched.rand().shape == batched.shape
    assert batched.is_in(batched.rand())
    assert not batched.is_in(spec.rand())
    assert repr(batched.unbatched(2)) == repr(spec)


def test_whole_numbers_cover_their_range_evenly():
    for spec in (Bounded(0, 2, 1, dtype=torch.int64), Categorical(3), Categorical([3])):
        assert spec.rand(6000).flatten().bincount().tolist() == pytest.approx([2000] * 3, rel=0.1)


@pytest.mark.parametrize(
    ("spec", "value"),
    [
        (Bounded(0, 1, 1), torch.tensor([1.5])),
        (Bounded(0, 1, 1), torch.tensor([0.5], dtype=torch.float64)),
        (Bounded(0, 1, 1), torch.tensor([0.5, 0.5])),
        (Unbounded(1), torch.tensor([math.nan])),
        (Categorical([2, 5]), torch.tensor([2, 0])),
        (Categorical(2), torch.tensor(-1)),
        (Composite(a=Unbounded(1)), Composite(b=Unbounded(1)).zero()),
    ],
)
def test_values_outside(spec, value):
    assert not spec.is_in(value)


def test_impossible_specs_are_refused():
    with pytest.raises(ValueError, match="low must not exceed high"):
        Bounded(1, 0)
    with pytest.raises(ValueError, match="from 1 up"):
        Categorical(0)
    with pytest.raises(ValueError, match=r"'a', \[2\], must start with the composite's, \[3\]"):
        Composite(a=Unbounded(2), shape=3)


def test_nested_keys():
    leaf = Categorical(4)
    spec = Composite(b=Composite(c=leaf), a=Unbounded(2))
    assert spec["b", "c"] is leaf
    assert spec[()] is spec
    assert [key for key, _ in spec.leaves()] == [("a",), ("b", "c")]
