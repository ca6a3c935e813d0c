"""The connection to a run's SQLite file, and what is stored about the run as a whole."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import orjson

from lightning_rl.errors import InputError
from lightning_rl.records import Json, PolicyVersion, Release, Serving
from lightning_rl.store.schema import migrate

StoreError = sqlite3.OperationalError
"""The store cannot be used just now: the disk is full, or another writer holds it too long."""

FILE = "store.sqlite"
LOCK_SECONDS = 20


class Database:
    """One connection. Any number of processes may each have their own."""

    def __init__(self, run_dir: Path, create: bool = False) -> None:
        if not create and not (run_dir / FILE).is_file():
            raise InputError(f"{run_dir} is not a run directory: it has no {FILE}.")
        try:
            self._db = sqlite3.connect(
                run_dir / FILE, timeout=LOCK_SECONDS, isolation_level=None, check_same_thread=False
            )
            self._db.row_factory = sqlite3.Row
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute("PRAGMA synchronous = NORMAL")
            self._db.execute("PRAGMA secure_delete = ON")  # or a moved row leaves a copy that deletion cannot find
            migrate(self._db)
        except sqlite3.DatabaseError as error:
            raise InputError(f"Cannot open {run_dir / FILE}: {error}.") from None

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def transaction(self, durable: bool = False) -> Iterator[None]:
        """All or nothing; one inside another joins it. Any commit survives a crash, a durable one a power cut too."""
        if self._db.in_transaction:
            yield
            return
        if durable:
            self._db.execute("PRAGMA synchronous = FULL")
        try:
            self._db.execute("BEGIN IMMEDIATE")
            yield
            self._db.execute("COMMIT")
        finally:
            if self._db.in_transaction:  # after a full disk, SQLite has already rolled back
                self._db.execute("ROLLBACK")
            if durable:
                self._db.execute("PRAGMA synchronous = NORMAL")

    def query(self, statement: str, *values: Any) -> list[sqlite3.Row]:
        return self._db.execute(statement, values).fetchall()

    def get(self, key: str, default: Any = None) -> Any:
        row = self._db.execute("SELECT value FROM state WHERE key = ?", (key,)).fetchone()
        return orjson.loads(row[0]) if row else default

    def put(self, key: str, value: Any) -> None:
        self._db.execute("INSERT OR REPLACE INTO state VALUES (?, ?)", (key, msgspec.json.encode(value)))

    def append(self, kind: str, entry: Any) -> None:
        """Adds to the run's history of a kind: step, eval, version or decision."""
        self._db.execute("INSERT INTO history (kind, body) VALUES (?, ?)", (kind, msgspec.json.encode(entry)))

    def clear(self, *kinds: str) -> None:
        self._db.executemany("DELETE FROM history WHERE kind = ?", [(kind,) for kind in kinds])

    def history(self, kind: str, recent: int = 2**62) -> list[Json]:
        rows = self.query("SELECT body FROM history WHERE kind = ? ORDER BY seq DESC LIMIT ?", kind, recent)
        return [orjson.loads(body) for (body,) in reversed(rows)]

    def latest(self, kind: str) -> Json:
        return next(iter(self.history(kind, 1)), {})

    def versions(self) -> list[PolicyVersion]:
        """Every version so far. A version's number is its place."""
        return msgspec.convert(self.history("version"), list[PolicyVersion]) or [PolicyVersion(0)]

    def serving(self) -> Serving:
        return msgspec.convert(self.get("serving", {}), Serving, str_keys=True)

    def release(self) -> Release:
        return msgspec.convert(self.get("release", {}), Release)

    def promoted(self) -> list[int]:
        """The last of them is in service. Until something has been promoted, that is the latest version."""
        return self.release().promoted or [self.latest("version").get("number", 0)]

    def tallies(self) -> Json:
        rows = self._db.execute("SELECT * FROM tallies").fetchall()
        skipped = {row["reason"]: row["calls"] for row in rows if row["calls"]}
        return {
            "calls": {"recorded": sum(skipped.values()), "trainable": skipped.pop("", 0), "skipped": skipped},
            "usage": {name: sum(row[name] for row in rows) for name in ("input_tokens", "output_tokens", "cost")},
        }

    def add_usage(self, input_tokens: int, cost: float) -> None:
        """Counts what was spent on embeddings, which are not calls."""
        self._db.execute(
            """INSERT INTO tallies VALUES ('embeddings', 0, ?1, 0, ?2)
            ON CONFLICT DO UPDATE SET input_tokens = input_tokens + ?1, cost = cost + ?2""",
            (input_tokens, cost),
        )

    def status(self, recent: int = 2**62) -> Json:
        self._db.execute("BEGIN")  # one moment's view of a run that is going on
        with self._db:
            steps, evals = self.history("step", recent), self.history("eval", recent)
            return {
                "step": steps[-1]["step"] if steps else 0,
                "policy_version": self.latest("version").get("number", 0),
                **self.tallies(),
                "evals": evals,
                "steps": steps,
                "served_version": self.promoted()[-1],
                "decisions": self.history("decision", recent),
                "best": self.get("best"),
                "dropping": self.get("dropping"),
            }
