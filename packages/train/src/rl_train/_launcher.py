"""How the commands that we suggest begin."""

import os


def command() -> str:
    """`rl-core`, after whatever `RL_CORE_LAUNCHER` says is needed to reach this environment."""
    return f"{os.environ.get('RL_CORE_LAUNCHER', '')} rl-core".lstrip()
