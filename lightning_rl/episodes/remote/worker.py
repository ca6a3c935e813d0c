"""Leases episodes from a run's gateways, and plays them on this machine. After the run it waits for the next."""

import asyncio
import contextlib
import os
import shutil
import socket
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from secrets import token_hex
from typing import Any, NoReturn, TypeVar

import aiohttp
import msgspec

from lightning_rl.config import AgentSettings, validated
from lightning_rl.episodes.agent import Agent
from lightning_rl.episodes.answer_key import Watch, reward_files
from lightning_rl.episodes.command import Command
from lightning_rl.episodes.fields import Fields
from lightning_rl.episodes.play import Player
from lightning_rl.episodes.reward_worker import Unscorable
from lightning_rl.episodes.scoring import Scorer
from lightning_rl.episodes.task_commands import TaskCommands
from lightning_rl.errors import InputError, RunError
from lightning_rl.gateway.leases import Renew, Settle, Take, Taken
from lightning_rl.gateway.pool import LOST_CALL, LOST_GATEWAY, Closed
from lightning_rl.records import Episode, Fault, Json, Result, Status, Task, TaskEnvironment
from lightning_rl.store.state import Work
from lightning_rl.system.concurrency import cancel_all, watched
from lightning_rl.system.keys import KEY_VARIABLE, digest
from lightning_rl.system.logs import log
from lightning_rl.system.machine import affordable
from lightning_rl.text import printable

T = TypeVar("T")

VERSION = f"{version('lightning-rl')} (worker protocol 4)"
"""A run and its workers must have the same. Raise the number when their messages change."""
MAX_TAKEN = 8
"""The most episodes taken at once, so that workers share them."""
_SETTINGS = {
    *("command", "agent", "python", "directory", "workspace", "fork", "route"),
    *("answer", "expected_field", "reference", "timeout", "max_calls"),
}
_MORE_SETTINGS = {"sandbox", "isolation", "reward_weights", "max_tokens"}
"""What workers are told, in the two fields of `Work` that have these names. A new setting goes into the second."""


def describe_work(
    settings: AgentSettings,
    command: Command,
    scorer: Scorer,
    secrets: Sequence[Path] = (),
    guarded: Sequence[Path] = (),
) -> Work:
    """Reward plugins stay with the trainer, and so do their settings."""
    work = Work(
        settings=settings.model_dump(mode="json", include=_SETTINGS) | {"reward": scorer.functions},
        version=VERSION,
        several_rewards=scorer.several,
        scores_crashes=scorer.scores_crashes,
        lease_seconds=settings.runner.lease_seconds,
        sources=_sources(command, scorer),
        score_unfinished=settings.score_unfinished,
        more_settings=settings.model_dump(mode="json", include=_MORE_SETTINGS),
        secrets=list(map(str, secrets)),
        watched=list(map(str, guarded)),
    )
    return msgspec.structs.replace(work, name=digest(repr(work)))


def _sources(command: Command, scorer: Scorer) -> dict[str, str]:
    files = set(reward_files(scorer.functions))
    texts = {"the agent's script": command.source} | {file.name: file.read_bytes() for file in sorted(files)}
    return {name: digest(repr(text.splitlines())) for name, text in texts.items() if text}


def _mover(work: Work, directory: Path | None) -> Callable[[Any], Any]:
    """Paths inside the agent's folder follow it to where it is on this machine, unless they were left behind."""
    theirs = work.settings["directory"]
    ours = (directory or Path(theirs if os.path.isdir(theirs) else ".")).absolute()

    def moved(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(moved, value))
        if isinstance(value, dict):
            return {name: moved(each) for name, each in value.items()}
        inside = isinstance(value, str) and f"{value}/".startswith(f"{theirs}/")
        if not inside:
            return value
        here = str(ours) + value.removeprefix(theirs)
        return value if shutil.which(value) and not os.path.exists(here) else here

    return moved


def _settings_here(work: Work, directory: Path | None, python: str | None) -> AgentSettings:
    values = _mover(work, directory)(work.settings | work.more_settings) | ({"python": python} if python else {})
    return validated(AgentSettings, values | {"score_unfinished": work.score_unfinished})


def _task_here(job: bytes, moved: Callable[[Any], Any]) -> Task:
    task = msgspec.json.decode(job, type=Task)
    environment = msgspec.convert(moved(msgspec.to_builtins(task.environment)), TaskEnvironment | None)
    return Task(task.id, Fields(task.fields), environment)


class Unreachable(Exception):
    """A gateway gave no usable answer just now."""


class Client:
    """The run's gateways, any of which will do."""

    def __init__(self, session: aiohttp.ClientSession, urls: list[str]) -> None:
        self._session = session
        self.name = f"{socket.gethostname()}-{os.getpid()}-{token_hex(2)}"
        self._failed = dict.fromkeys(urls, 0.0)  # when each last did, in the order of their turns

    async def ask(self, url: str, path: str, kind: type[T], body: object = None, seconds: float = 60) -> T:
        data, timeout = msgspec.json.encode(body), aiohttp.ClientTimeout(seconds, sock_connect=5)
        try:
            async with self._session.post(url + path, data=data, timeout=timeout) as response:
                if response.status == 200:
                    return msgspec.json.decode(await response.read(), type=kind)
                refusal = msgspec.json.decode(await response.read(), type=Json)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            self._failed[url] = time.monotonic()
            raise Unreachable(f"{url} does not answer as a gateway ({type(error).__name__}).") from None
        if response.status in (401, 403):
            raise InputError(f"{url} refuses this worker. Give it and the run the same {KEY_VARIABLE}.")
        if response.status == 404:
            raise InputError(f"{url} is not a gateway of lightning-rl. Give the address that the run printed.")
        raise Unreachable(f"{url} says: {refusal.get('error', {}).get('message')}")

    async def ask_any(self, path: str, kind: type[T], body: object, seconds: float = 60) -> tuple[str, T]:
        """They take turns, but those that have just failed come last."""
        for url in sorted(self._failed, key=lambda url: self._failed[url] > time.monotonic() - 10):
            self._failed[url] = self._failed.pop(url)
            try:
                return url, await self.ask(url, path, kind, body, seconds)
            except Unreachable as error:
                failure = error
        raise failure


@dataclass
class _Link:
    """The gateway that gave an episode's lease."""

    client: Client
    url: str
    process: str  # if it is another at the end, it has forgotten what befell the episode
    seconds: float = 0.0

    async def waited(self, episode_id: str) -> float:
        with contextlib.suppress(Unreachable):
            self.seconds = await self.client.ask(self.url, f"/control/episodes/{episode_id}/waited", float)
        return self.seconds

    async def close(self, episode: Episode) -> tuple[Episode, str | None]:
        with contextlib.suppress(Unreachable):
            closed = await self.client.ask(self.url, f"/control/episodes/{episode.id}/close?record", Closed)
            if closed.process == self.process and closed.episode:
                return closed.episode.episode(), None if closed.recorded else LOST_CALL
        return episode, LOST_GATEWAY


class Worker:
    """Takes episodes while it has room, keeps their leases, and gives their results."""

    def __init__(self, client: Client, concurrency: int) -> None:
        self._client, self._concurrency = client, affordable(concurrency)
        self._running: dict[str, asyncio.Task[None]] = {}  # by episode
        self._unstarted: set[str] = set()  # the tasks on which the agent could not start, since it last did
        self._has_started, self._last_line = False, ""

    def _log_change(self, line: str) -> None:
        if line != self._last_line:
            log.info(printable(line))
        self._last_line = line

    async def lease(self, work: str, count: int) -> tuple[str, Taken]:
        while True:
            try:
                return await self._client.ask_any("/v1/leases", Taken, Take(self._client.name, work, count), 20)
            except Unreachable as error:
                self._log_change(f"Waiting for the run. {error}")
                await asyncio.sleep(0.5)

    async def serve(self, work: Work, player: Player, scorer: Scorer) -> Work:
        """Plays episodes until the gateways have other work, and returns that."""
        self._unstarted, self._has_started = set(), False
        try:
            return await watched(self._take(work, player, scorer), [self._renew(work.lease_seconds)])
        finally:
            await cancel_all(self._running.values())

    async def _take(self, work: Work, player: Player, scorer: Scorer) -> Work:
        moved = _mover(work, player.settings.directory)
        while True:
            if len(self._running) >= self._concurrency:
                await asyncio.wait(self._running.values(), return_when=asyncio.FIRST_COMPLETED)
                continue
            if self._unstarted:  # it fails at once, so it would take the other workers' episodes too
                await asyncio.sleep(2)
            if len(self._unstarted) >= 4 and not self._has_started:
                if self._running:  # one of these may yet show that it works
                    continue
                raise RunError(f"The agent could not start on any of {len(self._unstarted)} tasks. {self._last_line}")
            count = 1 if self._unstarted else min(MAX_TAKEN, self._concurrency - len(self._running))
            url, taken = await self.lease(work.name, count)
            if taken.work:
                return taken.work
            if not self._unstarted:
                self._log_change(f"Working as {self._client.name}, on up to {self._concurrency} episodes at once.")
            for episode, job, key in taken.episodes:
                task, link = _task_here(job, moved), _Link(self._client, url, taken.process)
                play = self._play(player, scorer, task, episode, key, link)
                self._running[episode.id] = asyncio.create_task(play, name=episode.id)
                self._running[episode.id].add_done_callback(lambda done: self._running.pop(done.get_name()))

    async def _play(self, player: Player, scorer: Scorer, task: Task, episode: Episode, key: str, link: _Link) -> None:
        try:
            async with player.play(task, episode, key, link) as played:
                result = played.result
                if result.status == Status.COMPLETED and not result.error:
                    try:
                        result.rewards = await scorer.call_functions(task, played.episode, played.workdir)
                    except Unscorable as error:
                        result.error, result.fault = str(error), error.fault
        except (InputError, RunError, OSError) as error:
            result = Result(status=Status.FAILED, fault=Fault.NO_START, error=f"could not be run: {error}")
        if result.fault == Fault.NO_START:  # this machine may be to blame, so another gets a try
            result.status, result.fault = Status.OUTAGE, None
            result.error = f"on the worker {self._client.name}, before any call, the agent {result.error}"
            cause = result.stderr[-2000:].rstrip() or result.error
            self._log_change(f"Here the agent failed before any call:\n{cause}")
            self._unstarted.add(task.id)
        else:
            self._unstarted, self._has_started = set(), True
        while True:  # until it is heard, or the lease is lost
            with contextlib.suppress(Unreachable):
                await self._client.ask_any(f"/v1/leases/{episode.id}/result", bool, Settle(self._client.name, result))
                return
            await asyncio.sleep(0.5)

    async def _renew(self, seconds: float) -> NoReturn:
        """Ends the agents whose leases are lost, since their episodes are being run again."""
        renewed = time.monotonic()
        while True:
            await asyncio.sleep(seconds / 5)
            renew = Renew(self._client.name, held := list(self._running))
            try:
                lost = (await self._client.ask_any("/v1/leases/renew", list, renew, seconds / 3))[1] if held else []
                renewed = time.monotonic()
            except Unreachable:
                lost = held if time.monotonic() > renewed + seconds else []
            for task in filter(None, map(self._running.get, lost)):
                if not task.cancelling():
                    task.cancel()


@contextlib.asynccontextmanager
async def _set_up(work: Work, settings: AgentSettings, urls: list[str]) -> AsyncIterator[tuple[Player, Scorer]]:
    try:
        command, scorer = Command(settings), Scorer(settings)
    except InputError as error:
        advice = "A worker needs the agent's folder: name it with --directory."
        if ".venv" in str(error):
            advice = "Environments are not shipped to workers. Install one on each, and name it by its absolute path."
        raise InputError(f"{error} {advice}") from None
    scorer.several, ours = work.several_rewards, _sources(command, scorer)
    if differing := [name for name, theirs in work.sources.items() if ours.get(name) != theirs]:
        raise InputError(f"In {settings.directory}, {differing[0]} differs from the trainer's. Copy that one here.")
    moved = _mover(work, settings.directory)
    secrets, guarded = ([Path(moved(path)) for path in paths] for paths in (work.secrets, work.watched))
    with tempfile.TemporaryDirectory(prefix="lightning-worker-", ignore_cleanup_errors=True) as scratch:
        agent = Agent(settings, command, urls, Path(scratch), secrets + list(map(Path, work.secrets)))
        player = Player(settings, agent, TaskCommands(settings), Watch(guarded), work.scores_crashes)
        with contextlib.closing(player):
            await agent.check([])
            async with scorer.started():
                yield player, scorer


async def work(urls: list[str], key: str, concurrency: int, directory: Path | None, python: str | None) -> NoReturn:
    connector = aiohttp.TCPConnector(limit=0, force_close=True)  # so that no request meets a stale connection
    async with aiohttp.ClientSession(connector=connector, headers={"x-api-key": key}) as session:
        worker = Worker(Client(session, urls), concurrency)
        wanted = (await worker.lease("", 0))[1].work
        while wanted and wanted.version == VERSION:
            async with _set_up(wanted, _settings_here(wanted, directory, python), urls) as parts:
                wanted = await worker.serve(wanted, *parts)
    raise InputError(f"The run has lightning-rl {wanted and wanted.version}. Install the same on this worker.")
