"""The boundary with a simulator: its data is converted without loss, or refused by name."""

from rl_core.convert._info import info_column, match_info_keys
from rl_core.convert._masks import ActionMasks
from rl_core.convert._options import copy_options, reseed_generators
from rl_core.convert._values import to_array, to_tensor

__all__ = [
    "ActionMasks",
    "copy_options",
    "info_column",
    "match_info_keys",
    "reseed_generators",
    "to_array",
    "to_tensor",
]
