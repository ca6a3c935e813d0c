import asyncio

import pytest

from lightning_rl import Episode, Reward
from lightning_rl.config import Settings
from lightning_rl.records import Phase, Task
from lightning_rl.runner.scoring import Scorer, Unscorable


def score(reward, answer, expected=None, **settings):
    episode = Episode(task_id="t", phase=Phase.EVAL, answer=answer, exit_code=0)
    scorer = Scorer(Settings(reward=reward, **settings))
    return asyncio.run(scorer.score(Task("t", {"answer": expected}), episode, None, []))


@pytest.mark.parametrize(
    ("reward", "answer", "expected", "value"),
    [
        ("exact", " 007\n", "007", 1),
        ("exact", "7", "007", 0),
        ("exact", "42", 42, 1),
        ("exact", "b", ["a", "b"], 1),
        ("contains", "It is PARIS.", "Paris", 1),
        ("contains", "Rome", "Paris", 0),
        ("numeric", "7", "007", 1),
        ("numeric", "That makes $1234.", "1,234", 1),
        ("numeric", "1 + 2 = 3", "3.0", 1),
        ("numeric", "-3", "3", 0),
        ("numeric", "9007199254740993", "9007199254740992", 0),
        ("numeric", "none", "0", 0),
        ("f1", "The red fox.", "red dog", 0.5),
        ("exit-code", "", None, 1),
    ],
)
def test_row_44_built_in_rewards(reward, answer, expected, value):
    assert score(reward, answer, expected) == [Reward(value)]


def function(tmp_path, source):
    (tmp_path / "a_neighbour.py").write_text("BONUS = 2")
    (tmp_path / "reward.py").write_text(source)
    return f"{tmp_path}/reward.py:score"


def test_a_function_may_be_async_import_its_neighbours_and_name_its_parts(tmp_path):
    source = "from a_neighbour import BONUS\n"
    source += "async def score(task, answer): return {'a': task['answer'] == answer, 'b@x': BONUS}"
    assert score(function(tmp_path, source), "1", "1") == [Reward(1, "a"), Reward(2, "b", agent="x")]


def test_a_function_that_needs_the_main_thread_gets_it(tmp_path):
    source = "import signal\ndef score(): signal.signal(signal.SIGUSR2, signal.SIG_DFL); return 1"
    assert score(function(tmp_path, source), "") == [Reward(1)]


@pytest.mark.parametrize(
    "body", ["return None", "return '1'", "return 1e999", "return 10**999", "exit()", "time.sleep(9)"]
)
def test_row_22_what_is_not_a_number_is_no_reward(tmp_path, body):
    with pytest.raises(Unscorable):
        score(function(tmp_path, f"import time\ndef score(): {body}"), "", timeout=0.3)
