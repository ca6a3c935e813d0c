"""Generates train.jsonl and held_out.jsonl: twelve kinds of question, with no question and no query in both files."""

import json
import math
import random
from pathlib import Path

from database import CITIES, DEPARTMENTS, NAMES

HELD_OUT, TRAIN = 17, 30  # of each kind
VALUES = {
    "name": NAMES[1:],
    "department": DEPARTMENTS,
    "city": CITIES,
    "age": range(25, 60),
    "salary": range(35_000, 95_000, 1000),
}
KINDS = [
    ("name", "city", "name = '{}'", ["Which city does {} live in?", "What is {}'s city?"]),
    ("name", "age", "name = '{}'", ["How old is {}?", "What is the age of {}?"]),
    ("name", "department", "name = '{}'", ["Which department is {} in?", "What department does {} work in?"]),
    (
        "department",
        "COUNT(*)",
        "department = '{}'",
        [
            "How many employees are in the {} department?",
            "How many people work in the {} department?",
            "Count the employees in the {} department.",
            "What is the number of employees in the {} department?",
            "How many employees does the {} department have?",
        ],
    ),
    (
        "city",
        "COUNT(*)",
        "city = '{}'",
        [
            "How many employees live in {}?",
            "How many people are based in the city of {}?",
            "Count the employees who live in {}.",
            "What is the number of employees in the city of {}?",
        ],
    ),
    (
        "city",
        "name",
        "city = '{}'",
        [
            "List the names of employees who live in {}.",
            "What are the names of the employees in the city of {}?",
            "Name the employees based in {}.",
            "Give the names of everyone who lives in {}.",
        ],
    ),
    (
        "department",
        "AVG(salary)",
        "department = '{}'",
        [
            "What is the average salary in the {} department?",
            "Give the average salary of the {} department.",
            "Find the average salary for the {} department.",
            "On average, what salary does the {} department pay?",
            "Show the {} department's average salary.",
        ],
    ),
    (
        "city",
        "MAX(salary)",
        "city = '{}'",
        [
            "What is the highest salary in the city of {}?",
            "Give the maximum salary of employees who live in {}.",
            "Find the highest salary among employees in {}.",
            "What is the maximum salary in {}?",
        ],
    ),
    (
        "department",
        "MIN(age)",
        "department = '{}'",
        [
            "What is the lowest age in the {} department?",
            "Give the minimum age of the {} department.",
            "Find the minimum age for the {} department.",
            "What is the minimum age of employees in the {} department?",
            "Show the {} department's lowest age.",
        ],
    ),
    (
        "age",
        "COUNT(*)",
        "age > {}",
        ["How many employees are older than {}?", "Count the employees with an age above {}."],
    ),
    (
        "age",
        "name",
        "age < {}",
        ["List the names of employees younger than {}.", "Name the employees with an age below {}."],
    ),
    (
        "salary",
        "name",
        "salary > {}",
        ["List the names of employees who earn more than {}.", "Name the employees with a salary above {}."],
    ),
]


def splits():
    rng, train, held_out = random.Random(0), [], []
    for column, selected, condition, phrasings in KINDS:
        values, count = rng.sample(VALUES[column], len(VALUES[column])), math.ceil(HELD_OUT / len(phrasings))
        for split, own_values, size in ((held_out, values[:count], HELD_OUT), (train, values[count:], TRAIN)):
            tasks = [
                {
                    "question": phrasing.format(value),
                    "sql": f"SELECT {selected} FROM employees WHERE {condition.format(value)};",
                }
                for value in own_values
                for phrasing in phrasings
            ]
            split += rng.sample(tasks, min(size, len(tasks)))
    return train, held_out


if __name__ == "__main__":
    for name, tasks in zip(("train.jsonl", "held_out.jsonl"), splits(), strict=True):
        Path(__file__).with_name(name).write_text("".join(json.dumps(task) + "\n" for task in tasks))
