"""The entry point of the processes that the trainer starts: `python -m lightning_rl.system.service MODULE`.

The module's `main(channel, spec)` gets its settings from the first line of stdin, so that no key is ever in a command
line, and answers on the channel. Whatever else is printed goes to the log.
"""

import errno
import importlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import msgspec

from lightning_rl.errors import InputError, RunError


class Channel:
    def __init__(self) -> None:
        self._out = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self.lines: Iterator[bytes] = iter(sys.stdin.buffer)
        self.answers = True  # of several ranks, the others only report failures

    def send(self, result: Any = None, **failure: str) -> None:
        if self.answers or failure:
            self._out.write(msgspec.json.encode({"result": result, **failure}) + b"\n")
            self._out.flush()


def run(module: str, channel: Channel) -> None:
    spec = msgspec.json.decode(next(channel.lines))
    try:
        importlib.import_module(module).main(channel, spec)
    except InputError as error:
        channel.send(input_error=str(error))
    except RunError as error:
        channel.send(run_error=str(error))
    except Exception as error:
        if os.strerror(errno.ENOSPC) not in str(error):  # safetensors reports it in an exception of its own
            raise
        channel.send(run_error="The disk is full. Make room, and the same command resumes the run.")


if __name__ == "__main__":
    run(sys.argv[1], Channel())
