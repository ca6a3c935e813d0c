"""The part of the loop that answers: where does one episode run?"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import NoReturn, Protocol

import msgspec

from lightning_rl.episodes.play import Link, Played, Player
from lightning_rl.records import Episode, Result, Status, Task
from lightning_rl.store import Store, StoreError, leases
from lightning_rl.system import keys

POLL_SECONDS, UNATTENDED_SECONDS = 0.03, 60


class Environment(Protocol):
    """Runs the agent once, against a gateway. The `Runner` above it owns groups, retries and the stored result.

    `Local` starts it on this machine, and `Leased` has a worker do so. Both end in a `Player`, which builds the
    task's own `TaskEnvironment` in a sandbox. So a new kind of task, or of sandbox, works on workers too.
    """

    def play(self, task: Task, episode: Episode) -> AbstractAsyncContextManager[Played]:
        """Stores the new episode with its key's digest, has its agent run, and ends its calls at the gateway.

        The runner scores it inside the block, for which its working folder lasts.
        Rewards that only the environment can give go in `result.rewards`.
        """


@dataclass
class Local:
    """Each episode is a process on this machine."""

    store: Store
    player: Player
    choose_gateway: Callable[[], Link]

    def play(self, task: Task, episode: Episode) -> AbstractAsyncContextManager[Played]:
        key = keys.episode_key(episode.id)
        episode.key_hash = keys.digest(key)
        self.store.add_episode(episode)
        return self.player.play(task, episode, key, self.choose_gateway())


class Leased:
    """Workers take episodes from a queue. The first result counts, and a lost lease is an outage."""

    def __init__(self, store: Store, seconds: float, abandon: Callable[[str], Awaitable[None]]) -> None:
        """`abandon` ends the calls that a lost worker's agent has left at the gateways."""
        self._store, self._seconds, self._abandon = store, seconds, abandon
        self._waiting: dict[str, asyncio.Future[Result]] = {}
        self._offers: list[tuple[Episode, Task]] = []
        self._finished: list[str] = []
        self._heard: dict[str, tuple[int, float]] = {}  # each lease's count, and when that last changed

    @asynccontextmanager
    async def play(self, task: Task, episode: Episode) -> AsyncIterator[Played]:
        self._offers.append((episode, task))
        self._waiting[episode.id] = waiting = asyncio.get_running_loop().create_future()
        try:
            result = await waiting
        finally:
            del self._waiting[episode.id]
            self._finished.append(episode.id)
        if result.status == Status.OUTAGE:
            await self._abandon(episode.id)
        yield Played(self._store.reread(episode, {}), result)

    async def watch(self, warn: Callable[[], None]) -> NoReturn:
        """Offers episodes and collects results, many to a transaction. `warn` is called while no worker takes any."""
        while True:
            try:
                await self._exchange(warn)
            except StoreError as error:  # as with `Local`, it fails the episodes, and their caller decides
                for waiting in self._waiting.values():
                    if not waiting.done():
                        waiting.set_exception(error)
                await asyncio.sleep(1)

    async def _exchange(self, warn: Callable[[], None]) -> NoReturn:
        checked = attended = time.monotonic()
        while True:
            await asyncio.sleep(POLL_SECONDS)
            self._write()
            if not self._waiting:
                attended = time.monotonic()
                continue
            for episode_id, result in leases.results(self._store).items():
                self._settle(episode_id, msgspec.json.decode(result, type=Result))
                attended = time.monotonic()
            if (now := time.monotonic()) > checked + self._seconds / 8:
                self._expire(checked := now)
                attended = now if self._heard else attended
                if now > attended + UNATTENDED_SECONDS:
                    warn()

    def _write(self) -> None:
        if self._offers or self._finished:
            with self._store.transaction():
                for episode, task in self._offers:
                    if episode.id in self._waiting:
                        self._store.add_episode(episode)
                        leases.offer(self._store, episode.id, msgspec.json.encode(task))
                leases.withdraw(self._store, self._finished)
            self._offers, self._finished = [], []

    def _expire(self, now: float) -> None:
        before, self._heard = self._heard, {}
        for episode_id, (holder, count) in leases.beats(self._store).items():
            known, since = before.get(episode_id, (None, now))
            self._heard[episode_id] = (count, since if count == known else now)
            if count == known and now > since + self._seconds:
                self._settle(episode_id, Result(status=Status.OUTAGE, error=f"its worker, {holder}, was lost"))

    def _settle(self, episode_id: str, result: Result) -> None:
        if (waiting := self._waiting.get(episode_id)) and not waiting.done():
            waiting.set_result(result)
