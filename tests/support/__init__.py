"""What the tests share: a scripted engine, tiny models, and the real command."""

import os
import subprocess
import sys

import pytest


def require(present, what):
    """Skips a test that lacks a program. CI installs them all, so there it fails."""
    if not present:
        (pytest.fail if os.environ.get("LIGHTNING_RL_NO_SKIPS") else pytest.skip)(f"needs {what}")


def loaded_by(module):
    """The modules that a fresh interpreter holds once it has imported this one."""
    source = f"import sys, {module}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", source], text=True).split())
