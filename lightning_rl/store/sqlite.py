"""The store as a file in the run directory."""

import sqlite3
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from lightning_rl.errors import InputError, StoreError
from lightning_rl.store import schema
from lightning_rl.store.connection import LOCK_SECONDS, Busy, Row


def _explained(error: sqlite3.DatabaseError, file: Path) -> str:
    if getattr(error, "sqlite_errorcode", 0) & 0xFF not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        return str(error)
    return (
        f"{file} is damaged ({error}). Restore it from a backup, or go on in a new --run-dir with --start-from "
        f"an adapter in {file.parent / 'versions'}"
    )


def _failure(error: sqlite3.DatabaseError, file: Path) -> Exception:
    if getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY:
        return Busy(error)
    is_the_files = type(error) in (sqlite3.OperationalError, sqlite3.DatabaseError)
    return StoreError(_explained(error, file)) if is_the_files else error


class Sqlite:
    """A `Connection` to the file, which it migrates if need be."""

    dialect = "sqlite"

    def __init__(self, file: Path) -> None:
        self._file = file
        try:
            self._db = sqlite3.connect(file, timeout=LOCK_SECONDS, isolation_level=None, check_same_thread=False)
            self._db.row_factory, self._durable = sqlite3.Row, False
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute("PRAGMA synchronous = NORMAL")
            self._db.execute("PRAGMA secure_delete = ON")  # or a moved row leaves a copy that deletion cannot find
            if self._pending():
                self._migrate()
        except sqlite3.DatabaseError as error:
            raise InputError(f"Cannot open {file}: {_explained(error, file)}.") from None

    def _pending(self) -> list[str]:
        return schema.pending(self._db.execute("PRAGMA user_version").fetchone()[0])

    def _migrate(self) -> None:
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            for statement in self._pending():
                self._db.execute(statement.replace("BIGINT", "INTEGER"))
            for name, (event, body) in schema.TRIGGERS.items():
                self._db.execute(f"DROP TRIGGER IF EXISTS {name}")
                self._db.execute(f"CREATE TRIGGER {name} AFTER {event} BEGIN {body} END")
            self._db.execute(f"PRAGMA user_version = {len(schema.MIGRATIONS)}")

    @property
    def in_transaction(self) -> bool:
        return self._db.in_transaction

    def execute(self, statement: str, values: Sequence[Any] = ()) -> list[Row]:
        try:
            return self._db.execute(statement, values).fetchall()
        except sqlite3.DatabaseError as error:
            raise _failure(error, self._file) from None
        finally:
            if self._durable and not self._db.in_transaction:
                self._durable = False
                self._db.execute("PRAGMA synchronous = NORMAL")

    def executemany(self, statement: str, rows: Iterable[Sequence[Any]]) -> None:
        try:
            self._db.executemany(statement, rows)
        except sqlite3.DatabaseError as error:
            raise _failure(error, self._file) from None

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
