from contextlib import closing

import pytest

from lightning_rl.config import Settings
from lightning_rl.episodes.command import Command
from lightning_rl.episodes.scoring import Scorer
from lightning_rl.records import Task
from lightning_rl.store import Store
from lightning_rl.store.state import Conditions
from lightning_rl.versions import conditions

TASKS = [Task("0", {"question": "Why?", "answer": "So."})]


@pytest.fixture
def state(tmp_path):
    with closing(Store(tmp_path, create=True)) as store:
        yield store.state


def noted(state, tasks=TASKS, **changes):
    settings = Settings(**{"command": ["sh", "{question}"], "reward": "exact", "max_context": 512} | changes)
    return conditions.note(state, settings, Command(settings), Scorer(settings), tasks)


@pytest.mark.parametrize(
    "change",
    [
        {"tasks": [Task("0", {"question": "How?", "answer": "So."})]},
        {"max_tokens": 8},
        {"max_context": 1024},
        {"evaluation": {"temperature": 0.5}},
        {"reward": "contains"},
        {"shaping": ["tool-errors"]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_what_decides_a_score_changes_the_conditions_and_nothing_else_does(state, change):
    first = noted(state)
    assert noted(state, steps=3, temperature=0.7, concurrency=2) == first
    assert noted(state, **change).name != first.name
    assert noted(state).name == first.name


def test_a_run_keeps_the_name_that_an_earlier_release_gave_its_conditions(state):
    state.conditions = Conditions("63dafe9ac51b", 5)
    assert [(each.name, each.since) for each in (noted(state), noted(state))] == [("63dafe9ac51b", 5)] * 2
    assert noted(state, max_context=1024).name != "63dafe9ac51b"
