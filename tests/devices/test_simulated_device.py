"""Runs the `check_*.py` files here, in a process of their own: the simulation patches torch.

To run some of their cases, name the file: `pytest tests/devices/check_waits.py -k token`.
"""

import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils import backend_registration


@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot register a device from Python",
)
def test_on_a_simulated_accelerator(tmp_path):
    files = sorted(Path(__file__).parent.glob("check_*.py"))
    options = ["-q", "--tb=short", "--show-capture=no", f"--basetemp={tmp_path / 'cases'}"]
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *options, *files]
    result = subprocess.run(command, capture_output=True, text=True, timeout=1200)
    if result.returncode:
        pytest.fail(result.stdout + result.stderr, pytrace=False)
