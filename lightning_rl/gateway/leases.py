"""The routes by which workers take episodes, keep them, and give their results."""

import asyncio
import contextlib
from typing import Annotated, TypeVar

import msgspec
from aiohttp import web

from lightning_rl.gateway.bodies import Bodies
from lightning_rl.gateway.errors import ApiError
from lightning_rl.records import Episode, Result
from lightning_rl.store import Store, leases
from lightning_rl.store.state import Work
from lightning_rl.store.writer import Writer

T = TypeVar("T")
WorkerName = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
WAIT_SECONDS, POLL_SECONDS = 5, 0.03


class Take(msgspec.Struct):
    """Asks for episodes. Workers of every release begin with it, and read the `work` in its answer."""

    worker: WorkerName
    work: str  # the name of the work that it is set up for
    count: Annotated[int, msgspec.Meta(ge=0, le=1000)]


class Taken(msgspec.Struct):
    """The episodes, each with its task and its key. A worker that is set up for other work gets the run's instead."""

    process: str = ""
    episodes: list[tuple[Episode, msgspec.Raw, str]] = []
    work: Work | None = None


class Renew(msgspec.Struct):
    """Keeps the leases of these episodes. The answer lists those that are lost."""

    worker: WorkerName
    episodes: list[str]


class Settle(msgspec.Struct):
    """Gives an episode's result. The answer is whether it counts."""

    worker: WorkerName
    result: Result


def struct_response(body: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), content_type="application/json")


class Leases:
    """Stands between workers and the store's queue of episodes."""

    def __init__(self, store: Store, writer: Writer, bodies: Bodies, process_id: str) -> None:
        self._store, self._writer, self._bodies, self._process_id = store, writer, bodies, process_id
        self._turn = asyncio.Lock()  # waiting workers are served in turn, and only the first asks the store

    async def _read(self, request: web.Request, kind: type[T]) -> T:
        try:
            return msgspec.convert(await self._bodies.json(request), kind)
        except msgspec.ValidationError as error:
            raise ApiError(400, f"This is not a worker's request: {error}. Is it of another version?") from None

    async def take(self, request: web.Request) -> web.Response:
        """Waits a while for episodes."""
        asked, taken = await self._read(request, Take), []
        if not (work := self._store.state.work):
            raise ApiError(409, 'The run has no work for workers yet. It needs runner.backend = "workers".')
        if work.name != asked.work:
            return struct_response(Taken(work=work))

        def take(store: Store) -> list[tuple[Episode, bytes, str]]:
            return leases.take(store, asked.worker, asked.count) if store.state.work == work else []

        # Shorter than a lease, or a lost worker's last request could take its own episodes again.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(WAIT_SECONDS, work.lease_seconds / 2)) as patience, self._turn:
                while not leases.any_offered(self._store):
                    await asyncio.sleep(POLL_SECONDS)
                patience.reschedule(None)
                taken = await self._writer.write(take)
        return struct_response(Taken(self._process_id, [(each, msgspec.Raw(job), key) for each, job, key in taken]))

    async def renew(self, request: web.Request) -> web.Response:
        asked = await self._read(request, Renew)
        return struct_response(await self._writer.write(lambda s: leases.renew(s, asked.worker, asked.episodes)))

    async def settle(self, request: web.Request) -> web.Response:
        asked, episode_id = await self._read(request, Settle), request.match_info["id"]
        result = msgspec.json.encode(asked.result)
        return struct_response(await self._writer.write(lambda s: leases.settle(s, episode_id, asked.worker, result)))
