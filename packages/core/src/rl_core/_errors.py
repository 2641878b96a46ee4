"""How a user's mistake is reported."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """A mistake that the user can mend. The command line prints it without a traceback."""


def did_you_mean(name: str, candidates: Iterable[str]) -> str:
    """A sentence that names the candidate nearest to `name`, or lists them if none is near."""
    known = {candidate.lower(): candidate for candidate in sorted(candidates)}
    wanted = name.lower()[:200]
    near = difflib.get_close_matches(wanted, known, n=1) or [
        candidate for candidate in known if len(wanted) > 2 and wanted in candidate
    ]
    if near:
        return f"Did you mean {known[near[0]]!r}?"
    if not known:
        return "There are none to choose from."
    shown = list(known.values())[:20]
    return f"Choose from: {', '.join(shown)}{', ...' if len(known) > len(shown) else '.'}"
