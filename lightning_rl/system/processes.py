"""The gateway, the engines and the learner as child processes, each with a log in the run directory."""

import asyncio
import contextlib
import inspect
import os
import re
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Concatenate, NoReturn, ParamSpec, Protocol, TypeVar, get_type_hints

import msgspec

from lightning_rl.errors import InputError, RunError
from lightning_rl.system import torchrun
from lightning_rl.system.concurrency import gather_all
from lightning_rl.system.keys import without_secrets
from lightning_rl.system.launcher import Launcher, Process, describe_exit
from lightning_rl.system.logs import is_verbose, log
from lightning_rl.system.machine import kills_for_memory
from lightning_rl.system.service import Reply, Request, decode, encode

P = ParamSpec("P")
T = TypeVar("T")

DEFAULT_ENVIRONMENT = {
    # Threads that spin while they wait starve the agents and each other on a machine with few cores.
    "OMP_WAIT_POLICY": "PASSIVE",
    # But waking one takes longer than a small product does, so they spin for about that long first.
    "GOMP_SPINCOUNT": "3000",
    # Otherwise glibc gives each large tensor back to the system, and the next pass faults its pages in again.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**33),
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
RESUMES = "The same command resumes the run."
USES_MEMORY = {"learner": "learner.token_budget or learner.max_call_tokens", "engine": "cache_gb or --max-context"}


class Supervised(Protocol):
    """A process of the run's, on this machine or on a node."""

    name: str

    @property
    def log(self) -> Path | str:
        """Where to look, for a message."""

    @property
    def has_ended(self) -> bool: ...

    @property
    def end(self) -> str:
        """How it ended, such as "was killed"."""

    def failure(self) -> RunError: ...

    async def stop_as_hung(self, sign: str) -> None: ...

    async def watch(self) -> NoReturn:
        """Raises its failure when it ends."""


class Child:
    """A process that we started, with its log."""

    def __init__(self, name: str, process: Process, log: Path) -> None:
        self.name, self.process, self.log = name, process, log
        self._stopped_because, self._kills_before = "", kills_for_memory()

    def failure(self) -> RunError:
        with self.log.open("rb") as file:
            file.seek(max(0, self.log.stat().st_size - 2**16))
            lines = [line[:300] for line in file.read().decode(errors="replace").splitlines()]
        causes = [line for line in lines[:-12] if re.search(r"\wError: ", line)]  # vLLM prints much after its own
        ending = "\n".join([causes[0], "...", *lines[-12:]] if causes else lines[-12:])
        advice = RESUMES
        if self.end == describe_exit(-signal.SIGKILL) and kills_for_memory() > self._kills_before:
            setting = USES_MEMORY.get(self.name.split()[0], "--concurrency")  # replicas are numbered
            advice = f"The machine ran out of memory. Lower {setting}, and resume."
        return RunError(f"The {self.name} {self.end}. {advice} {self.log} ends with:\n{ending}")

    @property
    def has_ended(self) -> bool:
        return self.process.exit.done()

    @property
    def end(self) -> str:
        frozen = "was frozen, and so was killed" if self.process.was_frozen else ""
        return self._stopped_because or frozen or describe_exit(self.process.exit.result())

    async def stop_as_hung(self, sign: str) -> None:
        """One that hangs is ended, and from then on treated as one that died."""
        self._stopped_because = sign
        await self.process.stop()

    async def watch(self) -> NoReturn:
        await asyncio.wait([self.process.exit])
        raise self.failure()


class Service(Child):
    """A child that runs one of our modules, and talks in lines of JSON."""

    def __init__(
        self, name: str, process: Process, log: Path, reader: asyncio.StreamReader, writer: asyncio.WriteTransport
    ) -> None:
        super().__init__(name, process, log)
        self._reader, self._writer = reader, writer

    async def receive(self, kind: type[T]) -> T:
        line = await self._reader.readline()
        if not line.endswith(b"\n"):
            await self.watch()
        reply = decode(line, Reply)
        if reply.input_error is not None:
            raise InputError(reply.input_error)
        if reply.run_error is not None:
            raise RunError(reply.run_error)
        return decode(reply.result, kind)

    async def call(
        self, seconds: float | None, method: Callable[Concatenate[Any, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Has the child run a method of its Protocol, within the time that the setting NAME.timeout gives."""
        _, *arguments = inspect.signature(method).bind(None, *args, **kwargs).arguments.items()
        request = Request(method.__name__, {name: msgspec.Raw(encode(value)) for name, value in arguments})
        self._writer.write(encode(request) + b"\n")
        try:
            async with asyncio.timeout(seconds):
                return await self.receive(get_type_hints(method)["return"])
        except TimeoutError:
            advice = f"if it was only slow, raise {self.name}.timeout"
            await self.stop_as_hung(f"gave no answer for {seconds:g} s, and was stopped ({advice})")
            raise self.failure() from None


class Children:
    """Starts a run's processes, and stops them together."""

    def __init__(self, run_dir: Path) -> None:
        self._logs = run_dir / "logs"
        self._logs.mkdir(exist_ok=True)
        self._launcher = Launcher()
        self._started: list[Child] = []
        self._pipes = contextlib.ExitStack()

    async def _start(
        self, name: str, argv: list[str], env: dict[str, str], stdin: int, stdout: int | None
    ) -> tuple[Process, Path]:
        path = self._logs / f"{name.lower().replace(' ', '-')}.log"
        log.debug(f"Starting the {name}, with its log in {path}")
        with path.open("ab") as file:
            streams = (stdin, file.fileno() if stdout is None else stdout, file.fileno())
            process = await self._launcher.start(argv, without_secrets(os.environ) | env, Path.cwd(), streams, grace=3)
        return process, path

    async def program(self, name: str, argv: list[str], env: dict[str, str]) -> Child:
        with open(os.devnull, "rb") as nothing:
            self._started.append(child := Child(name, *await self._start(name, argv, env, nothing.fileno(), None)))
        return child

    def _service_command(
        self, module: str, env: dict[str, str], ranks: int, meeting: torchrun.Meeting | None
    ) -> tuple[list[str], dict[str, str]]:
        entry, own = ["lightning_rl.system.service"], dict[str, str]()
        if ranks > 1 or meeting:
            folder = self._pipes.enter_context(tempfile.TemporaryDirectory(prefix="lightning-ranks-"))
            entry, own = torchrun.command(ranks, folder, meeting)
        defaults = {key: value for key, value in DEFAULT_ENVIRONMENT.items() if key not in os.environ}
        if "OMP_WAIT_POLICY" in os.environ:  # the count would overrule the user's choice
            defaults.pop("GOMP_SPINCOUNT", None)
        # -P: a file of the user's in the working directory must not stand in for a library.
        return [sys.executable, "-P", "-m", *entry, module, *["--verbose"] * is_verbose()], defaults | own | env

    async def later_ranks(
        self, name: str, module: str, env: dict[str, str], ranks: int, meeting: torchrun.Meeting
    ) -> Child:
        """This machine's part of a service whose first rank, which reads and answers for all, is on another."""
        return await self.program(name, *self._service_command(module, env, ranks, meeting))

    async def service(
        self,
        name: str,
        module: str,
        spec: object,
        env: dict[str, str] | None = None,
        ranks: int = 1,
        meeting: torchrun.Meeting | None = None,
    ) -> Service:
        """`ranks` are those on this machine."""
        argv, env = self._service_command(module, env or {}, ranks, meeting)
        (their_input, our_output), (our_input, their_output) = os.pipe(), os.pipe()
        try:
            process, log_file = await self._start(name, argv, env, their_input, their_output)
        finally:
            os.close(their_input)
            os.close(their_output)
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(limit=2**28)
        protocol = asyncio.StreamReaderProtocol(reader)
        reading, _ = await loop.connect_read_pipe(lambda: protocol, os.fdopen(our_input, "rb"))
        writer, _ = await loop.connect_write_pipe(asyncio.Protocol, os.fdopen(our_output, "wb"))
        self._pipes.callback(reading.close)
        self._pipes.callback(writer.close)
        self._started.append(service := Service(name, process, log_file, reader, writer))
        writer.write(encode(spec) + b"\n")
        return service

    async def close(self) -> None:
        try:
            await gather_all(child.process.stop() for child in self._started)
        finally:
            self._pipes.close()
            self._launcher.close()
