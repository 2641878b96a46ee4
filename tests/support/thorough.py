"""Where cases are slow and alike, a few run every time, and all of them with `--thorough`."""

import os

THOROUGH = "RL_CORE_THOROUGH_TESTS" in os.environ  # so that processes which tests start know too


def few(cases, *usual):
    """The `usual` ones of a list's items or of a dict's keys, or all under `--thorough`."""
    assert all(x in cases for x in usual)
    if THOROUGH:
        return cases
    return {x: cases[x] for x in usual} if isinstance(cases, dict) else usual
