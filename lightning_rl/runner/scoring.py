"""Turns a finished episode into rewards, with a plugin or the user's own function."""

import asyncio
import contextlib
import copy
import inspect
import os
import socket
import sys
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from lightning_rl.config import Settings
from lightning_rl.errors import InputError
from lightning_rl.hooks import Method
from lightning_rl.records import Episode, Json, Reward, Span, Task
from lightning_rl.runner import reward_worker
from lightning_rl.runner.launcher import Launcher, Process
from lightning_rl.runner.reward_worker import Unscorable, as_rewards, why_unscored
from lightning_rl.text import read_text

SERVER_VARIABLE = "LIGHTNING_RL_REWARD_SERVER"
"""The socket of a fork server that already holds the reward function."""
MAX_WORKERS = 32
SLOW_SECONDS = 0.5


@dataclass(eq=False)
class _Worker:
    process: Process
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def receive(self) -> Json:
        with contextlib.suppress(ConnectionError):
            if (line := await self.reader.readline()).endswith(b"\n"):
                return msgspec.json.decode(line)
        raise Unscorable("the reward function's process died")


class _Workers:
    """One process for a quick function. More are started, one at a time, while episodes wait for a slow one."""

    def __init__(self, target: str, seconds: float) -> None:
        self._target, self._seconds = target, seconds
        running = os.environ.pop(SERVER_VARIABLE, None)
        self._launcher, self._forks = Launcher(running=int(running) if running else None), bool(running)
        self._idle = asyncio.Queue[_Worker]()
        self._began: dict[_Worker, float] = {}  # every worker, with when its call began
        self._starting, self._slow = False, False
        self._arguments: list[str] = []

    async def add(self) -> None:
        ours, theirs = socket.socketpair()
        argv = [sys.executable, "-P", "-m", reward_worker.__name__, self._target]
        self._starting, worker = True, None
        try:
            with theirs:
                streams, forked = (theirs.fileno(), 2, 2), argv[-1:] * self._forks
                process = await self._launcher.start(argv, os.environ, Path.cwd(), streams, 0, forked)
            worker = _Worker(process, *await asyncio.open_connection(sock=ours, limit=2**24))
            self._began[worker] = float("inf")
            if "error" in (hello := await worker.receive()):
                raise InputError(hello["error"])
            self._arguments = hello["arguments"]
            self._idle.put_nowait(worker)
        except Unscorable:
            raise InputError(f"Importing {self._target} ended the process.") from None
        finally:
            self._starting = False

    async def _free_worker(self) -> _Worker:
        while True:
            slow = self._slow or min(self._began.values(), default=0) < time.monotonic() - SLOW_SECONDS
            if slow and self._idle.empty() and not self._starting and len(self._began) < MAX_WORKERS:
                await asyncio.shield(self.add())
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(SLOW_SECONDS):
                    return await self._idle.get()

    async def score(self, offered: Json) -> list[Reward]:
        worker = await self._free_worker()
        self._began[worker] = time.monotonic()
        worker.writer.write(
            msgspec.json.encode({name: offered[name] for name in self._arguments}, enc_hook=str) + b"\n"
        )
        try:
            async with asyncio.timeout(self._seconds):
                reply = await worker.receive()
        except BaseException:
            self._remove(worker)
            raise
        self._slow, self._began[worker] = self._began[worker] < time.monotonic() - SLOW_SECONDS, float("inf")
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


class Scorer:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._target = settings, settings.reward or ""
        self._shapers = [Method("shape", name, settings.methods) for name in settings.shaping]
        self._workers: _Workers | None = None
        file = self._target.rpartition(":")[0] or self._target
        self.source = read_text(Path(file)) if file.endswith(".py") else ""
        if self._target.endswith(".py") and "hookimpl" not in self.source:
            raise InputError(f"Name the function too: --reward {Path(file).name}:FUNCTION")
        is_plugin = self._target and ".py:" not in self._target
        self._plugin = Method("reward", self._target, settings.methods) if is_plugin else None
        self.scores_crashes = bool(self._plugin and self._plugin.declares("SCORES_CRASHES"))

    @property
    def fields(self) -> list[str]:
        """The task fields that it cannot do without."""
        return [self._settings.expected_field] if self._plugin and "expected" in self._plugin.arguments else []

    def check(self, tasks: list[Task]) -> None:
        if not (self._plugin and self._plugin.declares("CHECKS_EXPECTED")):
            return
        for task in tasks:
            expected = task.fields[self._settings.expected_field]
            try:
                self._plugin(task=task.fields, answer="", expected=expected, episode=None, workdir=None)
            except ValueError as error:
                raise InputError(f"Task {task.id} cannot be scored: {error}.") from None

    @contextlib.asynccontextmanager
    async def started(self) -> AsyncIterator[None]:
        if ".py:" not in self._target:
            yield
            return
        with contextlib.closing(_Workers(self._target, self._settings.timeout)) as self._workers:
            await self._workers.add()
            yield

    async def score(self, task: Task, episode: Episode, workdir: Path, spans: list[Span]) -> list[Reward]:
        """Raises Unscorable."""
        offered = {"task": copy.deepcopy(task.fields), "answer": episode.answer, "episode": episode, "workdir": workdir}
        try:
            if self._workers:
                rewards = await self._workers.score(offered)
            elif self._plugin:  # in the trainer's own loop, so a plugin is quick or async
                result = self._plugin(**offered, expected=task.fields.get(self._settings.expected_field))
                waiting = inspect.isawaitable(result)
                rewards = as_rewards(await asyncio.wait_for(result, self._settings.timeout) if waiting else result)
            else:
                return []
            if not {each.agent for each in rewards} & {None, *(call.agent for call in episode.calls)}:
                raise Unscorable(f"the reward is only for the agent {rewards[0].agent!r}, which made no call")
            return rewards + [reward for shape in self._shapers for reward in shape(episode=episode, spans=spans) or []]
        except TimeoutError:
            raise Unscorable(f"the reward function gave nothing within {self._settings.timeout:g} s") from None
        except Exception as error:
            raise Unscorable(why_unscored(error)) from None
