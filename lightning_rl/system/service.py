"""The child's side of a service: `python -m lightning_rl.system.service MODULE [--verbose]`.

The module's `main(channel, spec)` gets its spec from the first line of stdin, so that no key is ever in a command line,
and answers on the channel. Whatever else is printed goes to the log. Each message is read as its annotated type.
"""

import errno
import gc
import importlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

import msgspec

from lightning_rl.errors import InputError, RunError
from lightning_rl.ids import Ids, IdsCodec
from lightning_rl.system.logs import log, log_to_file

T = TypeVar("T")


class Request(msgspec.Struct):
    """A call of one of the service's methods."""

    method: str
    arguments: dict[str, msgspec.Raw]


class Reply(msgspec.Struct):
    """A result, or the message of the error to raise in its place."""

    result: msgspec.Raw = msgspec.Raw(b"null")
    input_error: str | None = None
    run_error: str | None = None


def encode(value: Any) -> bytes:
    """JSON, also for paths, settings and shared ids."""
    codec = IdsCodec()

    def plain(value: Any) -> Any:
        if isinstance(value, Ids):
            return codec.write(value)
        return str(value) if isinstance(value, Path) else value.model_dump(mode="json")

    return msgspec.json.encode(value, enc_hook=plain)


def decode(data: bytes | msgspec.Raw, kind: type[T]) -> T:
    """Of settings, only those that `kind` declares are kept."""
    codec = IdsCodec()

    def build(kind: Any, value: Any) -> Any:
        if kind is Ids:
            return codec.read(*msgspec.convert(value, tuple[int, bytes]))
        return Path(value) if kind is Path else kind.model_validate(value, extra="ignore")

    return msgspec.json.decode(data, type=kind, dec_hook=build)


class Channel:
    """The lines from the parent, and the way to answer them."""

    def __init__(self) -> None:
        self._out = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self.lines: Iterator[bytes] = iter(sys.stdin.buffer)
        self.answers = True  # of several ranks, the others only report failures
        self.has_failed = False

    def send(self, result: Any = None, **failure: str) -> None:
        self.has_failed |= bool(failure)
        if self.answers or failure:
            self._out.write(encode({"result": result, **failure}) + b"\n")
            self._out.flush()

    def results(self, service: object) -> Iterator[Any]:
        """Calls the service's methods as the parent asks, for the caller to send what each returns."""
        for line in self.lines:
            request = decode(line, Request)
            log.debug(f"Asked to {request.method}, in {len(line):,} bytes")
            kinds = get_type_hints(method := getattr(service, request.method))
            yield method(**{name: decode(value, kinds[name]) for name, value in request.arguments.items()})


def run(channel: Channel, module: str, *flags: str) -> None:
    log_to_file("--verbose" in flags)
    spec = next(channel.lines)
    try:
        gc.disable()  # torch makes so many objects as it is imported that collecting takes a fifth of the time
        main = importlib.import_module(module).main
        gc.freeze()
        gc.enable()
        main(channel, decode(spec, get_type_hints(main)["spec"]))
    except InputError as error:
        channel.send(input_error=str(error))
    except RunError as error:
        channel.send(run_error=str(error))
    except Exception as error:
        if os.strerror(errno.ENOSPC) not in str(error):  # safetensors reports it in an exception of its own
            raise
        channel.send(run_error="The disk is full. Make room, and the same command resumes the run.")


if __name__ == "__main__":
    run(Channel(), *sys.argv[1:])
