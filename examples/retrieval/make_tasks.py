"""Generates train.jsonl and held_out.jsonl, with no person in both."""

import json
import random
from pathlib import Path

from corpus import PEOPLE

QUESTIONS = {
    "birthplace": "Where was {name} born?",
    "home": "{name} lives in which city?",
    "job": "{name} works as what?",
    "employer": "Which company employs {name}?",
    "instrument": "{name} plays which instrument?",
    "sport": "{name} watches which sport?",
}


def questions(people):
    return [
        {"question": text.format(**person), "answer": person[field]}
        for person in people
        for field, text in QUESTIONS.items()
    ]


if __name__ == "__main__":
    people = random.Random(0).sample(PEOPLE, len(PEOPLE))
    for name, rows in (("held_out", questions(people[:34])), ("train", questions(people[34:100]))):
        Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
