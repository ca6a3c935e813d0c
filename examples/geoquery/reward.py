"""Execution match: 1 if the agent's query selects the same set of rows as the reference query."""

import sqlite3

from database import run_query


def same_rows(task, answer):
    expected = run_query(task["sql"])
    try:
        return run_query(answer) == expected
    except sqlite3.Error:  # also a query that writes, runs too long or selects too much
        return False
