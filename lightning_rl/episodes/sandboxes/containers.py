"""A task's own image, under Docker or Podman. An episode's stages share one container, which is restarted between them.

The container uses the network of a small second one, which has no way out but a relay to the gateway's Unix socket.
"""

import asyncio
import contextlib
import csv
import io
import os
import secrets
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from subprocess import PIPE

from lightning_rl.config import IsolationSettings
from lightning_rl.episodes.sandboxes import links, relay
from lightning_rl.episodes.sandboxes.room import (
    FIXED_PLACES,
    GATEWAY_PORT,
    WORKSPACE,
    Folders,
    Job,
    Limits,
    Room,
    SandboxFailed,
    Stage,
    Start,
)
from lightning_rl.episodes.sandboxes.view import View
from lightning_rl.records import TaskEnvironment
from lightning_rl.system.keys import digest, without_secrets
from lightning_rl.system.logs import log

RELAY_IMAGE = "docker.io/alpine/socat"
LABEL = "lightning-rl"


class Containers:
    """`engine` is `docker` or `podman`. The workspace is copied out only if something on this machine reads it."""

    def __init__(self, engine: str, settings: IsolationSettings, view: View, copies_out: bool) -> None:
        self.engine, self._settings, self.view, self.copies_out = engine, settings, view, copies_out
        self._builds: dict[str, asyncio.Task[str]] = {}

    def close(self) -> None:
        for build in self._builds.values():
            build.cancel()

    async def run(self, *arguments: object) -> str:
        process = await asyncio.create_subprocess_exec(
            self.engine, *map(str, arguments), stdout=PIPE, stderr=PIPE, env=without_secrets(os.environ)
        )
        try:
            stdout, stderr = await process.communicate()
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
        if process.returncode:
            raise SandboxFailed(
                f"`{self.engine} {arguments[0]}` says: {stderr.decode(errors='replace').strip()[-1000:]}"
            )
        return stdout.decode().strip()

    async def _image(self, environment: TaskEnvironment) -> str:
        if environment.image or not (folder := environment.image_folder):
            return environment.image or str(self._settings.image)
        tag = f"localhost/lightning-rl-{digest(folder)[:16]}"
        if folder not in self._builds:
            log.info(f"Building the image in {folder}")
            self._builds[folder] = asyncio.create_task(self.run("build", "--tag", tag, folder))
        await asyncio.shield(self._builds[folder])
        return tag

    @contextlib.asynccontextmanager
    async def _container(self, *arguments: object) -> AsyncIterator[str]:
        name = f"lightning-rl-{secrets.token_hex(8)}"
        try:
            await self.run("run", "--detach", "--name", name, "--label", LABEL, *arguments)
            yield name
        finally:
            with contextlib.suppress(SandboxFailed):
                await asyncio.shield(self.run("rm", "--force", name))

    def _mounts(self) -> list[str]:
        mounts = []
        for place, real in ({each: each for each in self.view.shown} | self.view.links).items():
            mounts.append(_mount("type=bind", f"source={real}", f"target={place}", "readonly"))
            for secret in (each for each in self.view.hidden if real in each.parents):
                cover = ["type=tmpfs"] if secret.is_dir() else ["type=bind", f"source={os.devnull}", "readonly"]
                mounts.append(_mount(*cover, f"target={place / secret.relative_to(real)}"))
        return list(dict.fromkeys(mounts))

    @contextlib.asynccontextmanager
    async def room(self, folders: Folders, environment: TaskEnvironment, gateway: str) -> AsyncIterator[Room]:
        limits, image = Limits.of(self._settings, environment), await self._image(environment)
        async with contextlib.AsyncExitStack() as stack:
            path = folders.root / "gateway"
            await stack.enter_async_context(
                relay.relaying(partial(_given, stack.enter_context(_listen(path))), gateway)
            )
            network = await stack.enter_async_context(
                self._container(
                    *([] if limits.network else ["--network", "none"]),
                    _mount("type=bind", f"source={path}", "target=/gateway"),
                    *(RELAY_IMAGE, f"TCP-LISTEN:{GATEWAY_PORT},bind=127.0.0.1,fork", "UNIX-CONNECT:/gateway"),
                )
            )
            name = await stack.enter_async_context(
                self._container(
                    *("--network", f"container:{network}", "--init", "--security-opt", "no-new-privileges"),
                    *("--memory", f"{limits.memory_mb}m", "--pids-limit", limits.processes),
                    *("--ulimit", f"fsize={limits.disk_mb * 2**20}", *self._mounts()),
                    *("--entrypoint", "sleep", image, "infinity"),
                )
            )
            stated = environment.workdir or await self.run("inspect", "--format", "{{.Config.WorkingDir}}", name)
            room = _Room(
                self, name, folders, limits, relay.address_inside(gateway), Path(stated.rstrip("/") or WORKSPACE)
            )
            await room.copy_in(folders.workspace, room.workspace)
            yield room


@dataclass
class _Room:
    """One episode's container. Files are copied in and out, so that none on this machine comes to belong to root."""

    containers: Containers
    name: str
    folders: Folders
    limits: Limits | None
    gateway: str
    workspace: Path

    def inside(self, stage: Stage, name: str) -> Path:
        return Path(FIXED_PLACES[name])

    async def _as_root(self, *argv: object) -> None:
        await self.containers.run("exec", "--user", "0", self.name, *argv)

    async def _restart(self) -> None:
        await self.containers.run("restart", "-t", 0, self.name)

    async def copy_in(self, folder: Path, place: Path) -> None:
        await self._as_root("mkdir", "-p", place)
        if any(folder.iterdir()) or str(place) in (WORKSPACE, *FIXED_PLACES.values()):
            await self.containers.run("cp", f"{folder}/.", f"{self.name}:{place}")
            await self._as_root("chmod", "-R", "a+rwX", place)  # for an image whose user is not root

    async def _copy_out(self, place: Path, folder: Path) -> None:
        """Into a new folder, so that what the stage removed is gone here too."""
        folder.rename(self.folders.root / secrets.token_hex(4))
        folder.mkdir()
        await self.containers.run("cp", f"{self.name}:{place}/.", folder)
        await asyncio.to_thread(links.disarm, folder, place, lambda _: False)

    @contextlib.asynccontextmanager
    async def starting(self, job: Job) -> AsyncIterator[Start]:
        names = {"setup": [], "agent": ["home", "exchange", "logs"], "verifier": ["tests", "logs"]}[job.stage]
        for name in names:
            await self._as_root("rm", "-rf", FIXED_PLACES[name])
            await self.copy_in(self.folders.of(job.stage, name), self.inside(job.stage, name))
        variables = [*(f"{name}={value}" for name, value in job.env.items()), *job.key_variables]
        options = [f"--workdir={self.workspace}", *(f"--env={each}" for each in variables)]
        program, *arguments = job.argv
        is_brought_along = self.containers.view.shows(Path(program)) or not os.path.isabs(program)
        command = [program if is_brought_along or job.stage != "agent" else Path(program).name, *arguments]
        argv = [self.containers.engine, "exec", *options, self.name, *command]
        env = without_secrets(os.environ) | job.key_variables  # the client's, which needs DOCKER_HOST and the like
        yield Start(argv, env, self.folders.root, may_fork=False, end_the_rest=self._restart)
        for name in {"agent": ["exchange"], "verifier": ["logs"]}.get(job.stage, []):
            await self._copy_out(self.inside(job.stage, name), self.folders.of(job.stage, name))
        if job.stage == "agent" and self.containers.copies_out:
            await self._copy_out(self.workspace, self.folders.workspace)


def _mount(*fields: str) -> str:
    """The engines read it as a row of CSV."""
    csv.writer(row := io.StringIO(), lineterminator="").writerow(fields)
    return f"--mount={row.getvalue()}"


def _listen(path: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    listener.listen()
    return listener


async def _given(listener: socket.socket) -> socket.socket:
    return listener
