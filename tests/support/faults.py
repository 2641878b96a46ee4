"""Envs that fail in a worker, and what a failure might leave behind."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
from toys import Counter


class Faulty(Counter):
    """Fails at its `after`th step, or when it is made if that is 0."""

    def __init__(self, fault: str = "none", after: int = 3):
        super().__init__()
        self.fault, self.left = fault, after
        if not after:
            self.go_wrong()

    def step(self, td):
        self.left -= 1
        if not self.left:
            self.go_wrong()
        return super().step(td)

    def go_wrong(self):
        Path("gone wrong").touch()
        if self.fault == "raises":
            raise KeyError("no such joint")
        if self.fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "exits":
            os._exit(7)
        if self.fault == "crashes":
            ctypes.string_at(0)
        if self.fault == "hangs":  # in a simulator of its own, which must go too
            subprocess.run([sys.executable, "-c", "import time; time.sleep(600)"], check=True)


def descendants(process=None):
    every = (process or psutil.Process()).children(recursive=True)
    return {x for x in every if is_running(x) and "resource_tracker" not in " ".join(x.cmdline())}


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.02)
    return result
