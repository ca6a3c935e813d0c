"""Where a command that runs other code prints its result."""

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator

from lightning_rl.records import Json


@contextlib.contextmanager
def result_channel(as_json: bool, as_text: Callable[[Json], str] | None = None) -> Iterator[Callable[[Json], None]]:
    """Keeps stdout for the result alone: what a reward function prints goes to stderr."""
    written = json.dumps if as_json else as_text
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w") as stdout:
        os.dup2(2, 1)
        yield lambda result: print(written(result), file=stdout, flush=True) if written else None
