"""Commits the writes of many requests together, off the event loop."""

import asyncio
import queue
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from lightning_rl.store import Store, StoreError

T = TypeVar("T")
_Job = tuple[Callable[[Store], Any], asyncio.Future[Any]]


class Writer:
    def __init__(self, run_dir: Path) -> None:
        self._store = Store(run_dir)
        self._loop = asyncio.get_running_loop()
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    def write(self, action: Callable[[Store], T]) -> asyncio.Future[T]:
        """Done once the action is committed. Actions run in order, and run even if the caller stops waiting."""
        future: asyncio.Future[T] = self._loop.create_future()
        self._jobs.put((action, future))
        return future

    def _work(self) -> None:
        while True:
            jobs = [self._jobs.get()]
            while not self._jobs.empty():
                jobs.append(self._jobs.get())
            try:
                with self._store.transaction():
                    results = [self._attempt(action) for action, _ in jobs]
            except Exception as error:
                results = [error] * len(jobs)
            self._loop.call_soon_threadsafe(_settle, jobs, results)

    def _attempt(self, action: Callable[[Store], Any]) -> Any:
        """A faulty action fails alone. A failing store fails them all."""
        try:
            with self._store.transaction():
                return action(self._store)
        except StoreError:
            raise
        except Exception as error:
            return error


def _settle(jobs: list[_Job], results: list[Any]) -> None:
    for (_, future), result in zip(jobs, results, strict=True):
        if future.cancelled():
            continue
        if isinstance(result, Exception):
            future.set_exception(result)
        else:
            future.set_result(result)
