"""Refusing a world so crowded that its simulator would seem to hang while it builds it."""

import re
from collections.abc import Mapping

from rl_core import UsageError

_MOST = 1024
_COUNT = re.compile(r"N|(n|num)_(?!\w*(rays|sensors|steps|points|samples))\w+")


def check_counts(options: Mapping[str, object]) -> None:
    """Refuse a huge count, since VMAS, MPE and PettingZoo loop over all pairs of entities."""
    for name, value in options.items():
        if _COUNT.fullmatch(name) and isinstance(value, int | float) and value > _MOST:
            raise UsageError(
                f"{name} = {value}: the limit is {_MOST:,}, since this simulator's time and memory "
                "grow with the square of the number of agents and objects"
            )
