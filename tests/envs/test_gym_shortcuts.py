"""Whatever an env returns, the Gymnasium adapter's shortcuts do as the full conversion does."""

from itertools import product

import numpy as np
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_core import UsageError
from rl_envs._gym import outcomes
from rl_envs._gym.spaces import Codec, codec

NUMBERS = [0, 1, -3, 300, 0.5, 2.0, 3e38, 4e38, -1e300, np.nan, np.inf, True]
DTYPES = [np.float16, np.float32, np.float64, np.uint8, np.int32, np.int64, bool]
ODDITIES = [None, "1", [1.0], np.ones(2), torch.tensor(1.0), torch.ones(2)]


def outcome(function, *arguments):
    try:
        arrays = function(*arguments)
    except UsageError as error:
        return str(error).split()[:3]  # which entry is at fault
    arrays = arrays if isinstance(arrays, tuple) else [arrays]
    return [(x.dtype, x.shape, x.tobytes()) for x in arrays]


def cast(values, dtype):
    with np.errstate(all="ignore"):
        return np.array(values, float).astype(dtype)


@settings(max_examples=500)
@given(
    st.tuples(*[st.lists(st.sampled_from(NUMBERS), min_size=2, max_size=2)] * 2),
    st.sampled_from(DTYPES),
    st.sampled_from(DTYPES),
    st.sampled_from([np.asarray, tuple, np.transpose, np.ravel, lambda x: x[:1]]),
    st.sampled_from([(2,), (1, 2)]),
)
def test_observations(values, declared, given_as, form, batch):
    ours = codec(spaces.Box(0, 1, (2,), declared), torch.Size(batch))
    value = form(cast(values, given_as))
    assert outcome(ours.to_array, value) == outcome(Codec.to_array, ours, value)


def test_rewards_and_flags():
    class Rewards(tuple):
        """Only an exact tuple takes the shortcut."""

    def rows(usual, odd):
        return [(usual,), (usual,) * 3, *((usual, x) for x in [usual, *odd, *ODDITIES])]

    scalars = [cast(x, dtype)[()] for x, dtype in product(NUMBERS, DTYPES)]
    flags, going_on = rows(False, [True, np.True_, 0, 0.0, 2]), (False, False)
    steps = [(x, going_on, going_on) for x in rows(0.5, [*NUMBERS, *scalars])]
    for rewards, *ends in [*steps, *product([(0.5, 0.5)], flags, flags)]:
        in_full = outcome(outcomes.columns, Rewards(rewards), *ends, (2, 1))
        assert outcome(outcomes.columns, rewards, *ends, (2, 1)) == in_full


def test_choices():
    for start, dtype, choice in product([-1, 0, 1], DTYPES, range(-1, 4)):
        ours, in_full = (codec(spaces.Discrete(3, start=start), torch.Size([2])) for _ in range(2))
        in_full._plain = range(0)
        action = cast([0, choice], dtype)
        assert outcome(ours.to_gym, action) == outcome(in_full.to_gym, action)
