"""No sandbox: an episode's processes run as the user's own would."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from lightning_rl.episodes.sandboxes.room import Folders, Job, Limits, Room, Stage, Start
from lightning_rl.records import TaskEnvironment


@dataclass
class _Room:
    """Its folders are where they are."""

    folders: Folders
    gateway: str
    workspace: Path
    working_directory: Path
    limits: Limits | None = None

    def inside(self, stage: Stage, name: str) -> Path:
        return self.folders.of(stage, name)

    @asynccontextmanager
    async def starting(self, job: Job) -> AsyncIterator[Start]:
        env = job.inherited | job.env | job.key_variables | {"PWD": str(self.working_directory)}
        yield Start(job.argv, env, self.working_directory)


@dataclass
class Unconfined:
    """`shared_directory` is where episodes run, unless the command or the task needs a folder of its own."""

    shared_directory: Path | None

    @asynccontextmanager
    async def room(self, folders: Folders, environment: TaskEnvironment, gateway: str) -> AsyncIterator[Room]:
        shared = self.shared_directory if environment == TaskEnvironment() else None
        yield _Room(folders, gateway, folders.workspace, shared or folders.workspace)

    def close(self) -> None:
        pass
