"""The trainer's side of the fork server. Every process of a run is started through one."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from lightning_rl.errors import RunError
from lightning_rl.system import forkserver
from lightning_rl.system.confinement import Entry

SERVER_VARIABLE = "LIGHTNING_RL_FORK_SERVER"
"""The descriptor of a fork server that already holds the agent, which `lightning_rl.train` was given as an object."""
UNKILLABLE_SECONDS = 60


class Process:
    """A process that the server started, as its keeper reports it."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self.pid: asyncio.Future[int | None] = asyncio.get_running_loop().create_future()
        self.imported: list[str] = []
        self.was_frozen = False
        self._keeper: int | None = None
        self.exit = asyncio.create_task(self._follow(reader))
        """The exit code, once the process and all its descendants are gone. None if its keeper was killed."""

    async def _follow(self, reader: asyncio.StreamReader) -> int | None:
        try:
            with contextlib.suppress(ConnectionError, ValueError):
                async for line in reader:
                    with contextlib.suppress(ValueError):  # an empty line, or one that a dying agent left unfinished
                        report = json.loads(line)
                        self.imported += report.get("imported", [])
                        self.was_frozen |= report.get("frozen", False)
                        if "pid" in report:
                            self._keeper = report.get("keeper")
                            self.pid.set_result(report["pid"])
                        if "exit" in report:
                            return report["exit"]
            return None
        finally:
            self._writer.close()
            if not self.pid.done():
                self.pid.set_result(None)

    async def stop(self) -> None:
        """Sends SIGTERM, and after the grace period kills the process and its descendants."""
        await asyncio.wait([self.pid])
        if not self.exit.done():
            self._writer.write(b"stop")
            if self._keeper:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._keeper, signal.SIGCONT)  # it may be frozen itself
        if not (await asyncio.wait([self.exit], timeout=UNKILLABLE_SECONDS))[0]:
            self.abandon()
            await asyncio.wait([self.exit])

    def abandon(self) -> None:
        """Kills it without waiting."""
        self._writer.close()


def describe_exit(code: int | None) -> str:
    if code is None or code == -signal.SIGKILL:
        return "was killed"
    return f"was killed by {signal.strsignal(-code) or -code!r}" if code < 0 else f"exited with code {code}"


class Launcher:
    """Starts processes through one fork server, which it starts again if it has died."""

    def __init__(
        self,
        python: Sequence[str] = (sys.executable, "-S"),
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        running: int | None = None,
    ) -> None:
        """`running` is the socket of a server to use, in place of one that is started when needed."""
        self._given = None if running is None else socket.socket(fileno=running)
        self._command, self._env, self._cwd = [*python, forkserver.__file__], env, cwd
        self._server: subprocess.Popen[bytes] | None = None
        self._preloaded: set[str] = set()

    def _connected(self) -> socket.socket:
        if self._given:
            self._given.setblocking(False)
            return self._given
        if self._server is None or self._server.poll() is not None:
            self.close()
            self._socket, theirs = socket.socketpair()
            with theirs:
                self._server = subprocess.Popen(
                    [*self._command, str(theirs.fileno())],
                    pass_fds=[theirs.fileno()],
                    env=self._env,
                    cwd=self._cwd,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,  # Ctrl-C reaches the trainer alone, which then stops the rest in order
                )
            self._socket.setblocking(False)
            self._preloaded = set()
        self._server.send_signal(signal.SIGCONT)  # no keeper watches over the server
        return self._socket

    async def start(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        cwd: Path,
        streams: Sequence[int],
        grace: float,
        python_arguments: Sequence[str] = (),
        preload: Sequence[str] = (),
        folders: Sequence[Path] = (),
        entry: Entry | None = None,
    ) -> Process:
        """`streams` are its stdin, stdout and stderr, and the socket that `entry` may need.

        The other arguments are those of `forkserver.Request`.
        """
        ours, theirs = socket.socketpair()
        with theirs:
            while True:
                try:
                    socket.send_fds(self._connected(), [b"+"], [theirs.fileno(), *streams])
                    break
                except BlockingIOError:
                    await asyncio.sleep(0.01)
                except OSError as error:
                    ours.close()
                    program = argv[0] if argv else "the agent"
                    raise RunError(f"Cannot start {program} through {self._command[0]}: {error}") from None
        new = [name for name in preload if name not in self._preloaded]
        self._preloaded.update(new)
        paths = list(map(str, folders))
        request = forkserver.Request(list(argv), dict(env), str(cwd), grace, list(python_arguments), new, paths, entry)
        ours.setblocking(False)
        try:
            reader, writer = await asyncio.open_connection(sock=ours, limit=2**24)
        except BaseException:
            ours.close()  # or the server would wait for this request for ever
            raise
        writer.write(json.dumps(request).encode() + b"\n")
        return Process(reader, writer)

    async def preload(self, modules: Sequence[str], folders: Sequence[Path]) -> None:
        """Has the server begin to import them. It does not wait for that."""
        (await self.start([], {}, Path(), [], 0, preload=modules, folders=folders)).abandon()

    def close(self) -> None:
        """Ends the server, and so every process that it started."""
        if self._given:
            self._given.close()
        if self._server is not None:
            self._socket.close()
            try:
                self._server.wait(2)
            except subprocess.TimeoutExpired:
                os.killpg(self._server.pid, signal.SIGKILL)  # with whatever a library that it is importing has started
                self._server.wait()
            self._server = None
