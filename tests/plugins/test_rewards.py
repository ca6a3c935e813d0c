import asyncio

import pytest

from lightning_rl import Call, Episode, Reward
from lightning_rl.config import Settings
from lightning_rl.episodes.reward_worker import Unscorable
from lightning_rl.episodes.scoring import Scorer
from lightning_rl.records import Phase, Task


def scores(reward, answers, expected=None, workdir=None, **settings):
    """All at once. An episode without a reward gives the reason."""

    async def run():
        scorer, call = Scorer(Settings(reward=reward, **settings)), Call(episode_id="e", response_id="r", messages=[])
        episodes = [Episode(task_id="t", phase=Phase.EVAL, answer=each, exit_code=0, calls=[call]) for each in answers]
        async with scorer.started():
            jobs = (scorer.score(Task("t", {"answer": expected}), episode, workdir, []) for episode in episodes)
            return await asyncio.gather(*jobs, return_exceptions=True)

    return asyncio.run(run())


def score(reward, answer, *rest, **settings):
    return scores(reward, [answer], *rest, **settings)[0]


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
def test_built_in_rewards(reward, answer, expected, value):
    assert score(reward, answer, expected) == [Reward(value)]


def function(tmp_path, source):
    (tmp_path / "a_neighbour.py").write_text("BONUS = 2")
    (tmp_path / "reward.py").write_text(source)
    return f"{tmp_path}/reward.py:score"


def test_a_function_may_be_async_import_its_neighbours_and_name_its_parts(tmp_path):
    source = "from a_neighbour import BONUS\n"
    source += "async def score(task, answer): return {'a': task['answer'] == answer, 'b@x': BONUS}"
    assert score(function(tmp_path, source), "1", "1") == [Reward(1, "a"), Reward(2, "b", agent="x")]


@pytest.mark.parametrize(
    "body",
    [
        "signal.signal(signal.SIGALRM, signal.SIG_DFL); return 1",
        "return db.execute('SELECT 1').fetchone()[0]",
        "os.chdir(workdir); os.mkdir(answer); os.chdir(answer); time.sleep(0.01); return os.getcwd().endswith(answer)",
        "time.sleep(0.6); return 1",
    ],
)
def test_a_function_has_its_process_to_itself(tmp_path, body):
    source = f"import os, signal, sqlite3, time\ndb = sqlite3.connect(':memory:')\ndef score(answer, workdir): {body}"
    assert scores(function(tmp_path, source), "abcdef", workdir=tmp_path) == [[Reward(1)]] * 6


def test_what_is_not_a_number_is_no_reward_and_harms_no_other_episode(tmp_path):
    reasons = {
        "None": "returned None",
        "'1'": "returned '1'",
        "1e999": "returned inf",
        "10**999": "OverflowError",
        "sys.exit()": "SystemExit",
        "os._exit(0)": "process died",
        "re.match('(a*)*b', 'a' * 99)": "nothing within 2 s",
        "{'right@writter': 1}": "'writter', which made no call",
    }
    target = function(tmp_path, "import os, re, sys\ndef score(answer): return eval(answer)")
    *failures, last = scores(target, [*reasons, "1"], timeout=2)
    assert last == [Reward(1)]
    for failure, reason in zip(failures, reasons.values(), strict=True):
        assert (type(failure), reason in str(failure)) == (Unscorable, True), failure
