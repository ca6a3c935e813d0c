"""Asks the environment plugins for tasks of their kind, and for what each row of a task file needs."""

from collections.abc import Collection
from functools import cached_property
from importlib.metadata import entry_points
from pathlib import Path

from msgspec.structs import replace

from lightning_rl.config import AgentSettings
from lightning_rl.episodes.tasks import checked_tasks, read_tasks
from lightning_rl.errors import InputError
from lightning_rl.hooks import Method
from lightning_rl.records import Task


class TaskEnvironments:
    """The plugins that the settings name, and then all that are installed. The first that answers counts."""

    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings

    @cached_property
    def _plugins(self) -> list[Method]:
        names = [*self._settings.environment, *sorted(entry_points(group="lightning_rl.environment").names)]
        return [Method("environment", name, self._settings.methods) for name in dict.fromkeys(names)]

    def read(self, path: Path, needed: Collection[str], filled: Collection[str]) -> list[Task]:
        for plugin in self._plugins:
            try:
                found = plugin.call_optional_hook("tasks", path=path)
            except ValueError as error:
                raise InputError(f"In {path}, {error}.") from None
            if found:
                rows = ((f"task {place}", task.fields | {"id": task.id}) for place, task in enumerate(found, 1))
                checked = zip(checked_tasks(path, rows, needed, filled), found, strict=True)
                return [replace(task, environment=given.environment) for task, given in checked]
        return [self._with_environment(task, path) for task in read_tasks(path, needed, filled)]

    def _with_environment(self, task: Task, path: Path) -> Task:
        try:
            answers = (plugin(task=task.fields, folder=path.parent) for plugin in self._plugins)
            return replace(task, environment=next(filter(None, answers), None))
        except ValueError as error:
            raise InputError(f"{path}, task {task.id}: its environment cannot be used: {error}.") from None
