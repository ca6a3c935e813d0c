"""Writes MAWPS's training and test tasks, each with its equation as a call of the calculator, and SVAMP's tasks."""

import argparse
import csv
import io
import json
import re
import sys
from pathlib import Path
from urllib.request import urlopen

SOURCE = "https://raw.githubusercontent.com/arkilpatel/SVAMP/main"
FILES = {"train.csv": "data/cv_mawps/fold0/", "dev.csv": "data/cv_mawps/fold0/", "SVAMP.json": ""}


def fetch(folder, name):
    address = (folder / name).resolve().as_uri() if folder else f"{SOURCE}/{FILES[name]}{name}"
    try:
        with urlopen(address, timeout=60) as response:
            return response.read().decode()
    except OSError as error:
        sys.exit(f"Could not read {address}: {error}\nPut {', '.join(FILES)} in a folder, and name it with --from.")


def infix(words, is_outermost=True):
    """Takes one expression in prefix form off the front of the list."""
    if (word := words.pop(0)) not in ("+", "-", "*", "/"):
        return word.removesuffix(".0")
    expression = f"{infix(words, False)} {word} {infix(words, False)}"
    return expression if is_outermost else f"({expression})"


def task(row):
    numbers = [number.removesuffix(".0") for number in row["Numbers"].split()]
    question, equation = (
        re.sub(r"number(\d+)", lambda name: numbers[int(name[1])], row[column]) for column in ("Question", "Equation")
    )
    call = {"function": {"name": "calculate", "arguments": {"expression": infix(equation.split())}}}
    return {"question": question, "answer": row["Answer"], "solution": {"role": "assistant", "tool_calls": [call]}}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--from", dest="folder", type=Path, help="a folder with the authors' files, to download nothing"
    )
    folder = parser.parse_args().folder
    files = {
        name: [task(row) for row in csv.DictReader(io.StringIO(fetch(folder, source)))]
        for name, source in (("train", "train.csv"), ("test", "dev.csv"))
    }
    files["svamp"] = [
        {"question": f"{row['Body']} {row['Question']}", "answer": row["Answer"]}
        for row in json.loads(fetch(folder, "SVAMP.json"))
    ]
    for name, rows in files.items():
        Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        print(f"{name}.jsonl: {len(rows)} rows")
