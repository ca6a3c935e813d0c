import asyncio

import pytest

from lightning_rl import Call, Episode, InputError, Reward
from lightning_rl.config import Settings
from lightning_rl.episodes.reward_worker import Unscorable
from lightning_rl.episodes.scoring import Scorer
from lightning_rl.records import Phase, Task
from lightning_rl_plugins.rewards.numeric import numeric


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
        ("exact", "Cafe\u0301\u200e", "Café", 1),
        ("exact", "42", 42.0, 1),
        ("exact", "x²", "x2", 0),
        ("contains", "\uff30\uff21\uff32\uff29\uff33", "Paris", 1),
        ("contains", "İSTANBUL", "istanbul", 1),
        ("contains", "cafe\u0301", "cafe", 0),
        ("f1", "北京市", "北京", 0.8),
        ("f1", "दिल", "दाल", 0),
        ("f1", "กรุงเทพ", "กรุงเทพ", 1),
        ("f1", "?", "+", 0),
        ("exit-code", "", None, 1),
    ],
)
def test_built_in_rewards(reward, answer, expected, value):
    assert score(reward, answer, expected) == [Reward(value)]


NEGATIVES = [
    "-40.5",
    "(40.5)",
    "40.5-",
    "\u201340.5",
    "\u221240.5",
    "\u201440.5",
    "\uff0d40.5",
    "40.5\u2013",
    "-$ 40.50",
]
NEGATIVES += ["($40.50)", "$\xa0(40.50)", "(40.5%)", "(40.5) USD", "40.5- EUR", "$-40.5", "minus 40.5", "Negative 40.5"]
ERRORS = ["#DIV/0!", "#div/0!", "#ДЕЛ/0!", "#N/A", "#VALUE!", "#NAME?", "Err:502", "-1.#IND00", "1.#INF"]


@pytest.mark.parametrize("written", NEGATIVES)
def test_a_negative_number_keeps_its_sign_in_a_task_and_in_an_answer(written):
    assert [numeric(written, "-40.5"), numeric("-40.5", written)] == [1, 1]
    assert [numeric(written, "40.5"), numeric("40.5", written)] == [0, 0]


@pytest.mark.parametrize(
    "answer",
    [
        *("pages 10\u201312", "pages 10-12", "$10\u2013$12", "10%\u201312%", "a 12-year term", "twelve (12)", "- 12"),
        *("**Answer**\u201412", "Answer \u2013 12", "12 - as I said", "20 minus 12", "It was #DIV/0!, now 12", "#12!"),
    ],
)
def test_a_dash_or_bracket_that_is_punctuation_is_no_minus(answer):
    assert numeric(answer, "12") == 1


@pytest.mark.parametrize("error", ERRORS)
def test_a_spreadsheets_error_is_no_number(error):
    assert numeric(f"1 / 0 = {error}", ["0", "1", "-1", "502"]) == 0


@pytest.mark.parametrize("cell", [*ERRORS, "- 40.5", "40.5 -", "total (40.5)"])
def test_a_task_that_expects_an_error_or_an_unclear_sign_is_refused_by_name(cell):
    with pytest.raises(InputError, match=r"Task seven cannot be scored.*is not one number"):
        Scorer(Settings(reward="numeric")).check([Task("seven", {"answer": cell})])


def function(tmp_path, source):
    (tmp_path / "a_neighbour.py").write_text("BONUS = 2")
    (tmp_path / "reward.py").write_text(source)
    return f"{tmp_path}/reward.py:score"


def test_a_class_is_refused_as_a_reward(tmp_path):
    source = "class Grader:\n def __call__(self, answer): return 1\nscore = Grader"
    with pytest.raises(InputError, match=r"The reward Grader is a class.*`Grader\(\)`"):
        score(function(tmp_path, source), "1")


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
        assert isinstance(failure, Unscorable) and reason in str(failure), failure
