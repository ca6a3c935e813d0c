"""A node: it starts engines and ranks for one run at a time, and keeps copies of the files that they read.

Its engines listen on loopback, and are reached through it. So every route of theirs needs a key, as vLLM's own do not.
"""

import asyncio
import os
import secrets
import shutil
import tempfile
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler

from lightning_rl.engines import launch, template
from lightning_rl.engines.hosts import EngineJob, ThisMachine
from lightning_rl.engines.nodes.messages import HEARTBEAT_SECONDS, VERSION, Ended, RanksJob, Welcome
from lightning_rl.errors import InputError, RunError
from lightning_rl.system.concurrency import cancel_all
from lightning_rl.system.logs import log
from lightning_rl.system.machine import SHARED_MEMORY
from lightning_rl.system.processes import Child, Children
from lightning_rl.system.service import decode, encode
from lightning_rl.system.torchrun import COPIES_VARIABLE
from lightning_rl.system.web_server import has_key

HANDOVER_SECONDS = 10
"""For which a run waits while the one before it is cleared away."""


@dataclass
class Lease:
    """What the node holds for the run that has it."""

    socket: web.WebSocketResponse
    folder: Path
    children: Children
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    processes: dict[str, tuple[Child, asyncio.Task[None]]] = field(default_factory=dict)  # each with its reporter
    engines: dict[str, tuple[str, str]] = field(default_factory=dict)  # the URL and key of each


class NodeServer:
    """`folder` holds the logs, and the copies of a run's files while it lasts."""

    def __init__(self, folder: Path, key: str, session: aiohttp.ClientSession) -> None:
        self._folder, self._key, self._session = folder, key, session
        self._lease: Lease | None = None
        self._taken = asyncio.Lock()

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard])
        app.router.add_get("/run", self.hold)
        app.router.add_put("/runs/{lease}/files", self.put_file)
        app.router.add_delete("/runs/{lease}/files", self.delete_folder)
        app.router.add_post("/runs/{lease}/engines", self.start_engine)
        app.router.add_post("/runs/{lease}/ranks", self.start_ranks)
        app.router.add_delete("/runs/{lease}/processes", self.stop_process)
        app.router.add_route("*", "/runs/{lease}/engines/{engine}/{route:.*}", self.pass_to_engine)
        app.on_shutdown.append(self._let_go)
        return app

    async def _let_go(self, _: web.Application) -> None:
        if self._lease:
            await self._lease.socket.close()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if "engine" not in request.match_info and not has_key(request, self._key):  # an engine has its own key
            raise web.HTTPUnauthorized
        try:
            return await handler(request)
        except InputError as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        except (RunError, OSError) as error:
            raise web.HTTPInternalServerError(text=str(error)) from None

    def _lease_of(self, request: web.Request) -> Lease:
        if not self._lease or self._lease.id != request.match_info["lease"]:
            gone = web.HTTPBadGateway if "engine" in request.match_info else web.HTTPNotFound
            raise gone(text="It no longer works for this run.")
        return self._lease

    async def hold(self, request: web.Request) -> web.WebSocketResponse:
        await (socket := web.WebSocketResponse(heartbeat=HEARTBEAT_SECONDS)).prepare(request)
        if request.query.get("version") != VERSION:
            await socket.send_str(f"It has lightning-rl {VERSION}. Install the run's own release there.")
            return socket
        try:
            async with asyncio.timeout(HANDOVER_SECONDS):
                await self._taken.acquire()
        except TimeoutError:
            await socket.send_str("Another run is using it: wait for that one to end.")
            return socket
        await asyncio.shield(self._work_for(request, socket))  # a lost connection cancels the handler
        return socket

    async def _work_for(self, request: web.Request, socket: web.WebSocketResponse) -> None:
        async with AsyncExitStack() as stack:
            stack.callback(self._taken.release)
            stack.callback(log.info, "That run has gone. Waiting for the next.")
            stack.callback(shutil.rmtree, folder := self._folder / "copies", ignore_errors=True)
            shutil.rmtree(folder, ignore_errors=True)
            if SHARED_MEMORY.is_dir():  # what the run keeps off its own disk stays off this one
                memory = stack.enter_context(tempfile.TemporaryDirectory(prefix="lightning-node-", dir=SHARED_MEMORY))
                (link := Path(f"{folder}{SHARED_MEMORY}")).parent.mkdir(parents=True)
                link.symlink_to(memory)
            self._lease = lease = Lease(socket, folder, Children(self._folder))
            stack.push_async_callback(lease.children.close)
            stack.push_async_callback(self._end_lease, lease)
            log.info(f"Working for the run at {request.remote}")
            has_vllm = bool(launch.find_program(request.query["vllm"]))
            address = request.get_extra_info("sockname")[0]
            with suppress(ConnectionError):
                await socket.send_bytes(
                    encode(Welcome(lease.id, str(folder), launch.gpus(), has_vllm, address, str(request.remote)))
                )
                async for _ in socket:
                    pass

    async def _end_lease(self, lease: Lease) -> None:
        self._lease = None
        await cancel_all(reporter for _, reporter in lease.processes.values())

    def _copy_of(self, request: web.Request) -> Path:
        return Path(self._lease_of(request).folder, os.path.normpath(f"/{request.query['path']}").lstrip("/"))

    async def put_file(self, request: web.Request) -> web.Response:
        (file := self._copy_of(request)).parent.mkdir(parents=True, exist_ok=True)
        file.unlink(missing_ok=True)  # a process may still have the old one mapped
        if (request.content_length or 0) > shutil.disk_usage(file.parent).free:
            is_memory = file.resolve().is_relative_to(SHARED_MEMORY.resolve())
            advice = "Raise its --shm-size, or --set learner.checkpoint_minutes=0." if is_memory else "Free its disk."
            raise RunError(f"There is no room for {file.resolve()}. {advice}")
        with file.open("wb") as out:
            async for block in request.content.iter_any():
                await asyncio.to_thread(out.write, block)
        return web.Response()

    async def delete_folder(self, request: web.Request) -> web.Response:
        await asyncio.to_thread(shutil.rmtree, self._copy_of(request), ignore_errors=True)
        return web.Response()

    async def start_engine(self, request: web.Request) -> web.Response:
        lease, job = self._lease_of(request), decode(await request.content.read(), EngineJob)
        await self._stop(lease, job.name)
        await asyncio.to_thread(template.model_file, str(job.settings.model), "config.json")  # it decides vLLM's flags
        child, url = await ThisMachine(lease.children, self._session).start_engine(job)
        lease.engines[job.name.replace(" ", "-")] = (url, job.key)
        return self._follow(lease, child)

    async def start_ranks(self, request: web.Request) -> web.Response:
        lease, job = self._lease_of(request), decode(await request.content.read(), RanksJob)
        await self._stop(lease, job.name)
        env = launch.gpu_environment(job.gpus) | {COPIES_VARIABLE: str(lease.folder)}
        return self._follow(lease, await lease.children.later_ranks(job.name, job.module, env, job.ranks, job.meeting))

    def _follow(self, lease: Lease, child: Child) -> web.Response:
        async def report_its_end() -> None:
            await asyncio.wait([child.process.exit])
            with suppress(ConnectionError):
                await lease.socket.send_bytes(encode(Ended(child.name, child.end, str(child.failure()))))

        log.info(f"Started the {child.name}. Its log is {child.log}")
        lease.processes[child.name] = (child, asyncio.create_task(report_its_end()))
        return web.Response()

    async def stop_process(self, request: web.Request) -> web.Response:
        await self._stop(self._lease_of(request), request.query["name"])
        return web.Response()

    async def _stop(self, lease: Lease, name: str) -> None:
        if found := lease.processes.pop(name, None):
            child, reporter = found
            await cancel_all([reporter])
            await child.process.stop()

    async def pass_to_engine(self, request: web.Request) -> web.StreamResponse:
        if not (engine := self._lease_of(request).engines.get(request.match_info["engine"].partition("~")[0])):
            raise web.HTTPBadGateway(text="There is no such engine.")
        url, key = engine
        if not has_key(request, key):
            raise web.HTTPUnauthorized
        headers = {name: request.headers[name] for name in ("Authorization", "Content-Type") if name in request.headers}
        target, body = f"{url}/{request.match_info['route']}", await request.content.read()
        try:
            reply = await self._session.request(
                request.method, target, params=request.query, data=body or None, headers=headers
            )
        except aiohttp.ClientError as error:
            raise web.HTTPBadGateway(text=f"The engine does not answer: {error}") from None
        async with reply:
            response = web.StreamResponse(status=reply.status, headers={"Content-Type": reply.content_type})
            await response.prepare(request)
            async for block in reply.content.iter_any():
                await response.write(block)
            return response
