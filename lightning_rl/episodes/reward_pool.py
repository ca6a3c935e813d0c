"""Starts, uses and ends the processes that call the user's reward function. `reward_worker.py` is their side."""

import asyncio
import contextlib
import math
import os
import socket
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec

from lightning_rl.episodes import reward_worker
from lightning_rl.episodes.reward_worker import Unscorable
from lightning_rl.errors import InputError
from lightning_rl.records import Json, Reward
from lightning_rl.system.compact import CompactEpisode
from lightning_rl.system.keys import without_secrets
from lightning_rl.system.launcher import Launcher, Process

MAX_WORKERS = 32
SLOW_SECONDS = 0.5


@dataclass(eq=False)
class _Worker:
    """A process that holds a reward function."""

    process: Process
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def receive(self) -> Json:
        with contextlib.suppress(ConnectionError):
            if (line := await self.reader.readline()).endswith(b"\n"):
                return msgspec.json.decode(line)
        raise Unscorable("the reward function's process died")


class RewardPool:
    """One process for a quick function. More are started, one at a time, while episodes wait for a slow one."""

    def __init__(self, target: str, seconds: float, fork_server: int | None) -> None:
        """`fork_server` is the socket of one that already holds the function."""
        self._target, self._seconds = target, seconds
        self._launcher, self._forks = Launcher(running=fork_server), fork_server is not None
        self._idle = asyncio.Queue[_Worker]()
        self._began: dict[_Worker, float] = {}  # every worker, with when its call began, or infinity without one
        self._is_starting = self._was_last_call_slow = False
        self._arguments: list[str] = []  # those that the function takes

    async def add(self) -> None:
        ours, theirs = socket.socketpair()
        argv = [sys.executable, "-P", "-m", reward_worker.__name__, self._target]
        self._is_starting = True
        try:
            with theirs:
                streams, forked = (theirs.fileno(), 2, 2), [self._target] if self._forks else []
                process = await self._launcher.start(argv, without_secrets(os.environ), Path.cwd(), streams, 0, forked)
            worker = _Worker(process, *await asyncio.open_connection(sock=ours, limit=2**24))
            self._began[worker] = math.inf
            if "error" in (hello := await worker.receive()):
                raise InputError(hello["error"])
            self._arguments = hello["arguments"]
            self._idle.put_nowait(worker)
        except Unscorable:
            raise InputError(f"Importing {self._target} ended the process.") from None
        finally:
            self._is_starting = False

    def _is_slow(self, worker: _Worker) -> bool:
        return time.monotonic() - self._began[worker] > SLOW_SECONDS

    async def _free_worker(self) -> _Worker:
        while True:
            needs_more = not self._began or self._was_last_call_slow or any(map(self._is_slow, self._began))
            if needs_more and self._idle.empty() and not self._is_starting and len(self._began) < MAX_WORKERS:
                await asyncio.shield(self.add())
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(SLOW_SECONDS):
                    return await self._idle.get()

    async def score(self, offered: Json) -> list[Reward]:
        arguments = {name: offered[name] for name in self._arguments}
        if "episode" in arguments:
            arguments["episode"] = CompactEpisode.of(arguments["episode"])
        worker = await self._free_worker()
        self._began[worker] = time.monotonic()
        worker.writer.write(msgspec.json.encode(arguments, enc_hook=str) + b"\n")
        try:
            async with asyncio.timeout(self._seconds):
                reply = await worker.receive()
        except BaseException:
            self._remove(worker)
            raise
        self._was_last_call_slow = self._is_slow(worker)
        self._began[worker] = math.inf
        self._idle.put_nowait(worker)
        if "error" in reply:
            raise Unscorable(reply["error"])
        return msgspec.convert(reply["rewards"], list[Reward])

    def _remove(self, worker: _Worker) -> None:
        del self._began[worker]
        worker.writer.close()
        worker.process.abandon()

    def close(self) -> None:
        for worker in list(self._began):
            self._remove(worker)
        self._launcher.close()
