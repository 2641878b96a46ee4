"""Ranks on loopback, under the real torchrun."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
from faults import descendants, is_running, until


def torchrun(*arguments, cwd=None, ranks=2):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    env = os.environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*command, *arguments], env=env, cwd=cwd, **pipes)


def finish(process):
    out, errors = process.communicate(timeout=400)
    assert process.returncode == 0, errors
    return out


def kill_rank_one(process):
    """What the ranks wrote to stderr, once the others have stopped by themselves.

    torchrun is held meanwhile, since its SIGTERM could end a rank just before it says why it stops.
    """
    launcher = psutil.Process(process.pid)
    members = descendants(launcher)
    launcher.suspend()
    try:
        next(x for x in members if x.environ()["RANK"] == "1").kill()
        until(lambda: not any(map(is_running, members)))
    finally:
        launcher.resume()
    errors = process.communicate(timeout=100)[1]
    assert process.returncode
    return errors
