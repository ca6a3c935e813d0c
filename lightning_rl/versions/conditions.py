"""Names what decides a score besides the policy, so that a mended agent or other tasks never pass for learning."""

import hashlib
import time
from pathlib import Path

import msgspec

from lightning_rl.config import Settings
from lightning_rl.episodes.answer_key import checksum
from lightning_rl.episodes.command import Command
from lightning_rl.episodes.scoring import Scorer
from lightning_rl.records import Json, Task
from lightning_rl.store.history import Setup
from lightning_rl.store.state import Conditions, RunState

_DECIDING = {"command", "answer", "expected_field", "reward_weights", "failure_reward", "max_tokens", "max_calls"}
_DECIDING |= {"timeout", "route", "chat_template_kwargs", "score_unfinished"}


def fingerprint(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:12]


def identity(tasks: list[Task]) -> list[Task]:
    """Without their environments, whose paths change when a project moves."""
    return [Task(task.id, task.fields) for task in tasks]


def of(state: RunState, settings: Settings, command: Command, scorer: Scorer, tasks: list[Task]) -> Conditions:
    """The run's own, unless something differs from them. Paths do not count, since a project may move."""
    functions = [(target or "").rpartition(":")[2] for target in (settings.agent, *(settings.rewards or [""]))]
    values = settings.model_dump(mode="json", include=_DECIDING, exclude_defaults=True)
    if shown := settings.prompt.model_dump(include={"examples", "max_tokens"}, exclude_defaults=True):
        values["prompt"] = shown
    if not settings.score_unfinished and not any(task.has_verifier for task in tasks):
        values.pop("score_unfinished", None)  # false is then what the default does
    values |= {name: settings.methods[name] for name in settings.rewards if name in settings.methods}
    folders = dict.fromkeys(task.environment.tests for task in tasks if task.environment and task.environment.tests)
    tests = {"tests": [checksum(Path(folder)) for folder in folders]} if folders else {}
    temperature, shapers = settings.evaluation.temperature, [Path(name).stem for name in settings.shaping]
    more: Json = {"evaluation.temperature": temperature, "max_context": settings.max_context}
    more["reward"] = [Path(name).name for name in functions[1:] if name]
    more |= {"shaping": shapers, **{name: settings.methods.get(name) for name in shapers}}
    setup: Setup = {
        "settings": values | {name: value for name, value in more.items() if value},
        "checksums": {
            "tasks": fingerprint([identity(tasks), tests]),
            "agent": fingerprint([functions[0], command.source]),
            "reward": fingerprint(scorer.source),
        },
    }
    own = state.conditions
    if own.setup is None:  # an earlier release kept only a name, which it made like this
        earlier = fingerprint([values | tests, temperature, functions, command.source, scorer.source, identity(tasks)])
        own.setup = setup if own.name == earlier else None
    return own if fingerprint(own.setup) == fingerprint(setup) else Conditions(fingerprint(setup), time.time(), setup)


def note(state: RunState, settings: Settings, command: Command, scorer: Scorer, held_out: list[Task]) -> Conditions:
    """Makes the present conditions the run's own."""
    state.conditions = present = of(state, settings, command, scorer, held_out)
    return present
