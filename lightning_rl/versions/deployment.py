"""Carries out a chooser's choice: at the engine, and on the disk."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from lightning_rl.engines.engine import Engine
from lightning_rl.errors import InputError, RunError
from lightning_rl.store import Store
from lightning_rl.versions import releases
from lightning_rl.versions.catalogue import Versions
from lightning_rl.versions.chooser import Choice


class Deployment:
    """Alone loads and unloads versions while a run goes on."""

    def __init__(
        self, engine: Engine, store: Store, versions: Versions, keep: int, in_use: Callable[[], set[int]]
    ) -> None:
        """The latest `keep` versions stay on disk. `in_use` gives those that episodes under way still need."""
        self._engine, self._store, self._versions, self._keep, self._in_use = engine, store, versions, keep, in_use
        self._held: set[int] = set()
        self._one_at_a_time = asyncio.Lock()

    async def follow(self, choose: Callable[[], Choice]) -> None:
        """Returns once new episodes get the chosen versions."""
        async with self._one_at_a_time:
            (served, _, on_trial), serving = choose(), self._store.state.serving
            if (served, on_trial) != (serving.version, serving.candidate):
                if on_trial is not None:
                    try:
                        await self._engine.load(self._versions.get(on_trial))
                    except (InputError, RunError) as error:
                        return releases.pass_over(self._store, on_trial, f"it cannot be loaded. {error}", abandon=False)
                await self._engine.publish(self._versions.get(served), on_trial)
            if self._engine.loaded - {served, on_trial}:
                await self._engine.retire(self._in_use() | self._held)

    @asynccontextmanager
    async def holding(self, version: int) -> AsyncIterator[None]:
        """Keeps a version loaded for episodes that name it, whether or not it is in service."""
        self._held.add(version)
        try:
            await self._engine.load(self._versions.get(version))
            yield
        finally:
            self._held.discard(version)

    async def prune(self) -> None:
        """Removes versions from the disk, but not the latest few, the best, those loaded or those in good standing."""
        state = self._store.state
        latest, release, best = state.latest_version, state.release, state.best_version
        recent = range(max(0, latest - self._keep + 1), latest)
        kept = {*self._engine.loaded, *recent, best["policy_version"] if best else 0}
        resumable = {latest, *release.promoted, release.head or 0, release.candidate or 0}
        folders = ({self._versions.recorded(each).checkpoint for each in numbers} for numbers in (kept, resumable))
        await asyncio.to_thread(self._versions.prune, latest, *folders)
