"""The files that decide an episode's score. A sandbox hides them, and without one they are watched for changes."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from glob import glob
from os.path import commonpath
from pathlib import Path

from lightning_rl.config import Settings
from lightning_rl.episodes.command import Command
from lightning_rl.errors import RunError
from lightning_rl.records import Task

MOST_HIDDEN_APART = 16
"""Each hidden path is a mount in each sandbox, so more neighbours than this are hidden by the folder around them."""


def reward_files(rewards: list[str]) -> list[Path]:
    files = (target.rpartition(":")[0] if ".py:" in target else target for target in rewards)
    return [Path(file) for file in files if file.endswith(".py")]


def task_files(settings: Settings) -> list[Path]:
    return [path for path in (settings.tasks, settings.eval_tasks) if path and path.exists()]


def secrets(settings: Settings, command: Command, tasks: list[Task]) -> list[Path]:
    """With this run and the others beside it, whose stores hold answers too."""
    homes = [script.parent for script in command.scripts] or [command.directory]
    # A folder of tasks that holds the agent too is hidden task by task.
    sources = [path for path in task_files(settings) if not any(home.is_relative_to(path) for home in homes)]
    sources += [path for path in task_files(settings) if path.is_dir() and not any(task.environment for task in tasks)]
    own = {script.resolve() for script in command.scripts}  # one file may hold both the agent and its reward
    rewards = [file for file in reward_files(settings.rewards) if file.resolve() not in own]
    compiled = [file.parent / "__pycache__" for file in rewards]
    of_tasks = {Path(path) for task in tasks if task.environment for path in task.environment.secrets}
    apart = [path for path in of_tasks if not any(source in path.parents for source in sources)]
    runs = [path for path in (settings.run_dir, command.directory / "runs") if path]
    return [*sources, *rewards, *compiled, *_gathered(apart, command.directory), *runs]


def other_tasks_and_runs(project: Path) -> list[Path]:
    """The task folders and run directories near the top of a folder that a sandbox shows."""
    patterns = [f"{'*/' * depth}{sign}" for depth in (1, 2, 3) for sign in ("task.toml", "store.sqlite")]
    return _gathered(
        [project / Path(file).parent for each in patterns for file in glob(each, root_dir=project)], project
    )


def _gathered(paths: list[Path], project: Path) -> list[Path]:
    by_top: dict[Path, list[Path]] = defaultdict(list)
    for path in sorted(paths):
        by_top[project / path.relative_to(project).parts[0] if project in path.parents else path].append(path)
    groups = (under if len(under) <= MOST_HIDDEN_APART else [Path(commonpath(under))] for under in by_top.values())
    return [path for group in groups for path in group]


def checksum(path: Path) -> str:
    """Of a file's bytes, or of the names and bytes of a folder's files."""
    total = hashlib.sha256()
    for file in _files(path):
        with file.open("rb") as opened:
            total.update(bytes(file.relative_to(path)) + hashlib.file_digest(opened, "sha256").digest())
    return total.hexdigest()


def _files(path: Path) -> list[Path]:
    found = sorted(path.rglob("*")) if path.is_dir() else [path]
    return [file for file in found if file.is_file() and "__pycache__" not in file.parts]


def _stamp(path: Path) -> list[tuple[Path, int, int]]:
    return [(file, stat.st_size, stat.st_ctime_ns) for file in _files(path) for stat in [file.stat()]]


class Watch:
    """Ends a run in which an agent without a sandbox may have changed how it is scored."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._files = [file for file in files if file.is_file()]
        self._known: dict[Path, tuple[object, str]] = {}

    def _paths(self, task: Task) -> list[Path]:
        return self._files + ([Path(task.environment.tests)] if task.environment and task.environment.tests else [])

    def note(self, task: Task) -> None:
        for path in self._paths(task):
            if path not in self._known:
                self._known[path] = (_stamp(path), checksum(path))

    def check(self, task: Task) -> None:
        self.note(task)
        for path in self._paths(task):
            stamp, content = self._known[path]
            if (now := _stamp(path)) != stamp and checksum(path) != content:
                raise RunError(
                    f"{path} has changed during the run, so the run stops. If you did not change it, the agent may "
                    "have: restore it, and use --sandbox bubblewrap. The same command resumes the run."
                )
            self._known[path] = (now, content)
