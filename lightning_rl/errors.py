"""The ways a command fails. Each message names the cause and the fix."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(Exception):
    """Something the user gave cannot be used. Exit code 2."""


class RunError(Exception):
    """The run could not go on. Exit code 1."""


class StoreError(Exception):
    """The store cannot be used just now: its disk is full, its server is down, or a writer holds it. Exit code 1."""


class StoreUnreachable(InputError, StoreError):
    """A command takes it for a wrong address or password, and a running server for an outage."""


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or else all of them."""
    names = sorted(valid)
    nearest = get_close_matches(name, names, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(names)}."
