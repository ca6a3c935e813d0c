"""Writes the database, the tasks of each split, and the training split as chats for `lightning-rl sft`."""

import argparse
import json
import re
import sqlite3
import sys
from pathlib import Path
from urllib.request import urlopen

from database import DATABASE, first_messages, run_query

SOURCE = "https://raw.githubusercontent.com/jkkummerfeld/text2sql-data/master/data"
QUESTIONS_FILE, DATABASE_FILE = "geography.json", "geography-db.added-in-2020.sqlite"


def fetch(source, name):
    try:
        if not source.startswith(("http://", "https://")):
            return Path(source, name).read_bytes()
        with urlopen(f"{source}/{name}", timeout=60) as response:
            return response.read()
    except OSError as error:
        sys.exit(
            f"Could not read {name} from {source}: {error}\n"
            f"Put {QUESTIONS_FILE} and {DATABASE_FILE} in a folder, and name it with --from."
        )


def rows_of(sql):
    try:
        return run_query(sql)
    except sqlite3.Error:
        return set()


def filled(text, values):
    return re.sub(r"\w+", lambda word: values.get(word[0], word[0]), text)


def spellings(sql):
    """The query in lower case, shortest first: with bare columns, with tables' names, and with its aliases."""
    sql = re.sub(r"(?<=\() | (?=[),])| ?;$", "", sql.lower().replace('"', "'"))
    plain = re.sub(r"\b(\w+) as \1alias\d+", r"\1", sql)
    yield re.sub(r"\w+alias\d+\.", "", plain)
    yield re.sub(r"alias\d+\.", ".", plain)
    yield sql


def tasks_by_split(entries):
    """Leaves out a question whose query selects nothing, since most wrong queries would match it."""
    splits = {"train": [], "dev": [], "test": []}
    for entry in entries:
        examples = {variable["name"]: variable["example"] for variable in entry["variables"]}
        for sentence in entry["sentences"]:
            values = examples | sentence["variables"]
            sql = filled(entry["sql"][0], values)
            if rows := rows_of(sql):
                shortest = next((each for each in spellings(sql) if rows_of(each) == rows), sql)
                question = filled(sentence["text"], values)
                splits[sentence["question-split"]].append({"question": question, "sql": shortest})
    return splits


def chat(task):
    return {"messages": [*first_messages(task["question"]), {"role": "assistant", "content": task["sql"]}]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--from", dest="source", metavar="FOLDER", default=SOURCE, help="a folder or URL with the authors' two files"
    )
    source = parser.parse_args().source
    entries = json.loads(fetch(source, QUESTIONS_FILE))
    DATABASE.write_bytes(fetch(source, DATABASE_FILE))
    files = tasks_by_split(entries)
    files["demonstrations"] = [chat(task) for task in files["train"]]
    files["tenth"] = [
        task | {"reference": task["sql"]} if place % 10 == 0 else task for place, task in enumerate(files["train"])
    ]
    files["tenth_demonstrations"] = files["demonstrations"][::10]
    for name, rows in files.items():
        DATABASE.with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        print(f"{name}.jsonl: {len(rows)} rows")
