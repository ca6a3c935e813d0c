"""Which episodes have calls under way, and how long each has waited for the model."""

import asyncio
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from lightning_rl.gateway.replay import Replay
from lightning_rl.records import Episode, Json, Phase
from lightning_rl.store import Store


@dataclass
class _Entry:
    """One episode's calls at this gateway."""

    episode: Episode
    handlers: set[asyncio.Task[Any] | None] = field(default_factory=set)
    calls_begun: int = 0
    guided_replies: int = 0  # given so far
    waited: float = 0.0
    since: float = 0.0  # when `waiting` last changed
    replay: Replay | None = None
    waiting: int = 0  # calls under way, but for those that wait for the agent to read

    def count_waiting(self, change: int) -> None:
        now = time.monotonic()
        self.waited += now - self.since if self.waiting else 0
        self.since, self.waiting = now, self.waiting + change


class Activity:
    """What only this process knows of episodes. By its `id` a worker can tell that it was started again since."""

    def __init__(self) -> None:
        self.id = secrets.token_hex(8)
        self._entries: dict[str, _Entry] = {}
        self._lost: dict[str, float] = {}  # episodes that met an outage here, and when

    def episode(self, episode_id: str) -> Episode | None:
        """An episode with a call under way, which the store may not have yet."""
        entry = self._entries.get(episode_id)
        return entry.episode if entry and entry.handlers else None

    def calls(self, episode_id: str) -> int:
        entry = self._entries.get(episode_id)
        return len(entry.handlers) if entry else 0

    def waited(self, episode_id: str) -> float:
        """Seconds during which at least one of the episode's calls waited for the model."""
        if (entry := self._entries.get(episode_id)) is None:
            return 0.0
        return entry.waited + (time.monotonic() - entry.since if entry.waiting else 0)

    def live(self) -> list[str]:
        """The episodes of `serve` that have a call under way."""
        return [name for name, entry in self._entries.items() if entry.episode.phase == Phase.LIVE]

    def forget_quiet(self, seconds: float) -> None:
        """Episodes that were broken off are never closed."""
        old = time.monotonic() - seconds
        self._entries = {name: entry for name, entry in self._entries.items() if entry.handlers or entry.since > old}
        self._lost = {name: moment for name, moment in self._lost.items() if moment > old or name in self._entries}

    @contextmanager
    def call(self, episode: Episode) -> Iterator[int]:
        """Gives the call's number in the order of arrival."""
        entry = self._entries.setdefault(episode.id, _Entry(episode))
        entry.count_waiting(+1)
        entry.handlers.add(handler := asyncio.current_task())
        entry.calls_begun = max(entry.calls_begun, episode.turns) + 1  # another gateway may have answered some
        try:
            yield entry.calls_begun - 1
        finally:
            entry.handlers.remove(handler)
            entry.count_waiting(-1)
            if not entry.handlers and episode.phase == Phase.LIVE:
                self._entries.pop(episode.id, None)

    @contextmanager
    def waiting_for_agent(self, episode_id: str) -> Iterator[None]:
        """Within one of its calls, time that is the agent's own."""
        entry = self._entries.get(episode_id)
        if entry:
            entry.count_waiting(-1)
        try:
            yield
        finally:
            if entry:
                entry.count_waiting(+1)

    def replay(self, episode: Episode, store: Store) -> Replay | None:
        """For a branch with a call under way, what is left of its parent's record."""
        entry = self._entries.get(episode.id)
        if entry and episode.parent_id and not entry.replay and (parent := store.episode(episode.parent_id)):
            entry.replay = Replay(store.with_details(parent, {}), episode.branch_point or 0)
        return entry.replay if entry else None

    def next_guided_reply(self, episode: Episode) -> Json | None:
        """For an episode with a call under way. None once its guidance has been used up."""
        entry, replies = self._entries[episode.id], episode.guidance.replies if episode.guidance else []
        entry.guided_replies += 1
        return replies[entry.guided_replies - 1] if entry.guided_replies <= len(replies) else None

    def note_lost_call(self, episode_id: str) -> None:
        """The store failed, so it cannot itself say that the episode met an outage."""
        self._lost[episode_id] = time.monotonic()

    async def close(self, episode_id: str) -> bool:
        """Forgets an episode whose agent is gone, after the calls that it left. Returns whether all were recorded."""
        entry = self._entries.pop(episode_id, None)
        if entry and (handlers := [handler for handler in entry.handlers if handler]):
            for handler in handlers:
                handler.cancel()
            await asyncio.wait(handlers)
        return self._lost.pop(episode_id, None) is None
