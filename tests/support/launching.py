"""Ranks on loopback, under the real torchrun."""

import os
import subprocess
import sys
from pathlib import Path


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
