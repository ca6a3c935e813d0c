"""The store as a file in the run directory.

Its format is the number of migrations applied: append one, here and in postgres.py, and never edit one.
"""

import sqlite3
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from lightning_rl.errors import InputError, StoreError
from lightning_rl.store.connection import LOCK_SECONDS, Busy, Row, pending

MIGRATIONS = [
    [
        "CREATE TABLE state (key TEXT PRIMARY KEY, value BLOB NOT NULL)",
        """CREATE TABLE episodes (
            seq INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, task_id TEXT NOT NULL, phase TEXT NOT NULL,
            group_id TEXT NOT NULL, member INTEGER NOT NULL, attempt INTEGER NOT NULL, policy_version INTEGER NOT NULL,
            seed INTEGER, status TEXT NOT NULL, fault TEXT, error TEXT, answer TEXT, exit_code INTEGER, stderr TEXT,
            turns INTEGER NOT NULL, trained_step INTEGER, key_hash TEXT, trace_id TEXT NOT NULL, span_id TEXT NOT NULL,
            started REAL NOT NULL, ended REAL, recorded INTEGER NOT NULL DEFAULT 0, last_call REAL)""",
        "CREATE INDEX episodes_by_group ON episodes (group_id)",
        "CREATE INDEX episodes_running ON episodes (phase, last_call) WHERE status = 'running'",
        "CREATE TABLE nodes (id INTEGER PRIMARY KEY, hash BLOB NOT NULL UNIQUE, parent INTEGER, data BLOB NOT NULL)",
        """CREATE TABLE calls (
            id INTEGER PRIMARY KEY AUTOINCREMENT, episode_id TEXT NOT NULL, place INTEGER NOT NULL,
            response_id TEXT NOT NULL, policy_version INTEGER, skipped TEXT, advantage REAL,
            messages INTEGER, tools INTEGER, prompt_ids INTEGER, response_ids BLOB NOT NULL, logprobs BLOB NOT NULL,
            input_tokens INTEGER NOT NULL, output_tokens INTEGER NOT NULL, cost REAL, detail BLOB NOT NULL)""",
        "CREATE UNIQUE INDEX calls_by_episode ON calls (episode_id, place)",
        "CREATE INDEX calls_by_response ON calls (response_id)",
        """CREATE TABLE rewards (
            episode_id TEXT NOT NULL, response_id TEXT NOT NULL, agent TEXT NOT NULL, name TEXT NOT NULL,
            value REAL NOT NULL, PRIMARY KEY (episode_id, response_id, agent, name)) WITHOUT ROWID""",
        # What a later call can be recognised by, when nothing names its episode.
        """CREATE TABLE marks (
            mark BLOB NOT NULL, episode_id TEXT NOT NULL, PRIMARY KEY (mark, episode_id)) WITHOUT ROWID""",
        """CREATE TABLE spans (
            trace_id TEXT NOT NULL, span_id TEXT NOT NULL, body BLOB NOT NULL, UNIQUE (trace_id, span_id))""",
        "CREATE TABLE history (seq INTEGER PRIMARY KEY, kind TEXT NOT NULL, body BLOB NOT NULL)",
        "CREATE INDEX history_by_kind ON history (kind)",
        # Running totals, so that `status` never scans the calls. The reason of a trainable call is ''.
        """CREATE TABLE tallies (
            reason TEXT PRIMARY KEY, calls INTEGER NOT NULL, input_tokens INTEGER NOT NULL DEFAULT 0,
            output_tokens INTEGER NOT NULL DEFAULT 0, cost REAL NOT NULL DEFAULT 0)""",
        """CREATE TRIGGER tally_new AFTER INSERT ON calls BEGIN
            INSERT INTO tallies
            VALUES (coalesce(new.skipped, ''), 1, new.input_tokens, new.output_tokens, coalesce(new.cost, 0))
            ON CONFLICT DO UPDATE SET calls = calls + 1, input_tokens = input_tokens + excluded.input_tokens,
                output_tokens = output_tokens + excluded.output_tokens, cost = cost + excluded.cost;
        END""",
        """CREATE TRIGGER tally_skip AFTER UPDATE OF skipped ON calls BEGIN
            UPDATE tallies SET calls = calls - 1 WHERE reason = coalesce(old.skipped, '');
            INSERT INTO tallies (reason, calls) VALUES (coalesce(new.skipped, ''), 1)
            ON CONFLICT DO UPDATE SET calls = calls + 1;
        END""",
    ],
    [
        # Branches
        "ALTER TABLE episodes ADD parent_id TEXT",
        "ALTER TABLE episodes ADD branch_point INTEGER",
        "ALTER TABLE episodes ADD by_surprise INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE episodes ADD diverged INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE episodes ADD call_limit INTEGER",
        # Live learning. `due` is when an episode that still awaits its step was last rewarded.
        "ALTER TABLE episodes ADD due REAL",
        "CREATE INDEX episodes_due ON episodes (due) WHERE due IS NOT NULL",
        """UPDATE episodes SET due = started
        WHERE phase = 'live' AND EXISTS (SELECT 1 FROM rewards WHERE episode_id = episodes.id)""",
        "CREATE INDEX episodes_by_time ON episodes (phase, started)",
        # Judges
        "ALTER TABLE rewards ADD reason TEXT",
        "ALTER TABLE rewards ADD judge TEXT",
        """CREATE TABLE verdicts (
            key TEXT NOT NULL, episode_id TEXT NOT NULL, body BLOB NOT NULL, PRIMARY KEY (key, episode_id))""",
        "CREATE INDEX verdicts_by_episode ON verdicts (episode_id)",
        # Deletion. `uses` counts a node's children and the calls that end at it.
        "ALTER TABLE nodes ADD uses INTEGER NOT NULL DEFAULT 1",
        """UPDATE nodes SET uses = counted.uses FROM (
            SELECT node, count(*) AS uses FROM (
                SELECT parent AS node FROM nodes UNION ALL SELECT messages FROM calls
                UNION ALL SELECT tools FROM calls UNION ALL SELECT prompt_ids FROM calls)
            GROUP BY node) AS counted WHERE id = counted.node""",
        "CREATE INDEX marks_by_episode ON marks (episode_id)",
        """CREATE TRIGGER tally_gone AFTER DELETE ON calls BEGIN
            UPDATE tallies SET calls = calls - 1 WHERE reason = coalesce(old.skipped, '');
        END""",
    ],
    [
        # The dashboard's filters. None of these is touched when a call is stored.
        "CREATE INDEX episodes_by_task ON episodes (task_id)",
        "CREATE INDEX episodes_by_step ON episodes (trained_step) WHERE trained_step IS NOT NULL",
        "CREATE INDEX episodes_evaluated ON episodes (policy_version) WHERE phase = 'eval'",
    ],
    [
        # Spans may come before their episode, or have none, and must still be deleted and expire.
        "ALTER TABLE spans ADD episode_id TEXT",
        "ALTER TABLE spans ADD stored REAL",
        "UPDATE spans SET stored = strftime('%s')",
        "CREATE INDEX spans_by_episode ON spans (episode_id)",
        "CREATE INDEX spans_by_time ON spans (stored)",
    ],
    [
        # Episodes that wait for a worker, or that one holds
        """CREATE TABLE leases (
            seq INTEGER PRIMARY KEY, episode_id TEXT NOT NULL UNIQUE, job BLOB NOT NULL, holder TEXT,
            beats INTEGER NOT NULL DEFAULT 0, result BLOB)""",
        "CREATE INDEX leases_by_holder ON leases (holder, seq)",
        "CREATE INDEX leases_done ON leases (seq) WHERE result IS NOT NULL",
    ],
]


def _failure(error: sqlite3.DatabaseError) -> Exception:
    if getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY:
        return Busy(error)
    return StoreError(error) if type(error) in (sqlite3.OperationalError, sqlite3.DatabaseError) else error


class Sqlite:
    dialect = "sqlite"

    def __init__(self, file: Path) -> None:
        try:
            self._db = sqlite3.connect(file, timeout=LOCK_SECONDS, isolation_level=None, check_same_thread=False)
            self._db.row_factory, self._durable = sqlite3.Row, False
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute("PRAGMA synchronous = NORMAL")
            self._db.execute("PRAGMA secure_delete = ON")  # or a moved row leaves a copy that deletion cannot find
            if self._pending():
                with self._db:
                    self._db.execute("BEGIN IMMEDIATE")
                    for statement in [*self._pending(), f"PRAGMA user_version = {len(MIGRATIONS)}"]:
                        self._db.execute(statement)
        except sqlite3.DatabaseError as error:
            raise InputError(f"Cannot open {file}: {error}.") from None

    def _pending(self) -> list[str]:
        return pending(MIGRATIONS, self._db.execute("PRAGMA user_version").fetchone()[0])

    @property
    def in_transaction(self) -> bool:
        return self._db.in_transaction

    def execute(self, statement: str, values: Sequence[Any] = ()) -> list[Row]:
        try:
            return self._db.execute(statement, values).fetchall()
        except sqlite3.DatabaseError as error:
            raise _failure(error) from None
        finally:
            if self._durable and not self._db.in_transaction:
                self._durable = False
                self._db.execute("PRAGMA synchronous = NORMAL")

    def executemany(self, statement: str, rows: Iterable[Sequence[Any]]) -> None:
        try:
            self._db.executemany(statement, rows)
        except sqlite3.DatabaseError as error:
            raise _failure(error) from None

    def begin(self, writes: bool = True, durable: bool = False) -> None:
        if durable:
            self._db.execute("PRAGMA synchronous = FULL")
            self._durable = True
        self.execute("BEGIN IMMEDIATE" if writes else "BEGIN")

    def never_wait(self) -> None:
        self.execute("PRAGMA busy_timeout = 0")
        self.execute("PRAGMA wal_autocheckpoint = 4000")

    def claim(self) -> bool:
        return True  # the directory's own lock does it

    def purge(self) -> None:
        self.execute("PRAGMA busy_timeout = 1000")  # it holds up writers while it waits for readers
        self.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        self._db.close()
