"""Commits together the writes that requests have made in one turn of the event loop.

It works on the loop itself: a thread would trade the interpreter's lock with the loop at every statement, which costs
more than the statements. So it never waits inside the database for another writer, but tries again a moment later.
"""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from lightning_rl.store import Store, StoreError
from lightning_rl.store.connection import LOCK_SECONDS, Busy

T = TypeVar("T")
_Job = tuple[Callable[[Store], Any], asyncio.Future[Any]]


class Writer:
    """A gateway's way to write to the store without holding up its event loop."""

    def __init__(self, run_dir: Path) -> None:
        self._store = Store(run_dir)
        self._store.db.never_wait()
        self._loop = asyncio.get_running_loop()
        self._jobs: list[_Job] = []

    def write(self, action: Callable[[Store], T]) -> asyncio.Future[T]:
        """Done once the action is committed. Actions run in order, and run even if the caller stops waiting."""
        future: asyncio.Future[T] = self._loop.create_future()
        if not self._jobs:
            self._loop.call_soon(self._flush, self._loop.time() + LOCK_SECONDS)
        self._jobs.append((action, future))
        return future

    def _flush(self, deadline: float) -> None:
        """A faulty action fails alone. A failing store fails them all."""
        while self._jobs:
            results: list[Any] = []
            try:
                with self._store.transaction():
                    for action, _ in self._jobs:
                        results.append(action(self._store))
            except StoreError as error:
                if isinstance(error, Busy) and self._loop.time() < deadline:
                    self._loop.call_later(0.002, self._flush, deadline)
                    return
                results = [error] * len(self._jobs)
            except Exception as error:
                _settle(self._jobs.pop(min(len(results), len(self._jobs) - 1)), error)
                continue
            jobs, self._jobs = self._jobs, []
            for job, result in zip(jobs, results, strict=True):
                _settle(job, result)


def _settle(job: _Job, result: Any) -> None:
    if not (future := job[1]).cancelled():
        (future.set_exception if isinstance(result, Exception) else future.set_result)(result)
