"""A run's side of a node: takes it, copies files to it, and starts processes there."""

import asyncio
import secrets
from collections.abc import Awaitable
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import aiohttp
from msgspec.structs import replace

from lightning_rl.config import EngineSettings
from lightning_rl.engines.client import EngineDown
from lightning_rl.engines.hosts import EngineJob
from lightning_rl.engines.launch import Machine, Placement
from lightning_rl.engines.nodes.messages import HEARTBEAT_SECONDS, VERSION, Ended, RanksJob, Welcome
from lightning_rl.errors import InputError, RunError
from lightning_rl.system.concurrency import cancel_all, gather_all, watched
from lightning_rl.system.keys import KEY_VARIABLE, key_in_environment
from lightning_rl.system.logs import log
from lightning_rl.system.service import decode, encode

T = TypeVar("T")
_NEVER_READ = (".bin", ".pt", ".pth", ".gguf", ".onnx")
"""A model's folder often holds its weights again in these formats."""


class NodeLost(EngineDown):
    """The node does not answer, so whatever ran there is gone."""


class RemoteChild:
    """A process on a node. It has the methods of `Supervised`."""

    def __init__(self, node: "Node", name: str) -> None:
        self._node, self._name_there = node, name
        self.name, self.log = f"{name} on {node.url}", "its log on that node"
        self.ending: asyncio.Future[tuple[str, RunError]] = asyncio.get_running_loop().create_future()

    @property
    def has_ended(self) -> bool:
        return self.ending.done()

    @property
    def end(self) -> str:
        return self.ending.result()[0]

    def failure(self) -> RunError:
        return self.ending.result()[1]

    def note_end(self, how: str, failure: RunError) -> None:
        if not self.has_ended:
            self.ending.set_result((how, failure))

    async def stop_as_hung(self, sign: str) -> None:
        self.note_end(sign, RunError(f"The {self.name} {sign}."))
        with suppress(NodeLost):
            await self._node.request("DELETE", "processes", params={"name": self._name_there})

    async def watch(self) -> NoReturn:
        await asyncio.wait([self.ending])
        raise self.failure()


class Node:
    """The run holds it through one connection. When that ends, so do the run's processes and files there."""

    welcome: Welcome

    def __init__(self, url: str, key: str, vllm_command: str, session: aiohttp.ClientSession) -> None:
        self.url, self._vllm_command, self._session = url, vllm_command, session
        self._headers = {"Authorization": f"Bearer {key}"}
        self._listening: asyncio.Task[None] | None = None
        self._children: dict[str, RemoteChild] = {}
        self._copied: dict[Path, tuple[int, int]] = {}  # the size and time that each file had
        self._taking, self._copying = asyncio.Lock(), asyncio.Lock()

    @property
    def machine(self) -> Machine:
        return Machine(list(self.welcome.gpus), self.welcome.has_vllm)

    async def take(self) -> None:
        """Does nothing while the run holds it."""
        async with self._taking:
            if self._listening and not self._listening.done():
                return
            query = {"version": VERSION, "vllm": self._vllm_command}
            try:
                socket = await self._session.ws_connect(
                    f"{self.url}/run", params=query, headers=self._headers, heartbeat=HEARTBEAT_SECONDS
                )
                first = await socket.receive(timeout=HEARTBEAT_SECONDS)
            except aiohttp.WSServerHandshakeError as error:
                advice = f"Give it the same {KEY_VARIABLE}." if error.status == 401 else "Is it `lightning-rl node`?"
                raise InputError(f"The node at {self.url} answered {error.status}. {advice}") from None
            except (aiohttp.ClientError, TimeoutError) as error:
                raise self._lost(error) from None
            if first.type != aiohttp.WSMsgType.BINARY:
                await socket.close()
                reason = first.data if first.type == aiohttp.WSMsgType.TEXT else "It closed the connection."
                raise NodeLost(f"The node at {self.url} cannot be used. {reason}")
            self.welcome, self._copied = decode(first.data, Welcome), {}
            self._listening = asyncio.create_task(self._listen(socket))

    async def _listen(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        async with socket:
            async for message in socket:
                if message.type == aiohttp.WSMsgType.BINARY:
                    ended = decode(message.data, Ended)
                    if child := self._children.get(ended.name):
                        child.note_end(ended.how, RunError(f"On the node at {self.url}: {ended.failure}"))
            for child in self._children.values():
                child.note_end("was lost with its node", self._lost())

    def _lost(self, cause: Exception | None = None) -> NodeLost:
        return NodeLost(f"The node at {self.url} does not answer{f' ({cause})' if str(cause or '') else ''}.")

    async def close(self) -> None:
        await cancel_all([self._listening] if self._listening else [])

    async def while_reachable(self, job: Awaitable[T]) -> T:
        async def until_lost() -> NoReturn:
            if self._listening:
                await asyncio.wait([self._listening])
            raise self._lost()

        return await watched(job, [until_lost()])

    async def request(self, method: str, route: str, **options: Any) -> None:
        async def exchange() -> None:
            url, patient = f"{self.url}/runs/{self.welcome.lease}/{route}", aiohttp.ClientTimeout(sock_connect=10)
            async with self._session.request(method, url, headers=self._headers, timeout=patient, **options) as reply:
                if reply.status != 200:
                    kind = {400: InputError, 404: NodeLost}.get(reply.status, RunError)
                    raise kind(f"On the node at {self.url}: {await reply.text()}")

        try:
            await self.while_reachable(exchange())
        except aiohttp.ClientError as error:
            raise self._lost(error) from None

    async def share(self, path: Path) -> str:
        path = path.absolute()
        async with self._copying:
            for file in _files(path):
                if self._copied.get(file) != (state := (file.stat().st_size, file.stat().st_mtime_ns)):
                    with file.open("rb") as content:
                        await self.request("PUT", "files", params={"path": str(file)}, data=content)
                    self._copied[file] = state
        return f"{self.welcome.folder}{path}"

    async def forget(self, path: Path) -> None:
        path = path.absolute()
        async with self._copying:
            if copies := [file for file in self._copied if file.is_relative_to(path)]:
                self._copied = {file: state for file, state in self._copied.items() if file not in copies}
                await self.request("DELETE", "files", params={"path": str(path)})

    async def share_model(self, model: str) -> str:
        """The node gets a hub's model for itself."""
        if not Path(model).is_dir():
            return model
        log.info(f"Copying {model} to {self.url}")
        return await self.share(Path(model))

    async def start_engine(self, job: EngineJob) -> tuple[RemoteChild, str]:
        await self.take()
        settings = job.settings.model_copy(update={"model": await self.share_model(str(job.settings.model))})
        template = Path(await self.share(job.template_file))
        placement = Placement(job.placement.kind, [job.gpus], [])  # there it has its GPUs to itself
        there = replace(
            job, settings=settings, placement=placement, template_file=template, served_name=job.settings.model
        )
        child = await self._start("engines", job.name, there)
        # Each start has a URL of its own, or gateways would hold the silence of the one before against it.
        name = f"{job.name.replace(' ', '-')}~{secrets.token_hex(4)}"
        return child, f"{self.url}/runs/{self.welcome.lease}/engines/{name}"

    async def start_ranks(self, job: RanksJob) -> RemoteChild:
        return await self._start("ranks", job.name, job)

    async def _start(self, route: str, name: str, job: object) -> RemoteChild:
        self._children[name] = child = RemoteChild(self, name)
        await self.request("POST", route, data=encode(job))
        return child


async def taken_nodes(settings: EngineSettings, session: aiohttp.ClientSession, stack: AsyncExitStack) -> list[Node]:
    """Those that --nodes names, held until the stack closes."""
    key = key_in_environment()
    if settings.nodes and not key:
        raise InputError(f"Nodes need a key. Set {KEY_VARIABLE} to the one that they were started with.")
    nodes = [Node(url, key, settings.vllm.command, session) for url in settings.nodes]
    for node in nodes:
        stack.push_async_callback(node.close)
    try:
        await gather_all(node.take() for node in nodes)
    except NodeLost as error:
        raise RunError(
            f"{error} It needs an idle `lightning-rl node`. To go without it: --set 'nodes=[...]'."
        ) from None
    return nodes


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.exists() else []
    found = (file for file in sorted(path.rglob("*")) if file.is_file() and file.suffix not in _NEVER_READ)
    return [file for file in found if not any(part.startswith(".") for part in file.relative_to(path).parts)]
