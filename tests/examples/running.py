"""Examples run in processes of their own: JAX's threads would break the tests that fork."""

import importlib.util
import subprocess
import sys

from ..helpers import ROOT, missing


def needs_installed(*names):
    """As `needs_module`, without importing them."""
    for name in names:
        if importlib.util.find_spec(name) is None:
            missing(name)


def example(*arguments, status=0):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=170)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr
