import dataclasses
import math
from typing import Annotated, Literal

import pytest
import torch
from annotated_types import Interval

from rl_core import Options, UsageError, checked


class Base(torch.nn.Module):
    """A base.

    Args:
        rate: How fast,
            over two lines.
    """

    @checked
    def __init__(self, network, *, rate: Annotated[float, Interval(gt=0, le=1)] = 0.5):
        super().__init__()
        self.rate = rate


class Derived(Base):
    @checked
    def __init__(
        self,
        hidden,
        /,
        count: int = 1,
        *,
        mode: Literal["fast", "slow"] = "fast",
        sizes: tuple[int, ...] = (),
        later: "NotImportedHere" = None,  # noqa: F821
        **options,
    ):
        super().__init__(hidden, **options)
        self.count = count


def test_options_follow_kwargs_into_the_base_class():
    options = Options(Derived)
    assert list(options) == ["count", "mode", "sizes", "later", "rate"]
    assert options["rate"].doc == "How fast, over two lines."
    assert not options.open


def test_dataclasses_and_open_functions():
    @dataclasses.dataclass
    class Record:
        size: int

    assert Options(Record)["size"].required
    assert Options(lambda **kwargs: None).check({"any": 1}, owner="it") == {"any": 1}


def test_values_take_their_declared_types():
    values = Options(Derived).check({"count": 1e5, "sizes": [1, 2], "rate": 1}, owner="it")
    assert repr(values) == "{'count': 100000, 'sizes': (1, 2), 'rate': 1.0}"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"rat": 1}, "it has no option 't.rat'. Did you mean 'rate'?"),
        ({"rate": 2}, "t.rate = 2: should be less than or equal to 1"),
        ({"rate": math.nan}, "t.rate = nan: should be a finite number"),
        ({"count": 1.5}, "t.count = 1.5: should be a valid integer"),
        ({"count": True}, "t.count = True: should be a number"),
        ({"mode": "quick"}, "t.mode = 'quick': should be 'fast' or 'slow'"),
    ],
)
def test_wrong_values_are_named(values, message):
    with pytest.raises(UsageError) as error:
        Options(Derived).check(values, owner="it", prefix="t.")
    assert message in str(error.value)


def test_direct_calls_are_checked_too():
    assert Derived(None, 2.0, rate=1).count == 2
    with pytest.raises(UsageError, match="count = 'many'"):
        Derived(None, "many")
    with pytest.raises(UsageError, match="rate = 0: should be greater than 0"):
        Derived(None, rate=0)
    with pytest.raises(UsageError, match=r"Derived has no option 'mod'\. Did you mean 'mode'"):
        Derived(None, mod="fast")
