"""Execution match: 1 if the agent's query returns the same rows as the reference query."""

import sqlite3
from collections import Counter

from database import run_query


def execution_match(task, answer):
    # Three databases, so that a wrong query cannot pass by happening on the right count.
    try:
        return all(Counter(run_query(answer, seed)) == Counter(run_query(task["sql"], seed)) for seed in range(3))
    except (sqlite3.Error, ValueError):
        return 0
