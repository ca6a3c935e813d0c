"""Running coroutines together so that none is left behind, and errors arrive unwrapped."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


async def cancel_all(tasks: Iterable[asyncio.Future[Any]]) -> None:
    """Cancels the tasks, and waits until they have cleaned up."""
    tasks = list(tasks)
    for task in tasks:
        if not (isinstance(task, asyncio.Task) and task.cancelling()):  # a second request would break off its clean-up
            task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def gather_all(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """Like asyncio.gather, but when one job fails the others are ended before its error is raised."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        await cancel_all(tasks)
        raise


async def watched(job: Awaitable[T], watchers: Iterable[Awaitable[Any]]) -> T:
    """The job's result, unless one of the watchers, which run until then, raises first."""
    main = asyncio.ensure_future(job)
    pending: set[asyncio.Future[Any]] = {main, *map(asyncio.ensure_future, watchers)}
    everything = list(pending)
    try:
        while not main.done():
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in done - {main}:
                task.result()
        return main.result()
    finally:
        await cancel_all(everything)
