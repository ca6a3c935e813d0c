"""Which kind of sandbox a task gets, and an episode's folders in it."""

import asyncio
import contextlib
import functools
import os
import shlex
import shutil
import stat
import subprocess
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from lightning_rl.config import AgentSettings
from lightning_rl.episodes.command import Command
from lightning_rl.episodes.sandboxes import links
from lightning_rl.episodes.sandboxes.bubblewrap import Bubblewrap
from lightning_rl.episodes.sandboxes.containers import Containers
from lightning_rl.episodes.sandboxes.room import Folders, Room, Sandbox, SandboxFailed
from lightning_rl.episodes.sandboxes.unconfined import Unconfined
from lightning_rl.episodes.sandboxes.view import agents_folders, image_view, is_system, machine_view
from lightning_rl.errors import InputError
from lightning_rl.records import Task, TaskEnvironment
from lightning_rl.system.keys import without_secrets
from lightning_rl.system.logs import log

_CONTAINER_ENGINES = ["docker", "podman"]
_TRIALS = {
    "bubblewrap": shlex.split("bwrap --unshare-user --unshare-net --unshare-pid --bind / / --proc /proc true"),
    "docker": ["docker", "info"],
    "podman": ["podman", "info"],
}


@functools.cache
def why_unusable(kind: str) -> str | None:
    program = _TRIALS[kind][0]
    if not shutil.which(program):
        return f"{kind} is not installed"
    try:
        trial = subprocess.run(
            _TRIALS[kind], env=without_secrets(os.environ), capture_output=True, text=True, timeout=30, check=False
        )
    except subprocess.TimeoutExpired:
        return f"{program} does not answer"
    return f"{program} says: {' '.join(trial.stderr.split())[:200]}" if trial.returncode else None


def _suitable_kinds(environment: TaskEnvironment, settings: AgentSettings) -> list[str]:
    """Those that could run the task if the machine had them, the preferred one first."""
    if environment.image or environment.image_folder:
        return _CONTAINER_ENGINES
    sandboxes = ["bubblewrap", *(_CONTAINER_ENGINES if settings.isolation.image else [])]
    return sandboxes if environment.needs_sandbox else ["none", *sandboxes]


def is_unconfined(task: Task, settings: AgentSettings) -> bool:
    """Unlike `kind_for`, it does not try this machine, so it holds for workers too."""
    kinds = _suitable_kinds(task.environment or TaskEnvironment(), settings)
    return "none" in kinds and settings.sandbox in (None, "none")


def kind_for(task: Task, settings: AgentSettings) -> str:
    """Raises InputError if this machine, or the kind that was asked for, cannot run the task."""
    environment = task.environment or TaskEnvironment()
    kinds = _suitable_kinds(environment, settings)
    need = "has its own image" if kinds == _CONTAINER_ENGINES else "needs a sandbox"
    if settings.sandbox and settings.sandbox not in kinds:
        if settings.sandbox in _CONTAINER_ENGINES:
            raise InputError(
                f"Task {task.id} has no image. Name one with --set isolation.image=NAME, or use bubblewrap."
            )
        raise InputError(
            f"Task {task.id} {need}, so --sandbox {settings.sandbox} cannot run it. Use {' or '.join(kinds)}."
        )
    kinds = [settings.sandbox] if settings.sandbox else kinds
    if usable := next((kind for kind in kinds if kind == "none" or not why_unusable(kind)), None):
        if usable == "bubblewrap" and is_system(place := Path(environment.workdir or "/")) and not place.is_dir():
            raise InputError(f"Task {task.id} wants to work in {place}, where the system is read-only. Use /app.")
        return usable
    reasons = "; ".join(str(why_unusable(kind)) for kind in kinds)
    advice = " Install it with `apt install bubblewrap`, and allow user namespaces." if "bubblewrap" in kinds else ""
    raise InputError(f"Task {task.id} {need}, and this machine has no way to run it: {reasons}.{advice}")


class Sandboxes:
    """Those of a run. `secrets` are the paths that no agent in one of them may see."""

    def __init__(self, settings: AgentSettings, command: Command, scratch: Path, secrets: list[Path]) -> None:
        self._settings, self._command, self._scratch, self._secrets = settings, command, scratch, [*secrets, scratch]
        self._own_folders = {path.resolve() for path in (settings.run_dir, scratch) if path}
        self._resolved_secrets = {path.resolve() for path in secrets}
        self._made: dict[str, Sandbox] = {}

    def close(self) -> None:
        for sandbox in self._made.values():
            sandbox.close()

    def _of_kind(self, kind: str) -> Sandbox:
        settings, command = self._settings, self._command
        if kind == "none":
            return Unconfined(None if command.isolated else command.directory)
        if missing := [path for path in settings.isolation.show if not path.exists()]:
            raise InputError(f"isolation.show names {missing[0]}, which does not exist.")
        if folders := agents_folders(command):
            log.info(
                f"The agent can read {folders[0]}, but for its tasks, rewards and runs. Keep no other answers there."
            )
        if kind == "bubblewrap":
            made = Bubblewrap(settings.isolation, machine_view(command, settings.isolation.show, self._secrets))
            caps = "cgroups" if made.cgroups.are_available else "resource limits, since we may not make cgroups"
            log.info(f"Episodes run in bubblewrap. Their memory and processes are capped by {caps}.")
            log.debug(f"The sandbox has {made.view}")
            return made
        is_read_here = bool(settings.reward) or settings.answer.startswith("file:")
        view = image_view(command, settings.isolation.show, self._secrets)
        return Containers(kind, settings.isolation, view, is_read_here)

    def _left_out(self, environment: TaskEnvironment, is_confined: bool) -> set[Path]:
        """What no copy of a workspace holds."""
        of_the_task = {Path(path).resolve() for path in environment.secrets}
        return of_the_task | self._own_folders | (self._resolved_secrets if is_confined else set())

    @contextlib.asynccontextmanager
    async def room(self, task: Task, gateway: str) -> AsyncIterator[Room]:
        """Its workspace is a copy of the run's, with the task's own files over it. Raises SandboxFailed."""
        if (kind := kind_for(task, self._settings)) not in self._made:
            self._made[kind] = self._of_kind(kind)
        environment = task.environment or TaskEnvironment()
        sources = [Path(each) for each in (self._settings.workspace, environment.workspace) if each]
        folders = Folders(Path(tempfile.mkdtemp(dir=self._scratch)), sources[-1] if sources else None)
        try:
            folders.workspace.mkdir()
            for source in sources:
                left_out = self._left_out(environment, is_confined=kind != "none")
                await asyncio.to_thread(_copy, source, folders.workspace, left_out)
            async with self._made[kind].room(folders, environment, gateway) as room:
                yield room
        finally:
            await asyncio.to_thread(_remove, folders.root)


def _copy(source: Path, copy: Path, left_out: set[Path]) -> None:
    """A workspace may be the user's whole project. Its own history is part of it, and no secret."""

    def ignored(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(os.path.realpath(Path(folder, name))) in left_out]

    try:
        shutil.copytree(source, copy, symlinks=True, ignore=ignored, dirs_exist_ok=True)
    except shutil.Error as error:
        raise SandboxFailed(f"its workspace cannot be copied: {error.args[0][0][2]}") from None
    if not source.stat().st_mode & stat.S_IWUSR:  # tasks are often kept read-only
        links.make_writable(copy)


def _remove(folder: Path) -> None:
    with contextlib.suppress(RecursionError, OSError):  # the agent has nested folders beyond reason
        shutil.rmtree(folder, ignore_errors=True)
        if folder.exists():
            links.make_writable(folder)
            shutil.rmtree(folder)
