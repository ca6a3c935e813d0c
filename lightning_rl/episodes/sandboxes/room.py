"""What every kind of sandbox provides."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from lightning_rl.config import IsolationSettings
from lightning_rl.records import TaskEnvironment
from lightning_rl.system.confinement import Entry

Stage = Literal["setup", "agent", "verifier"]
FIXED_PLACES = {"home": "/sandbox/home", "exchange": "/sandbox/exchange", "tests": "/tests", "logs": "/logs"}
"""Where the folders of a stage are in a sandbox."""
WORKSPACE = "/sandbox/workspace"
GATEWAY_PORT = 18765
"""On a sandbox's own loopback."""


class SandboxFailed(Exception):
    """It could not be started, so nothing ran in it."""


@dataclass(frozen=True)
class Folders:
    """An episode's folders on this machine. The workspace is all that its stages have in common."""

    root: Path
    copied_from: Path | None = None

    @property
    def workspace(self) -> Path:
        return self.root / "work"

    def of(self, stage: Stage, name: str) -> Path:
        """It is made when it is first asked for."""
        (folder := self.root / stage / name).mkdir(parents=True, exist_ok=True)
        return folder


@dataclass(frozen=True)
class Limits:
    """What one episode may use."""

    network: bool
    memory_mb: int
    disk_mb: int
    processes: int

    @classmethod
    def of(cls, settings: IsolationSettings, environment: TaskEnvironment) -> "Limits":
        """The user's settings come before the task's own."""
        return cls(
            environment.network if settings.network is None else settings.network,
            settings.memory_mb or environment.memory_mb or 4096,
            settings.disk_mb or environment.disk_mb or 10240,
            settings.processes,
        )


@dataclass
class Job:
    """A command to run in a room. Its paths are those that it will see."""

    stage: Stage
    argv: list[str]
    env: dict[str, str]  # its own variables
    inherited: dict[str, str]  # this machine's, which mean nothing in a container
    key_variables: dict[str, str] = field(default_factory=dict)  # more of its own, which no command line may show


@dataclass
class Start:
    """How a job's process is started."""

    argv: list[str]
    env: dict[str, str]
    cwd: Path
    may_fork: bool = True
    entry: Entry | None = None
    handover: int | None = None  # the descriptor that `confinement.enter` takes
    exceeded_limit: Callable[[], str | None] = lambda: None  # in words that follow "the agent"
    end_the_rest: Callable[[], Awaitable[None]] = lambda: asyncio.sleep(0)  # what the process has left running


class Room(Protocol):
    """The place of one episode, whose stages run in turn."""

    folders: Folders
    limits: Limits | None  # None if nothing confines it
    gateway: str  # its address from inside
    workspace: Path  # likewise

    def inside(self, stage: Stage, name: str) -> Path:
        """Where the stage finds one of `FIXED_PLACES`."""

    def starting(self, job: Job) -> AbstractAsyncContextManager[Start]:
        """After the block, what the job wrote is in `folders`. Raises SandboxFailed."""


class Sandbox(Protocol):
    """One kind of them, for a whole run."""

    def room(self, folders: Folders, environment: TaskEnvironment, gateway: str) -> AbstractAsyncContextManager[Room]:
        """The workspace is already filled. Raises SandboxFailed."""

    def close(self) -> None: ...
