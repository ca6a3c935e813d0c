"""A run's training and held-out tasks, checked against its command and its rewards."""

from pathlib import Path

from lightning_rl.config import Settings
from lightning_rl.episodes.command import Command
from lightning_rl.episodes.scoring import Scorer
from lightning_rl.episodes.tasks import read_tasks
from lightning_rl.errors import InputError
from lightning_rl.loop.task_source import split
from lightning_rl.records import Task


def load_tasks(path: Path | None, command: Command, scorer: Scorer) -> list[Task]:
    if path is None:
        raise InputError("Name the task file with --tasks. `lightning-rl init` writes an example.")
    tasks = read_tasks(path, command.fields, scorer.fields)
    command.check(tasks)
    scorer.check(tasks)
    return tasks


def both_sides(settings: Settings, command: Command, scorer: Scorer) -> tuple[list[Task], list[Task]]:
    """A training run's tasks, and its held-out tasks."""
    tasks = load_tasks(settings.tasks, command, scorer)
    return (tasks, load_tasks(settings.eval_tasks, command, scorer)) if settings.eval_tasks else split(tasks, settings)
