"""Notices when a resumed run scores its episodes differently, so that a mended agent never passes for learning."""

import hashlib
import time
from pathlib import Path

import msgspec

from lightning_rl.config import Settings
from lightning_rl.episodes.answer_key import checksum
from lightning_rl.episodes.command import Command
from lightning_rl.episodes.scoring import Scorer
from lightning_rl.records import Task
from lightning_rl.store.state import Conditions, RunState

_DECIDING = {"command", "answer", "expected_field", "reward_weights", "failure_reward", "max_tokens", "max_calls"}
_DECIDING |= {"timeout", "route", "chat_template_kwargs", "score_unfinished", "image_processor_kwargs"}


def fingerprint(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:12]


def identity(tasks: list[Task]) -> list[Task]:
    """Without their environments, whose paths change when a project moves."""
    return [Task(task.id, task.fields) for task in tasks]


def note(state: RunState, settings: Settings, command: Command, scorer: Scorer, held_out: list[Task]) -> Conditions:
    """The present conditions. Paths do not count, since a project may move."""
    functions = [(target or "").rpartition(":")[2] for target in (settings.agent, *(settings.rewards or [""]))]
    values = settings.model_dump(include=_DECIDING, exclude_defaults=True)
    if shown := settings.prompt.model_dump(include={"examples", "max_tokens"}, exclude_defaults=True):
        values["prompt"] = shown
    if not settings.score_unfinished and not any(task.has_verifier for task in held_out):
        values.pop("score_unfinished", None)  # false is then what the default does
    values |= {name: settings.methods[name] for name in settings.rewards if name in settings.methods}
    if tests := [task.environment.tests for task in held_out if task.environment and task.environment.tests]:
        values["tests"] = [checksum(Path(folder)) for folder in dict.fromkeys(tests)]
    sources = [command.source, scorer.source]
    name = fingerprint([values, settings.evaluation.temperature, functions, *sources, identity(held_out)])
    if state.conditions.name != name:
        state.conditions = Conditions(name, time.time())
    return state.conditions
