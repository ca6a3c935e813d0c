"""One run of the agent's process: its folder, its deadline, its output and its answer."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from lightning_rl.config import AgentSettings
from lightning_rl.episodes.command import RESERVED, Command
from lightning_rl.episodes.tasks import field_name, outer_names
from lightning_rl.episodes.variables import episode_environment, keep_own_environment, shared_environment
from lightning_rl.errors import InputError, RunError, suggest
from lightning_rl.records import Episode, Fault, Json, Phase, Task
from lightning_rl.system import machine
from lightning_rl.system.launcher import SERVER_VARIABLE, Launcher, describe_exit
from lightning_rl.text import printable

MAX_OUTPUT_BYTES = 64 * 2**20
MAX_ANSWER_BYTES = 2**20
KEPT_STDERR_BYTES = 2**13

Waited = Callable[[], Awaitable[float]]
"""How many seconds the episode has so far spent waiting for the model."""


@dataclass
class Outcome:
    """How one run of the agent's process ended."""

    exit_code: int | None
    answer: str = ""
    stderr: str = ""
    fault: Fault | None = None
    error: str | None = None
    outage: str | None = None  # trouble of the machine's, which the agent met


class Signature(msgspec.Struct):
    """The task fields that an --agent takes, as invoke.py describes them."""

    required: list[str] = []
    optional: list[str] = []
    guessed: bool = False  # the names are a framework's inputs, not parameters that the user wrote


class _Tail(asyncio.Protocol):
    """Keeps the end of what a process writes to a pipe."""

    def __init__(self, kept: int, flooded: asyncio.Future[None]) -> None:
        self._kept, self._flooded = kept, flooded
        self.data, self.total = bytearray(), 0
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def data_received(self, data: bytes) -> None:
        self.total += len(data)
        self.data += data
        del self.data[: -self._kept]
        if self.total > MAX_OUTPUT_BYTES and not self._flooded.done():
            self._flooded.set_result(None)

    def connection_lost(self, _: Exception | None) -> None:
        self.closed.set_result(None)


class Agent:
    """Starts the user's agent once per episode, pointed at the gateway, and collects its answer."""

    def __init__(self, settings: AgentSettings, command: Command, gateways: list[str], scratch: Path) -> None:
        self._settings, self._command, self._gateway, self._scratch = settings, command, gateways[0], scratch
        fork_server = os.environ.pop(SERVER_VARIABLE, None)
        keep_own_environment(scratch, list(settings.route))
        self._env = shared_environment(gateways, scratch) | {"LIGHTNING_RL_AGENT_DIRECTORY": str(command.directory)}
        if command.isolated and "-m" in command.argv:  # Python looks for that module in the working directory
            self._env["PYTHONPATH"] += os.pathsep + str(command.directory)
        self._launcher = (
            Launcher(command.argv[:1], self._env, command.directory, int(fork_server) if fork_server else None)
            if command.forks
            else Launcher()
        )
        self._preload = dict.fromkeys(command.imports())
        self._signature = Signature()
        self._shown_notices: set[str] = set()

    def close(self) -> None:
        self._launcher.close()

    async def check(self, tasks: list[Task]) -> None:
        """Imports an --agent once, to learn which fields it takes."""
        if not (target := self._settings.agent):
            return

        async def never_waits() -> float:
            return 0.0

        async with self.workspace() as (private, workdir):
            env = episode_environment(self._gateway, Episode(task_id="", phase=Phase.EVAL), "none")
            argv = [*self._command.argv, "describe", target, str(private / "out")]
            outcome, _ = await self._execute(argv, env, workdir, never_waits)
            if outcome.exit_code != 0 or not (private / "out").exists():
                raise RunError(f"Importing the agent {outcome.error or 'ended the process'}:\n{outcome.stderr}")
            signature = msgspec.json.decode((private / "out").read_bytes(), type=Signature | str)
        if isinstance(signature, str):
            raise InputError(f"--agent {target} {signature}")
        self._signature = signature
        for task in tasks:
            self._arguments(task, dict.fromkeys(RESERVED))

    def _arguments(self, task: Task, reserved: Json) -> Json:
        """What an --agent is called with. A framework's object takes what it can use, but never the expected answer."""
        values, signature = {**task.fields, **reserved}, self._signature
        for name in signature.required:
            if field_name(name) not in values:
                raise InputError(f"The agent takes {name!r}, which task {task.id} lacks. {suggest(name, task.fields)}")
        names = [name for name in signature.required + signature.optional if field_name(name) in values]
        if not signature.guessed:
            return {name: values[field_name(name)] for name in names}
        usable = task.fields.keys() - outer_names("id", self._settings.expected_field, self._settings.reference)
        if arguments := {name: values[field_name(name)] for name in names if field_name(name) in usable}:
            return arguments
        if len(usable) != 1:
            raise InputError(
                f"Task {task.id} has none of the agent's inputs: {', '.join(signature.optional)}. Rename a field, "
                "name one with lightning_rl.wrap(agent, field=...), or give a function that calls the agent."
            )
        return {signature.optional[0]: values[usable.pop()]}

    def _pass_on_notices(self) -> None:
        """What our code inside the agent's processes has to say."""
        for line in _read_start(self._scratch / "notices").decode(errors="replace").split("\n")[:-1]:
            if line not in self._shown_notices:
                self._shown_notices.add(line)
                print(printable(line), file=sys.stderr)

    @contextlib.asynccontextmanager
    async def workspace(self) -> AsyncIterator[tuple[Path, Path]]:
        """A private folder for the episode, and its `{workdir}`: a copy of the workspace, or an empty folder."""
        private = Path(tempfile.mkdtemp(dir=self._scratch))
        try:
            if self._settings.workspace:
                await asyncio.to_thread(self._copy_workspace, self._settings.workspace, private / "work")
            else:
                (private / "work").mkdir()
            yield private, private / "work"
        finally:
            await asyncio.to_thread(shutil.rmtree, private, ignore_errors=True)

    def _copy_workspace(self, source: Path, copy: Path) -> None:
        ours = {path.resolve() for path in (self._settings.run_dir, self._scratch) if path}
        shutil.copytree(
            source, copy, True, lambda folder, names: [n for n in names if Path(folder, n).resolve() in ours]
        )

    async def run(
        self, task: Task, episode: Episode, gateway: str, key: str, folders: tuple[Path, Path], waited: Waited
    ) -> Outcome:
        private, workdir = folders
        reserved: Json = {"episode": episode.id, "workdir": str(workdir)}
        argv = self._command.filled({**task.fields, **reserved})
        if self._settings.agent:
            (private / "arguments").write_text(json.dumps(self._arguments(task, reserved)))
            argv = [*argv, "call", self._settings.agent, str(private / "out"), str(private / "arguments")]
        outcome, stdout = await self._execute(argv, episode_environment(gateway, episode, key), workdir, waited)

        source = self._settings.answer
        if source.startswith("file:"):
            answer = _read_start(workdir / source.removeprefix("file:"))
        elif source == "last-line":
            answer = (
                _read_start(private / "out") if self._settings.agent else bytes(stdout.rstrip().rpartition(b"\n")[2])
            )
        else:
            answer = bytes(stdout) if source == "stdout" else b""
        if len(answer) > MAX_ANSWER_BYTES and not outcome.fault:
            outcome.fault, outcome.error = Fault.TOO_MUCH_OUTPUT, "gave an answer over the limit of 1 MiB"
        outcome.answer = answer[:MAX_ANSWER_BYTES].decode("utf-8-sig", "replace")
        return outcome

    async def _execute(
        self, argv: list[str], env: dict[str, str], workdir: Path, waited: Waited
    ) -> tuple[Outcome, bytearray]:
        loop, settings = asyncio.get_running_loop(), self._settings
        flooded: asyncio.Future[None] = loop.create_future()
        stdout, stderr = _Tail(2 * MAX_ANSWER_BYTES, flooded), _Tail(KEPT_STDERR_BYTES, flooded)
        with contextlib.ExitStack() as cleanup:
            with contextlib.ExitStack() as handed_over:
                streams = [handed_over.enter_context(open(os.devnull, "rb")).fileno()]
                for tail in (stdout, stderr):
                    readable, writable = os.pipe()
                    handed_over.callback(os.close, writable)
                    pipe, _ = await loop.connect_read_pipe(lambda tail=tail: tail, open(readable, "rb"))  # type: ignore[misc]  # noqa: SIM115
                    cleanup.callback(pipe.close)
                    streams.append(writable)
                process = await self._launcher.start(
                    argv,
                    self._env | env,
                    workdir if self._command.isolated else self._command.directory,
                    (streams[0], streams[1], streams[2]),
                    grace=0.5,
                    python_arguments=self._command.python_arguments(argv) if self._command.forks else (),
                    preload=list(self._preload) if self._command.forks else (),
                    folders=self._command.folders,
                )
            cleanup.callback(process.abandon)
            await asyncio.wait([process.pid], timeout=max(settings.timeout, 120))  # preloading has its own time
            if not process.pid.done():
                raise RunError("The agent's libraries never finished importing. Try --set fork=false.")
            fault, error, kills = None, None, machine.kills_for_memory()
            if not await _ends_in_time([process.exit, flooded], settings.timeout, waited):
                fault, error = Fault.TIMEOUT, f"was still running after {settings.timeout:g} s"
            if flooded.done():
                fault, error = Fault.TOO_MUCH_OUTPUT, f"printed more than the limit of {MAX_OUTPUT_BYTES // 2**20} MiB"
            await process.stop()
            await asyncio.wait([stdout.closed, stderr.closed], timeout=1)
        self._preload |= dict.fromkeys(process.imported)
        self._pass_on_notices()
        code = process.exit.result()
        error = error or (describe_exit(code) if code != 0 else None)
        outcome = Outcome(code, stderr=stderr.data.decode(errors="replace"), fault=fault, error=error)
        written_to = [workdir, self._command.directory] if code else [workdir]
        if code is None or process.was_frozen:
            outcome.outage = "its keeper process was killed" if code is None else "its process was frozen"
        elif code in (-signal.SIGKILL, 128 + signal.SIGKILL) and machine.kills_for_memory() > kills:
            outcome.outage = "the machine ran out of memory, and killed it"
        elif full := next((each for each in written_to if machine.is_full(each, workdir, settings.workspace)), None):
            outcome.outage = f"the disk is full at {full}"
        return outcome, stdout.data


async def _ends_in_time(endings: list[asyncio.Future[Any]], seconds: float, waited: Waited) -> bool:
    """Time is counted a tick at a time, so that a pause of the whole machine is not the agent's."""
    used, allowed = 0.0, seconds
    while used < allowed or used < (allowed := seconds + await waited()):
        began, tick = time.monotonic(), min(max(allowed - used, 0.05), 1)
        if (await asyncio.wait(endings, timeout=tick, return_when="FIRST_COMPLETED"))[0]:
            return True
        used += min(time.monotonic() - began, 2 * tick)
    return False


def _read_start(path: Path) -> bytes:
    """Enough of a file to know whether it is over the limit. A missing file is an empty answer."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(MAX_ANSWER_BYTES + 1)
