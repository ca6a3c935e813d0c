"""The GeoQuery example, on a few questions and a database in the shape of the public files."""

import json
import shlex
import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from lightning_rl.commands.arguments import parse
from lightning_rl.commands.handlers import settings_from

EXAMPLE = Path(__file__).parents[1] / "examples/geoquery"
DATABASE = """
CREATE TABLE town (name TEXT, people INT, region TEXT);
INSERT INTO town VALUES ('ash', 10, 'north'), ('elm', 30, 'north'), ('oak', 20, 'south');
CREATE TABLE region (name TEXT, seat TEXT);
INSERT INTO region VALUES ('north', 'ash');
"""
COUNT = 'SELECT COUNT( TOWNalias0.NAME ) FROM TOWN AS TOWNalias0 WHERE TOWNalias0.REGION = "region0" ;'
SEATS = (
    "SELECT TOWNalias0.PEOPLE FROM TOWN AS TOWNalias0 , REGION AS REGIONalias0 "
    "WHERE REGIONalias0.SEAT = TOWNalias0.NAME ;"
)
SELF_JOIN = "SELECT TOWNalias0.NAME FROM TOWN AS TOWNalias0 , TOWN AS TOWNalias1 WHERE TOWNalias1.PEOPLE = 10 ;"
NOTHING = 'SELECT TOWNalias0.NAME FROM TOWN AS TOWNalias0 WHERE TOWNalias0.REGION = "west" ;'
QUESTIONS = [
    (COUNT, "train", "towns in region0", {"region0": "south"}),
    (COUNT, "dev", "towns up there", {}),
    (SEATS, "test", "people of seats", {}),
    (SELF_JOIN, "test", "every town", {}),
    (NOTHING, "train", "towns out west", {}),
]


@pytest.fixture
def example(tmp_path):
    """A copy of the example as a clone has it, with the authors' two files in `source`."""
    folder = Path(
        shutil.copytree(EXAMPLE, tmp_path / "e", ignore=shutil.ignore_patterns("*.jsonl", "*.sqlite", "runs"))
    )
    (folder / "source").mkdir()
    with closing(sqlite3.connect(folder / "source/geography-db.added-in-2020.sqlite")) as db:
        db.executescript(DATABASE)
    entries = [
        {
            "sql": [sql],
            "variables": [{"name": "region0", "example": "north"}],
            "sentences": [{"question-split": split, "text": text, "variables": variables}],
        }
        for sql, split, text, variables in QUESTIONS
    ]
    (folder / "source/geography.json").write_text(json.dumps(entries))
    return folder


def python(folder, *arguments):
    return subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True, check=False)


def rows(folder, name):
    return [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]


def test_downloaded_questions_are_filled_in_split_and_given_their_shortest_query(example):
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=example)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        missing, found = (python(example, "prepare.py", "--from", source) for source in (url, f"{url}/source"))
        server.shutdown()
    assert (missing.returncode, "404" in missing.stderr, "--from" in missing.stderr) == (1, True, True)
    assert found.returncode == 0, found.stderr

    count = "select count(name) from town where region = '{}'"
    assert rows(example, "train") == [{"question": "towns in south", "sql": count.format("south")}]
    assert rows(example, "dev") == [{"question": "towns up there", "sql": count.format("north")}]
    assert [task["sql"] for task in rows(example, "test")] == [
        "select town.people from town, region where region.seat = town.name",
        "select townalias0.name from town as townalias0, town as townalias1 where townalias1.people = 10",
    ]
    (chat,) = rows(example, "demonstrations")
    assert [message["content"] for message in chat["messages"][1:]] == ["towns in south", count.format("south")]
    assert rows(example, "tenth_demonstrations") == [chat]
    assert [task["reference"] for task in rows(example, "tenth")] == [count.format("south")]


def test_only_the_same_set_of_rows_is_rewarded_and_a_runaway_query_is_just_wrong(example):
    scores = {
        "SELECT name FROM town ORDER BY people DESC;": True,
        "select a.name from town a, town b": True,
        "select name from town where people > 10": False,
        "": False,
        "Sure! Here it is": False,
        "delete from town": False,
        "attach 'other.db' as other": False,
        "select count(*) from " + ", ".join(["town"] * 30): False,
        "select a.name from town a, " + ", ".join(["town"] * 10): False,
        "select zeroblob(1000000000)": False,
        "select PRINTF('%.*c', 2000000000, 'x')": False,
        "with recursive n(i) as (select 1 union all select i + 1 from n) select max(i) from n": False,
        "select name from town": True,
    }
    python(example, "prepare.py", "--from", "source")
    script = "import sys, reward; print([reward.same_rows({'sql': 'select name from town'}, a) for a in sys.argv[1:]])"
    assert python(example, "-c", script, *scores).stdout.strip() == str(list(scores.values()))
    assert not (example / "other.db").exists()


def test_the_readmes_commands_are_accepted_and_only_eval_sees_the_test_split(example, monkeypatch):
    python(example, "prepare.py", "--from", "source")
    monkeypatch.chdir(example)
    lines = [line for line in (example / "README.md").read_text().splitlines() if line.startswith("lightning-rl ")]
    used = set()
    for _, command, *flags in map(shlex.split, lines):
        settings = settings_from(parse([command, *flags]))
        used.add((command, settings.tasks.name, settings.eval_tasks.name))
    assert used == {
        ("eval", "test.jsonl", "dev.jsonl"),
        ("train", "train.jsonl", "dev.jsonl"),
        ("plan", "train.jsonl", "dev.jsonl"),
        ("sft", "train.jsonl", "dev.jsonl"),
    }
