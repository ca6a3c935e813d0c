"""The machines that engines run on: how one is started there, and how a version's files get to it."""

import asyncio
import contextlib
from collections.abc import Awaitable
from pathlib import Path
from typing import Protocol, TypeVar

import aiohttp
import msgspec

from lightning_rl.config import EngineSettings
from lightning_rl.engines import launch
from lightning_rl.engines.client import EngineClient, EngineDown
from lightning_rl.errors import InputError
from lightning_rl.system.concurrency import watched
from lightning_rl.system.logs import log
from lightning_rl.system.processes import Child, Children, Supervised
from lightning_rl.system.torchrun import free_port

T = TypeVar("T")


class EmbeddedSpec(msgspec.Struct):
    """What the embedded engine's process is started with."""

    settings: EngineSettings
    template: str
    key: str
    served_name: str | None = None


class EngineJob(msgspec.Struct):
    """One engine to start."""

    name: str
    settings: EngineSettings
    placement: launch.Placement
    gpus: list[str]
    template_file: Path
    key: str
    served_name: str | None = None  # the model's name in the run, if this host has it under another


class Host(Protocol):
    """`ThisMachine`, or a `Node`."""

    async def start_engine(self, job: EngineJob) -> tuple[Supervised, str]:
        """Its process and its URL, once it answers."""

    async def share(self, path: Path) -> str:
        """Where processes on the host can read this file or folder of ours."""

    async def forget(self, path: Path) -> None:
        """Frees whatever `share` took."""

    async def while_reachable(self, job: Awaitable[T]) -> T:
        """Raises EngineDown as soon as the host is lost."""


class ThisMachine:
    """It also stands for the user's own servers, which see our files through storage that they share."""

    def __init__(self, children: Children, session: aiohttp.ClientSession, adapter_dir: str | None = None) -> None:
        self._children, self._session, self._adapter_dir = children, session, adapter_dir

    async def start_engine(self, job: EngineJob) -> tuple[Child, str]:
        env = launch.gpu_environment(job.gpus)
        if job.placement.kind == "embedded":
            spec = EmbeddedSpec(job.settings, job.template_file.read_text(), job.key, job.served_name)
            service = await self._children.service(job.name, "lightning_rl.engines.embedded.server", spec, env)
            return service, await service.receive(str)
        port = free_port()
        command = launch.vllm_command(job.settings, job.placement, job.template_file, port, job.served_name)
        env |= launch.vllm_environment(job.settings, job.key, job.placement.takes_turns)
        child, url = await self._children.program(job.name, command, env), f"http://127.0.0.1:{port}"
        log.info(f"Starting vLLM, which can take minutes. Its log is {child.log}")
        await watched(_wait_for_answer(EngineClient(self._session, url, job.key)), [child.watch()])
        return child, url

    async def share(self, path: Path) -> str:
        if not self._adapter_dir:
            return str(path)
        ours, theirs = self._adapter_dir.split("=", 1)
        local, shared = path.resolve(), Path(ours).resolve()
        if not local.is_relative_to(shared):
            raise InputError(f"--adapter-dir maps {ours}, but a version is saved in {path}, which is not inside it.")
        return str(Path(theirs, local.relative_to(shared)))

    async def forget(self, path: Path) -> None:
        """No copy was made."""

    async def while_reachable(self, job: Awaitable[T]) -> T:
        return await job


async def _wait_for_answer(client: EngineClient) -> None:
    while True:
        with contextlib.suppress(EngineDown):
            await client.models()
            return
        await asyncio.sleep(0.5)
