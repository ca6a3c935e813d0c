"""A run's training and held-out tasks, checked against its command and its rewards."""

import random
from collections import defaultdict
from pathlib import Path

from msgspec.structs import replace

from lightning_rl.config import Settings
from lightning_rl.episodes.command import Command
from lightning_rl.episodes.fields import field_name
from lightning_rl.episodes.scoring import Scorer
from lightning_rl.errors import InputError
from lightning_rl.records import Task


def load_tasks(path: Path | None, command: Command, scorer: Scorer) -> list[Task]:
    if path is None:
        raise InputError("Name the task file with --tasks. `lightning-rl init` writes an example.")
    tasks = command.environments.read(path, command.fields, scorer.fields)
    command.check(tasks)
    scorer.check(tasks)
    return tasks


def training_and_held_out(settings: Settings, command: Command, scorer: Scorer) -> tuple[list[Task], list[Task]]:
    tasks = load_tasks(settings.tasks, command, scorer)
    return (tasks, load_tasks(settings.eval_tasks, command, scorer)) if settings.eval_tasks else split(tasks, settings)


def problem_of(task: Task, settings: Settings) -> str:
    """The same for tasks that differ only in their id and their reference, which only some of them may have."""
    fields = {name: value for name, value in task.fields.items() if name != field_name(settings.reference or "id")}
    return replace(task, fields=fields).content


def split(tasks: list[Task], settings: Settings) -> tuple[list[Task], list[Task]]:
    """Training and held-out tasks. Those that pose the same problem stay on one side."""
    alike: dict[str, list[Task]] = defaultdict(list)
    for task in tasks:
        alike[problem_of(task, settings)].append(task)
    kinds = list(alike.values())
    random.Random(f"split {settings.seed}").shuffle(kinds)
    count = min(
        max(1, round(len(kinds) * settings.evaluation.holdout)), settings.evaluation.max_holdout, len(kinds) - 1
    )
    return [task for kind in kinds[count:] for task in kind], [kind[0] for kind in kinds[:count]]
