"""A small SQLite database of generated employees."""

import random
import sqlite3
from contextlib import closing

SCHEMA = "CREATE TABLE employees (name TEXT, department TEXT, city TEXT, age INTEGER, salary INTEGER);"
NAMES = """Omar Alice Bruno Chen Dana Emil Farah Gita Hans Iris Jamal Kate Luis Maya Nina Oscar Priya Quinn Rosa Sam
Tara Umar Vera Will Xena Yusuf Zoe Adam Bella Carl Diana Eric Fiona George Helen Ivan Julia Kevin Laura Mark Nora
Paul Rita Simon Tina Victor Wendy Anna Boris Clara David Emma Frank Gina Henry Irene Jack Karen Leo
Maria""".split()  # noqa: SIM905
DEPARTMENTS = [
    "Sales",
    "Finance",
    "Marketing",
    "Support",
    "Design",
    "Legal",
    "Research",
    "Security",
    "Logistics",
    "Quality",
]
CITIES = [
    "Paris",
    "London",
    "Berlin",
    "Madrid",
    "Rome",
    "Tokyo",
    "Boston",
    "Dublin",
    "Oslo",
    "Lisbon",
    "Vienna",
    "Cairo",
]


def connect(seed=0):
    """Each seed gives other rows."""
    rng = random.Random(seed)
    rows = [
        (name, rng.choice(DEPARTMENTS), rng.choice(CITIES), rng.randint(21, 65), rng.randrange(30_000, 100_000, 10))
        for name in NAMES
    ]
    db = sqlite3.connect(":memory:")
    db.execute(SCHEMA)
    db.executemany("INSERT INTO employees VALUES (?, ?, ?, ?, ?)", rows)
    return db


def run_query(query, seed=0):
    """The query's rows. The model wrote it, so it may only read, and not for long."""
    reading = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION)
    with closing(connect(seed)) as db:
        db.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in reading else sqlite3.SQLITE_DENY)
        db.set_progress_handler(lambda: True, 1_000_000)
        return db.execute(query).fetchall()
