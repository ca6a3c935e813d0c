"""Running coroutines so that none is left behind, errors arrive unwrapped, and signals stop them in order."""

import asyncio
import contextlib
import os
import resource
import signal
import sys
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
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


async def for_each(items: Sequence[T], job: Callable[[T], Awaitable[Any]], at_once: int) -> None:
    """Does the job for every item, in order, with a limited number under way."""
    remaining = iter(items)

    async def work() -> None:
        for item in remaining:
            await job(item)

    await gather_all(work() for _ in range(min(len(items), at_once)))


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


def allow_many_files() -> None:
    """Each episode takes three descriptors and each call two, and shells often allow 1,024. Children inherit it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 65536 if hard < 0 else min(hard, 65536)), hard))


def interruptible(job: Coroutine[Any, Any, Any], parting: str = "") -> Any:
    """The job's result. SIGINT, SIGTERM and SIGHUP stop it in good order, and raise KeyboardInterrupt."""
    allow_many_files()

    async def main() -> Any:
        task = asyncio.ensure_future(job)

        def stop() -> None:
            if task.cancelling():
                os._exit(130)  # asked twice; the keepers end every child when we are gone
            task.cancel()

        hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # nohup ignores it
        for number in (signal.SIGINT, signal.SIGTERM, *hangup):
            asyncio.get_running_loop().add_signal_handler(number, stop)
        return await task

    try:
        return asyncio.run(main())
    except asyncio.CancelledError:
        print(f"Stopped. {parting}".strip(), file=sys.stderr)
        raise KeyboardInterrupt from None
