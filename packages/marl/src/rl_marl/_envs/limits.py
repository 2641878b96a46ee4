"""Refusing a world so crowded that its simulator would seem to hang while it builds it."""

import re
from collections.abc import Mapping

from rl_core import UsageError

MOST = 1024
_COUNT = re.compile(r"N|(n|num)_(?!\w*(rays|sensors|steps|points|samples))\w+")


def check_counts(options: Mapping[str, object]) -> None:
    """The simulators of VMAS, MPE and PettingZoo loop in Python over all pairs of entities."""
    for name, value in options.items():
        if _COUNT.fullmatch(name) and isinstance(value, int | float) and value > MOST:
            raise UsageError(
                f"{name} = {value}: the limit is {MOST:,}, since this simulator's time and memory "
                "grow with the square of the number of agents and objects"
            )
