"""The routes by which workers take episodes, keep them, and give their results."""

import asyncio
import contextlib
import secrets
from typing import Annotated, Any

import msgspec
from aiohttp import web

from lightning_rl.gateway.activity import Activity
from lightning_rl.gateway.bodies import Bodies
from lightning_rl.gateway.errors import ApiError
from lightning_rl.records import Episode, Result
from lightning_rl.store import Store, leases
from lightning_rl.store.writer import Writer

WAIT_SECONDS, POLL_SECONDS = 5, 0.03


class _Request(msgspec.Struct):
    worker: Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
    work: str = ""  # the name of the settings that the worker is set up for
    count: Annotated[int, msgspec.Meta(ge=0, le=1000)] = 0
    episodes: list[str] = []
    result: Result | None = None


def _reply(**body: Any) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), content_type="application/json")


class Leases:
    def __init__(self, store: Store, writer: Writer, bodies: Bodies, activity: Activity) -> None:
        self._store, self._writer, self._bodies, self._activity = store, writer, bodies, activity
        self._id = secrets.token_hex(8)  # by which a worker can tell that the gateway was started again
        self._turn = asyncio.Lock()  # waiting workers are served in turn, and only the first asks the store

    async def _read(self, request: web.Request) -> _Request:
        try:
            return msgspec.convert(await self._bodies.json(request), _Request)
        except msgspec.ValidationError as error:
            raise ApiError(400, f"This is not a worker's request: {error}. Is it of another version?") from None

    async def take(self, request: web.Request, _: Episode | None) -> web.Response:
        """Waits a while for episodes. A worker that is not set up for the run's work is told that instead."""
        asked, taken = await self._read(request), []
        if not (work := self._store.state.work):
            raise ApiError(409, 'The run has no work for workers yet. It needs runner.backend = "workers".')
        if work.name != asked.work:
            return _reply(work=work)

        def take(store: Store) -> list[tuple[Episode, bytes, str]]:
            return leases.take(store, asked.worker, asked.count) if store.state.work == work else []

        # Shorter than a lease, or a lost worker's last request could take its own episodes again.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(WAIT_SECONDS, work.lease_seconds / 2)) as patience, self._turn:
                while not leases.any_offered(self._store):
                    await asyncio.sleep(POLL_SECONDS)
                patience.reschedule(None)
                taken = await self._writer.write(take)
        episodes = [{"episode": episode, "task": msgspec.Raw(job), "key": key} for episode, job, key in taken]
        return _reply(gateway=self._id, episodes=episodes)

    async def renew(self, request: web.Request, _: Episode | None) -> web.Response:
        asked = await self._read(request)
        return _reply(lost=await self._writer.write(lambda store: leases.renew(store, asked.worker, asked.episodes)))

    async def close(self, request: web.Request, _: Episode | None) -> web.Response:
        """The agent has ended. Gives the episode's record, for the worker to judge."""
        recorded = await self._activity.close(request.match_info["id"])
        episode = self._store.episode(request.match_info["id"])
        return _reply(gateway=self._id, recorded=recorded, episode=episode and self._store.with_details(episode, {}))

    async def settle(self, request: web.Request, _: Episode | None) -> web.Response:
        asked, episode_id = await self._read(request), request.match_info["id"]
        if asked.result is None:
            raise ApiError(400, "The request lacks a `result`.")
        result = msgspec.json.encode(asked.result)
        return _reply(counted=await self._writer.write(lambda s: leases.settle(s, episode_id, asked.worker, result)))
