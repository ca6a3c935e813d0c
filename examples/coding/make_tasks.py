"""Writes generated repair tasks as Harbor folders, under tasks/. Each is a small function with one bug."""

import argparse
import json
import random
import re
import shutil
import textwrap
from pathlib import Path

import programs
from verify import MODULES, results

NAMES = """
    amount answer bucket buffer candidate chunk current entry figure found holder input_data items measure member
    number outcome payload piece record result sample source subject target total value weight window worker
"""
VERBS, THINGS = "build check compute find get make pick read", "cost grade level rank report score size summary"
FILES = "billing core export helpers orders reports shop stats tools utils"
WORDS = "Apple by Cold dog Elephant fig Green harbour ink Journey kite Lamp mountain"
OPPOSITES = [("max(", "min("), ("upper(", "lower("), ("floor(", "ceil("), ("any(", "all(")]
TEST_SCRIPT = """#!/bin/sh
reward=$(python3 -I /tests/verify.py) || reward=0
echo "$reward" > /logs/verifier/reward.txt
"""


# Each kind of bug gives the broken lines and the sed script that mends them, or None if it does not fit the program.


def misspelt_name(lines, names, rng):
    uses = [(place, name) for place, line in enumerate(lines) for name in names if re.search(rf"\b{name}\b", line)]
    place, name = rng.choice([use for use in uses if any(at < use[0] and it == use[1] for at, it in uses)])
    at = rng.randrange(1, len(name) - 2)
    typo = rng.choice([name[:at] + name[at + 1 :], name[:at] + name[at + 1] + name[at] + name[at + 2 :]])
    return changed(lines, place, typo.join(lines[place].rsplit(name, 1))), f"s/{typo}/{name}/"


def missing_import(lines, names, rng):
    return (lines[1:], f"1i {lines[0]}") if lines[0].startswith("import") else None


def missing_colon(lines, names, rng):
    place = rng.choice([place for place, line in enumerate(lines) if line.endswith(":")])
    return changed(lines, place, lines[place][:-1]), f"{place + 1}s/$/:/"


def missing_return(lines, names, rng):
    return changed(lines, -1, lines[-1].replace("return ", "")), "$s/    /    return /"


def opposite_function(lines, names, rng):
    for right, wrong in OPPOSITES + [pair[::-1] for pair in OPPOSITES]:
        if any(right in line for line in lines):
            return [line.replace(right, wrong) for line in lines], f"s/{wrong[:-1]}/{right[:-1]}/"


def unclosed_bracket(lines, names, rng):
    if places := [place for place, line in enumerate(lines) if line.endswith(")")]:
        place = rng.choice(places)
        return changed(lines, place, lines[place][:-1]), f"{place + 1}s/$/)/"


def changed(lines, place, line):
    (copy := list(lines))[place] = line
    return copy


KNOWN_BUGS = [misspelt_name, missing_import, missing_colon, missing_return, opposite_function]
SPLITS = {
    "train": (programs.TRAIN, KNOWN_BUGS, 600),
    "dev": (programs.DEVELOPMENT, KNOWN_BUGS, 30),
    "test": (programs.TEST, KNOWN_BUGS, 100),
    "new-bug": (programs.TEST, [unclosed_bracket], 30),
}


def argument(kind, rng):
    if kind == "text":
        return " ".join(rng.sample(WORDS.split(), rng.randint(2, 4)))
    return [rng.randint(1, 40) for _ in range(rng.randint(2, 4))] if kind == "numbers" else rng.randint(2, 99)


def symptom(source, function, inputs, expected):
    """What a user would report: the first call that goes wrong. None if none does."""
    for arguments, wanted in zip(inputs, expected, strict=True):
        call = f"{function}({repr(arguments)[1:-1]})"
        try:
            if (got := results(source, function, [arguments])[0]) != wanted:
                return f"{call} returns {got!r}, and should return {wanted!r}."
        except SyntaxError as error:
            return f"Line {error.lineno}: SyntaxError: {error.msg}"
        except NameError as error:
            return f"{call} raises NameError: {error}"


def task_files(program, bug, rng):
    docstring, kinds, body = program
    names, file = rng.sample(NAMES.split(), 4), rng.choice(FILES.split()) + ".py"
    function = f"{rng.choice(VERBS.split())}_{rng.choice(THINGS.split())}"
    body = re.sub(r"\b[A-D]\b", lambda letter: names["ABCD".index(letter[0])], body)
    lines = [f"import {module}" for module in sorted(MODULES) if f"{module}." in body]
    lines += [f"def {function}({', '.join(names[: len(kinds.split())])}):", f"    # {docstring}"]
    lines += textwrap.indent(body, "    ").splitlines()
    inputs = [[argument(kind, rng) for kind in kinds.split()] for _ in range(12)]
    expected = results("\n".join(lines), function, inputs)
    if not (made := bug(lines, names, rng)):
        return None
    source, repair = "\n".join(made[0]) + "\n", made[1]
    if not (report := symptom(source, function, inputs, expected)):
        return None
    return {
        "task.toml": f'[metadata]\nbug = "{bug.__name__}"\n\n[verifier]\ntimeout_sec = 60\n',
        "instruction.md": f"{file} has a bug:\n\n{source}\n{report}\n",
        f"environment/{file}": source,
        "solution/solve.sh": f"#!/bin/sh\nsed -i '{repair}' {file}\n",
        "tests/test.sh": TEST_SCRIPT,
        "tests/verify.py": Path(__file__).with_name("verify.py").read_text(),
        "tests/cases.json": json.dumps({"file": file, "function": function, "inputs": inputs, "expected": expected}),
    }


def write_split(folder, split, count=None):
    choices, bugs, usual = SPLITS[split]
    rng = random.Random(split)
    shutil.rmtree(folder, ignore_errors=True)
    for number in range(count or usual):
        while not (files := task_files(rng.choice(choices), bugs[number % len(bugs)], rng)):
            pass
        for name, text in files.items():
            (path := folder / f"{split}-{number:03}" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", nargs="?", type=Path, default=Path(__file__).with_name("tasks"))
    for split in SPLITS:
        write_split(parser.parse_args().out / split, split)
