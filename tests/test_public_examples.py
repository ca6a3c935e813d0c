"""The Banking77 and word-problem examples, on a few rows in the shape of the public files."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from lightning_rl.episodes.tasks import read_tasks

EXAMPLES = Path(__file__).parents[1] / "examples"
PROBLEMS = """Question,Numbers,Equation,Answer
"Ana has number0 figs , buys number1 and shares them among number2 . How many each ?",4.0 6.0 2.5,/ + number0 number1 number2,4.0
"""  # noqa: E501


def prepare(folder, example, files):
    """Runs a copy of the example's prepare.py on the files, so that it writes into `folder`."""
    (source := folder / "source").mkdir(exist_ok=True)
    for name, text in files.items():
        (source / name).write_text(text)
    command = [sys.executable, shutil.copy(EXAMPLES / example / "prepare.py", folder), "--from", source]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_a_word_problem_gets_its_numbers_and_its_equation_becomes_a_call(tmp_path):
    svamp = json.dumps([{"Body": "Bo has 3 hats.", "Question": "How many?", "Answer": 3.0}])
    result = prepare(tmp_path, "word_problems", {"train.csv": PROBLEMS, "dev.csv": PROBLEMS, "SVAMP.json": svamp})
    assert result.returncode == 0, result.stderr
    task = json.loads((tmp_path / "train.jsonl").read_text())
    assert task["question"] == "Ana has 4 figs , buys 6 and shares them among 2.5 . How many each ?"
    assert task["solution"]["tool_calls"][0]["function"]["arguments"] == {"expression": "(4 + 6) / 2.5"}
    assert json.loads((tmp_path / "svamp.jsonl").read_text()) == {"question": "Bo has 3 hats. How many?", "answer": 3}


def test_bankings_files_are_copied_unchanged_and_a_missing_one_is_named(tmp_path):
    files = {"train.csv": "text,category\nWhere is my card?,card_arrival\n", "test.csv": "text,category\n"}
    missing = prepare(tmp_path, "banking77", files)
    assert missing.returncode == 1 and "source/categories.json" in missing.stderr
    files["categories.json"] = '["card_arrival"]'
    assert prepare(tmp_path, "banking77", files).returncode == 0
    assert {name: (tmp_path / name).read_text() for name in files} == files


def test_the_demo_holds_out_queries_that_it_does_not_train_on():
    folder = Path(__file__).parents[1] / "examples/text_to_sql"
    trained, held_out = (
        {task.fields["sql"] for task in read_tasks(folder / f"{name}.jsonl")} for name in ("train", "held_out")
    )
    assert held_out and not trained & held_out
