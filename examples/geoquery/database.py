"""The GeoQuery database, and the prompt that describes it."""

import sqlite3
from contextlib import closing
from pathlib import Path

DATABASE = Path(__file__).resolve().with_name("geography.sqlite")
INSTRUCTIONS = """Reply with one SQLite query and nothing else. The tables:
state(state_name, population, area, capital, density)
city(city_name, population, state_name)
river(river_name, length, traverse)
border_info(state_name, border)
highlow(state_name, highest_point, highest_elevation, lowest_point, lowest_elevation)
mountain(mountain_name, mountain_altitude, state_name)
lake(lake_name, area, state_name)"""

MAX_STEPS = 5_000_000  # a time limit in SQLite's own steps, so that a busy machine gives the same result
MAX_ROWS = 10_000
MAX_VALUE_BYTES = 10_000
UNBOUNDED_FUNCTIONS = ("printf", "format")  # one call can take many seconds, and counts as one step


def first_messages(question):
    return [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": question}]


def authorise(action, _table, name, *_):
    harmless_call = action == sqlite3.SQLITE_FUNCTION and name not in UNBOUNDED_FUNCTIONS
    allowed = harmless_call or action in (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ)
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


def run_query(query):
    """The set of the query's rows. A model wrote it, so it may only read, and neither for long nor much."""
    if not DATABASE.exists():
        raise FileNotFoundError(f"{DATABASE} is missing. Run prepare.py first.")
    with closing(sqlite3.connect(f"{DATABASE.as_uri()}?mode=ro", uri=True)) as db:
        db.set_authorizer(authorise)
        db.set_progress_handler(lambda: True, MAX_STEPS)
        db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
        rows = db.execute(query).fetchmany(MAX_ROWS + 1)
    if len(rows) > MAX_ROWS:
        raise sqlite3.DataError("too many rows")
    return set(rows)
