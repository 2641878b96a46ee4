"""Envs and hooks for sweeps, whose processes import them."""

import os
import signal
import time
from pathlib import Path

from levels import Level


class Troubled(Level):
    """While a file `trouble` exists, level 2 raises, level 3 is killed and level 4 stalls."""

    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 15 and Path("trouble").exists():
            if self.level == 2:
                raise KeyError("no such joint")
            if self.level == 3:
                os.kill(os.getpid(), signal.SIGKILL)
            if self.level == 4:
                Path(f"stalled {os.getpid()}").touch()
                while Path("trouble").exists():
                    time.sleep(0.02)
        return super().step(action)


class Diary:
    """Notes every batch of every run, so that work that is done twice shows."""

    def rl_iteration_end(self, run):
        with Path("diary").open("a") as file:
            print(run.directory.name, run.frames, file=file)


def diary():
    return Path("diary").read_text().splitlines()
