"""One run of the agent's process: its folder, its deadline, its output and its answer."""

import asyncio
import contextlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from lightning_rl.config import Settings
from lightning_rl.errors import InputError, RunError, suggest
from lightning_rl.records import Episode, Fault, Json, Phase, Task
from lightning_rl.runner.command import RESERVED, Command
from lightning_rl.runner.environment import episode_environment, shared_environment
from lightning_rl.runner.launcher import Launcher, describe_exit

MAX_OUTPUT_BYTES = 64 * 2**20
MAX_ANSWER_BYTES = 2**20
KEPT_STDERR_BYTES = 2**13

Waited = Callable[[], Awaitable[float]]
"""How many seconds the episode has so far spent waiting for the model."""


@dataclass
class Outcome:
    exit_code: int | None
    answer: str = ""
    stderr: str = ""
    fault: Fault | None = None
    error: str | None = None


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
    def __init__(self, settings: Settings, command: Command, gateway: str, scratch: Path) -> None:
        self._settings, self._command, self._gateway, self._scratch = settings, command, gateway, scratch
        self._env = shared_environment(gateway) | {"LIGHTNING_RL_AGENT_DIRECTORY": str(command.directory)}
        self._launcher = Launcher(command.argv[:1], self._env, command.directory) if command.forks else Launcher()
        self._preload = dict.fromkeys(command.imports())
        self._parameters: list[str] = []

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
            signature = json.loads((private / "out").read_text())
        if signature is None:
            raise InputError(f"--agent {target} names nothing that can be called: give a function or an agent object.")
        for name in set(signature["required"]) - set(RESERVED):
            if lacking := next((task for task in tasks if name not in task.fields), None):
                raise InputError(
                    f"The agent takes {name!r}, which task {lacking.id} lacks. {suggest(name, lacking.fields)}"
                )
        self._parameters = signature["required"] + signature["optional"]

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

    async def run(self, task: Task, episode: Episode, key: str, folders: tuple[Path, Path], waited: Waited) -> Outcome:
        private, workdir = folders
        values: Json = {**task.fields, "episode": episode.id, "workdir": str(workdir)}
        argv = self._command.filled(values)
        if self._settings.agent:
            arguments = {name: values[name.lower()] for name in self._parameters if name.lower() in values}
            (private / "arguments").write_text(json.dumps(arguments))
            argv = [*argv, "call", self._settings.agent, str(private / "out"), str(private / "arguments")]
        outcome, stdout = await self._execute(argv, episode_environment(self._gateway, episode, key), workdir, waited)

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
        # An answer file in a shared directory would be overwritten by the episodes beside this one.
        isolated = settings.workspace or settings.answer.startswith("file:")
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
                    workdir if isolated else self._command.directory,
                    (streams[0], streams[1], streams[2]),
                    grace=0.5,
                    python_arguments=self._command.python_arguments(argv) if self._command.forks else (),
                    preload=list(self._preload) if self._command.forks else (),
                    folders=self._command.folders,
                )
            cleanup.callback(process.abandon)
            await asyncio.wait(
                [process.pid], timeout=max(settings.timeout, 120)
            )  # preloading is not the episode's time
            if not process.pid.done():
                raise RunError("The agent's libraries never finished importing. Try --set fork=false.")
            started, fault, error = time.monotonic(), None, None
            left = settings.timeout
            while not (await asyncio.wait([process.exit, flooded], timeout=left, return_when="FIRST_COMPLETED"))[0]:
                if (left := settings.timeout - (time.monotonic() - started) + await waited()) <= 0:
                    fault, error = Fault.TIMEOUT, f"was still running after {settings.timeout:g} s"
                    break
                left = max(left, 0.05)
            if flooded.done():
                fault, error = Fault.TOO_MUCH_OUTPUT, f"printed more than the limit of {MAX_OUTPUT_BYTES // 2**20} MiB"
            await process.stop()
            await asyncio.wait([stdout.closed, stderr.closed], timeout=1)
        self._preload |= dict.fromkeys(process.imported)
        code = process.exit.result()
        log = stderr.data.decode(errors="replace")
        return Outcome(
            code, stderr=log, fault=fault, error=error or (describe_exit(code) if code != 0 else None)
        ), stdout.data


def _read_start(path: Path) -> bytes:
    """Enough of a file to know whether it is over the limit. A missing file is an empty answer."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(MAX_ANSWER_BYTES + 1)
