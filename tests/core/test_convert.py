"""`rl_core.convert`, against references that look at one Python number at a time."""

import math
import struct
import threading
import types
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from rl_core import Bounded, Categorical, Composite, Unbounded, UsageError
from rl_core.convert import ActionMasks, copy_options, to_array, to_tensor

SOURCES = ["?", "u1", "i1", "i2", "u4", "i8", "u8", "f2", "f4", "f8", ">f8", ">i4"]
RANGES = {
    torch.bool: (0, 1),
    torch.uint8: (0, 255),
    torch.int8: (-128, 127),
    torch.int64: (-(2**63), 2**63 - 1),
}
SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, max_side=3)


def one_number(x, dtype):
    """What `x` becomes, or None if it must be refused."""
    if dtype is torch.float32:
        try:
            return struct.unpack("<f", struct.pack("<f", x))[0]
        except OverflowError:
            return None
    low, high = RANGES[dtype]
    if isinstance(x, float) and not (math.isfinite(x) and abs(x) < 2**53):
        return None
    return int(x) if x == int(x) and low <= x <= high else None


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


FORMS = {
    "plain": lambda x: x,
    "reversed": lambda x: np.asarray(np.flip(np.flip(x).copy())),
    "fortran": lambda x: x.copy("F"),
    "strided": lambda x: np.stack([x, x], -1)[..., 0],
    "read-only": read_only,
    "lists": lambda x: x.tolist(),
    "objects": lambda x: x.astype(object),
    "tensor": lambda x: torch.from_numpy(x.astype(x.dtype.newbyteorder("="))),
}


@settings(max_examples=400)
@given(
    st.sampled_from(SOURCES).flatmap(lambda dtype: arrays.arrays(dtype, SHAPES)),
    st.sampled_from([torch.float32, *RANGES]),
    st.sampled_from(list(FORMS)),
)
def test_every_number_is_kept_or_the_value_is_refused(source, dtype, form):
    expected = [one_number(x, dtype) for x in source.ravel().tolist()]
    value, spec = FORMS[form](source), Unbounded(source.shape, dtype=dtype)
    for convert in (to_array, to_tensor):
        if None in expected:
            with pytest.raises(UsageError, match="camera"):
                convert(value, spec, "camera")
            continue
        result = torch.as_tensor(convert(value, spec, "camera"))
        assert (result.shape, result.dtype) == (spec.shape, dtype)
        if dtype is torch.float32:  # a 64-bit integer may be rounded once or twice
            assert result.ravel().tolist() == pytest.approx(expected, rel=2e-7, abs=0, nan_ok=True)
        else:
            assert result.ravel().tolist() == expected
    if None not in expected:
        result = to_array(value, spec, "camera")
        assert result.flags.c_contiguous
        assert not np.shares_memory(result, source)


@settings(max_examples=150)
@given(SHAPES, SHAPES, st.sampled_from([(), (1,), (2,), (3,)]), st.sampled_from(list(FORMS)))
def test_a_shape_may_differ_only_in_axes_of_size_one(shape, wanted, batch, form):
    source = np.arange(math.prod(batch + shape)).reshape(batch + shape)
    arguments = FORMS[form](source), Unbounded(wanted), "camera"
    if source.squeeze().shape == np.zeros(batch + wanted).squeeze().shape:
        result = to_tensor(*arguments, batch=batch)
        assert result.shape == batch + wanted
        assert result.ravel().tolist() == list(range(source.size))
    else:
        with pytest.raises(UsageError) as error:
            to_tensor(*arguments, batch=batch)
        assert str(error.value) == f"camera has shape {list(shape)}, expected {list(wanted)}"


@given(
    st.lists(
        st.tuples(st.integers(1, 4), st.integers(-2, 2), st.integers(-3, 6)), min_size=1, max_size=2
    )
)
def test_choices_count_from_zero_or_are_refused(elements):
    counts, starts, values = zip(*elements, strict=True)
    arguments = torch.tensor(values), Categorical(counts), "room"
    if all(value in range(start, start + n) for n, start, value in elements):
        result = to_tensor(*arguments, start=np.array(starts))
        assert result.tolist() == [value - start for _, start, value in elements]
    else:
        with pytest.raises(UsageError, match="not one of the choices"):
            to_tensor(*arguments, start=np.array(starts))


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        (["1", "2"], torch.float32, "holds '1', which is not a real number"),
        ([1.0, None], torch.float32, "holds None"),
        (None, torch.float32, "holds None"),
        (np.array([1, 2j]), torch.float32, "not a real number"),
        ([1, [2, 3]], torch.float32, r"has shape \[2\], expected \[\]"),
        ([1, 10**400], torch.float32, "too large"),
        ([1, 2**70], torch.int64, "does not fit in int64"),
        ([1.0, 2**60 + 1], torch.int64, "does not fit in int64"),
    ],
)
def test_what_is_not_a_number_of_the_kind_is_named(value, dtype, message):
    with pytest.raises(UsageError, match=f"^camera.*{message}"):
        to_array(value, Unbounded(2, dtype=dtype), "camera")


def test_rows_may_each_have_a_form_of_their_own():
    learnt = torch.tensor(3.0, requires_grad=True)
    rows = (True, np.array([[2]]), learnt, Fraction(1, 2), torch.ones(1).bfloat16(), 2**70)
    assert to_array(rows, Unbounded(()), "x", batch=(6,)).tolist() == [1, 2, 3, 0.5, 1, 2**70]


def test_a_composites_entries_are_all_accounted_for(caplog):
    spec = Composite(a=Unbounded(1), b=Composite({"0": Categorical(2), "1": Categorical(2)}))
    with pytest.raises(UsageError, match=r"x\.b has no entry '1'"):
        to_array({"a": 1, "b": (0,)}, spec, "x")
    assert to_tensor({"a": 1, "b": (0, 1), "spare": 2}, spec, "x")["b", "1"] == 1
    assert "x has ['spare'], which its space lacks" in caplog.text


MASK_FORMS = {
    "parts": lambda parts, padded: tuple(np.array(x, np.int8) for x in parts),
    "lists": lambda parts, padded: parts,
    "flat": lambda parts, padded: np.array([x for part in parts for x in part], float),
    "flat tuple": lambda parts, padded: tuple(x for part in parts for x in part),
    "padded": lambda parts, padded: torch.tensor(padded),
    "flat and padded": lambda parts, padded: np.ravel(padded),
}


@settings(max_examples=150)
@given(
    st.lists(st.lists(st.booleans(), min_size=1, max_size=3), min_size=1, max_size=3),
    st.sampled_from(list(MASK_FORMS)),
    st.integers(1, 3),
)
def test_every_form_of_a_mask_means_the_same(parts, form, rows):
    width = max(map(len, parts))
    padded = [part + [False] * (width - len(part)) for part in parts]
    every = [[index < len(part) for index in range(width)] for part in parts]
    masks, mask = ActionMasks(Categorical([*map(len, parts)])), MASK_FORMS[form](parts, padded)
    assert masks.to_array(mask, "mask").tolist() == padded
    assert masks.to_array([mask] * rows, "mask", batch=(rows,)).tolist() == [padded] * rows
    assert masks.to_array([None, mask], "mask", batch=(2,)).tolist() == [every, padded]


MIXED = Composite(go=Categorical(2), force=Bounded(0, 1))


@pytest.mark.parametrize(
    ("action", "mask", "message"),
    [
        (Categorical(3), [1, 1], r"shape \[2\] for 3 choices"),
        (Categorical(3), [0, -np.inf, 0], "holds -inf"),
        (Categorical(3), [0, 1, 2], "holds 2"),
        (Categorical(3), "yes", "holds 'yes'"),
        (Categorical([3, 3]), np.ones((3, 2)), r"shape \[3, 2\] for \[3, 3\] choices"),
        (Categorical([2, 3]), ([1, 0, 0], [0, 1]), r"shape \[2\] for 3 choices"),
        (MIXED, {"go": [0, 1], "force": [1]}, "mask.force cannot be kept to"),
        (MIXED, {"og": [0, 1]}, r"has the parts \['og'\]"),
    ],
)
def test_a_mask_that_cannot_be_kept_to_is_named(action, mask, message):
    with pytest.raises(UsageError, match=message):
        ActionMasks(action).to_array(mask, "mask")


def test_options_are_copied_unless_sharing_is_right():
    shared = [len, torch.nn.Identity(), read_only(np.ones(2)), np.random.default_rng()]
    options = {"shared": [*shared, threading.Lock()], "own": {"walls": [np.zeros(1)]}}
    copied = copy_options(options)
    assert [*map(id, copied["shared"])] == [*map(id, options["shared"])]
    copied["own"]["walls"][0] += 1
    assert options["own"]["walls"][0] == 0


def test_a_generator_in_a_config_object_is_shared_too():
    config = types.SimpleNamespace(noise={"rng": np.random.default_rng(0)}, walls=[1])
    one, other = (copy_options({"config": config})["config"] for _ in range(2))
    assert one.noise["rng"].random() != other.noise["rng"].random()
    assert one.walls is not other.walls
