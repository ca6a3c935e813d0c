"""What the store needs from a database, and how a run directory names its own.

Statements are written once, in the SQL that SQLite and PostgreSQL share. Both let one transaction write at a time.
"""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from lightning_rl.errors import InputError, StoreError

FILE, POINTER = "store.sqlite", "store.json"
LOCK_SECONDS = 20

Row = Any
"""Its values by place or by name."""


class Busy(StoreError):
    """Another transaction is writing."""


class Connection(Protocol):
    """What SQLite and PostgreSQL each provide."""

    dialect: str

    @property
    def in_transaction(self) -> bool: ...

    def execute(self, statement: str, values: Sequence[Any] = ()) -> list[Row]:
        """Parameters are `?` or `?N`."""

    def executemany(self, statement: str, rows: Iterable[Sequence[Any]]) -> None: ...

    def begin(self, writes: bool = True, durable: bool = False) -> None: ...

    def never_wait(self) -> None:
        """From now on `begin` raises Busy at once."""

    def claim(self) -> bool:
        """Whether no other run directory's trainer has the store. If so, this one has it until it closes."""

    def purge(self) -> None:
        """Overwrites what deletions have left behind, as far as the database allows."""

    def close(self) -> None: ...


@contextmanager
def transaction(db: Connection, durable: bool = False, writes: bool = True) -> Iterator[None]:
    """All or nothing; one inside another joins it. Any commit survives a crash, a durable one a power cut too."""
    if db.in_transaction:
        yield
        return
    try:
        db.begin(writes, durable)
        yield
        db.execute("COMMIT")
    finally:
        if db.in_transaction:  # after a full disk or a lost connection, it has already been rolled back
            db.execute("ROLLBACK")


def newest_saved_version(run_dir: Path) -> int:
    return max((int(each.name) for each in (run_dir / "versions").glob("*") if each.name.isdigit()), default=0)


def lost_store(run_dir: Path, problem: str) -> InputError:
    """A new store would begin at step 0, and write over what was trained."""
    newest = run_dir / "versions" / str(newest_saved_version(run_dir))
    return InputError(
        f"{problem}, though {newest} holds trained weights. Nothing was changed. Restore the store from a backup, "
        f"or go on in a new --run-dir with --start-from {newest / 'adapter'}."
    )


def exists(run_dir: Path) -> bool:
    return (run_dir / FILE).is_file() or (run_dir / POINTER).is_file()


def pointer(run_dir: Path) -> dict[str, Any]:
    """The `url` of the directory's database, and the `id` by which that knows the directory. Empty with SQLite."""
    try:
        found = json.loads((run_dir / POINTER).read_bytes()) if (run_dir / POINTER).is_file() else {}
        if found and (found["format"] > 1 or not found["url"]):
            raise ValueError("it is from a newer lightning-rl, so upgrade to open it")
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read {run_dir / POINTER}: {error}.") from None
    return found


def point(run_dir: Path, url: str) -> None:
    """Makes the directory remember its database."""
    if not pointer(run_dir):
        with (draft := run_dir / f"{POINTER}.draft").open("w") as file:
            print(json.dumps({"format": 1, "url": url, "id": os.urandom(8).hex()}), file=file, flush=True)
            os.fsync(file)
        draft.replace(run_dir / POINTER)
