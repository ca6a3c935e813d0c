"""What the tests share: a scripted engine, tiny models, and the real command."""

import os

import pytest


def require(present, what):
    """Skips a test that lacks a program. CI installs them all, so there it fails."""
    if not present:
        (pytest.fail if os.environ.get("LIGHTNING_RL_NO_SKIPS") else pytest.skip)(f"needs {what}")
