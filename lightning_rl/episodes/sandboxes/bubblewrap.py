"""A sandbox made of this machine's own system, read-only. Each stage of an episode gets a new one.

bubblewrap only builds it and holds it open. The stage's process then enters it, and so can be a fork of a server that
has already imported the agent's libraries.
"""

import asyncio
import contextlib
import os
import re
import shutil
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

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
from lightning_rl.system.cgroups import Cgroups
from lightning_rl.system.confinement import Entry
from lightning_rl.system.launcher import Launcher, Process

_APART = ["--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--hostname", "sandbox"]
_GUARDED = ["--die-with-parent", "--cap-drop", "ALL", "--chdir", "/"]
_NOT_ROOT = ["--uid", "65534", "--gid", "65534"]
"""Without its capabilities, root could not make a sandbox within this one, as Codex does."""
_KERNELS_CONTROLS = [Path("/proc", name) for name in ("sys", "sysrq-trigger", "irq", "bus", "fs")]
"""Root may write to these even without its capabilities."""
_HOLD_OPEN = ["/bin/sh", "-c", "echo sandbox is open >&0; read -r _"]
_WRITABLE = FIXED_PLACES | {"tmp": "/tmp", "var-tmp": "/var/tmp", "shm": "/dev/shm"}
_OF_THE_USERS_SESSION = ("XDG_", "SSH_", "DBUS_", "TMPDIR", "OLDPWD", "DISPLAY")


class Bubblewrap:
    """Opens sandboxes that all show the same of this machine."""

    def __init__(self, settings: IsolationSettings, view: View) -> None:
        self._settings, self.view = settings, view
        self.cgroups, self._launcher = Cgroups(), Launcher()

    def close(self) -> None:
        self._launcher.close()
        self.cgroups.sweep(own=True)

    @contextlib.asynccontextmanager
    async def room(self, folders: Folders, environment: TaskEnvironment, gateway: str) -> AsyncIterator[Room]:
        limits = Limits.of(self._settings, environment)
        inside = gateway if limits.network else relay.address_inside(gateway)
        yield _Room(self, folders, limits, inside, Path(environment.workdir or WORKSPACE), gateway)

    def _mounts(self, writable: dict[Path, Path]) -> list[str]:
        """Outer ones come first. Of two at one place, the later counts."""
        steps: list[tuple[Path, list[object]]] = [(Path("/proc"), ["--proc"]), (Path("/dev"), ["--dev"])]
        read_only = [*self.view.shown, *([] if os.getuid() else _KERNELS_CONTROLS)]
        steps += [(path, ["--ro-bind-try", path]) for path in read_only]
        steps += [(name, ["--symlink", path]) for name, path in self.view.links.items()]
        hidden = list(filter(os.path.exists, self.view.hidden))
        steps += [(path, ["--tmpfs"] if path.is_dir() else ["--ro-bind", os.devnull]) for path in hidden]
        steps += [(inside, ["--bind", source]) for inside, source in writable.items()]
        steps.sort(key=lambda step: len(step[0].parts))
        sealed = [Path("/"), Path("/dev"), *(path for path in hidden if path.is_dir() and path not in writable)]
        steps += [(path, ["--remount-ro"]) for path in sealed]
        return [str(word) for place, option in steps for word in (*option, place)]

    @contextlib.asynccontextmanager
    async def opened(self, writable: dict[Path, Path], network: bool) -> AsyncIterator[tuple[Process, int]]:
        """Gives the process with which all inside it ends, and the id of one that is inside."""
        options = [*_APART, *_GUARDED, *([] if network else ["--unshare-net"]), *self._mounts(writable)]
        options += [] if os.getuid() else _NOT_ROOT
        argv = [shutil.which("bwrap") or "bwrap", "--info-fd", "1", *options, *_HOLD_OPEN]
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                holder = await self._launcher.start(argv, {}, Path("/"), [theirs.fileno()] * 3, grace=0)
            try:
                ours.setblocking(False)
                said = b""
                while not said.endswith(b"sandbox is open\n"):
                    if not (more := await asyncio.get_running_loop().sock_recv(ours, 4096)):
                        raise SandboxFailed(said.decode(errors="replace").rpartition("}")[2].strip())
                    said += more
                yield holder, int(re.findall(rb'"child-pid": (\d+)', said)[0])
            finally:
                holder.abandon()


@dataclass
class _Room:
    """One episode's."""

    sandbox: Bubblewrap
    folders: Folders
    limits: Limits | None
    gateway: str
    workspace: Path
    gateway_outside: str

    def inside(self, stage: Stage, name: str) -> Path:
        return Path(FIXED_PLACES[name])

    def _is_program(self, path: Path) -> bool:
        is_shown = all(map(self.sandbox.view.shows, (path, Path(os.path.realpath(path)))))
        return is_shown and os.path.isfile(path) and os.access(path, os.X_OK)

    @contextlib.asynccontextmanager
    async def starting(self, job: Job) -> AsyncIterator[Start]:
        limits, cgroups = self.limits, self.sandbox.cgroups
        assert limits
        places = {name: place for name, place in _WRITABLE.items() if name != "tests" or job.stage == "verifier"}
        writable = {Path(place): self.folders.of(job.stage, name) for name, place in places.items()}
        writable[self.workspace] = self.folders.workspace
        memory, resources = limits.memory_mb * 2**20, {"RLIMIT_FSIZE": limits.disk_mb * 2**20, "RLIMIT_CORE": 0}
        if not cgroups.are_available:
            resources |= {"RLIMIT_DATA": memory, "RLIMIT_NPROC": limits.processes}

        async with contextlib.AsyncExitStack() as stack:
            family = stack.enter_context(cgroups.family(memory, limits.processes))
            holder, pid = await stack.enter_async_context(self.sandbox.opened(writable, limits.network))
            is_relayed = job.stage == "agent" and not limits.network
            start = Start(job.argv, self._variables(job), self.workspace, end_the_rest=holder.stop)
            start.entry = Entry(pid, family.entrances, resources, GATEWAY_PORT if is_relayed else None)
            start.exceeded_limit = lambda: (
                f"used over {limits.memory_mb} MB of memory (isolation.memory_mb)" if family.ran_out_of_memory else None
            )
            if is_relayed:
                ours, theirs = map(stack.enter_context, socket.socketpair())
                start.handover = theirs.fileno()
                await stack.enter_async_context(relay.relaying(partial(relay.handed_over, ours), self.gateway_outside))
            yield start
        exchange, logs = self.inside(job.stage, "exchange"), self.inside(job.stage, "logs")
        for place in [] if job.stage == "setup" else [self.workspace, exchange if job.stage == "agent" else logs]:
            await asyncio.to_thread(links.disarm, writable[place], place, self._is_program)

    def _variables(self, job: Job) -> dict[str, str]:
        env = {name: value for name, value in job.inherited.items() if not name.startswith(_OF_THE_USERS_SESSION)}
        env.setdefault("PYTHONUSERBASE", str(Path.home() / ".local"))
        env |= {"HOME": FIXED_PLACES["home"], "PWD": str(self.workspace)}
        env |= {} if self.limits and self.limits.network else {"no_proxy": "*", "NO_PROXY": "*"}
        return env | job.env | job.key_variables
