"""A connection to a run's store, and what is stored about the run as a whole."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from lightning_rl.errors import InputError
from lightning_rl.store.connection import (
    FILE,
    Connection,
    Row,
    exists,
    lost_store,
    newest_saved_version,
    pointer,
    transaction,
)
from lightning_rl.store.history import RunStatus, Tallies
from lightning_rl.store.sqlite import Sqlite
from lightning_rl.store.state import RunState


def _connect(run_dir: Path, create: bool, url: str | None = None) -> Connection:
    own = pointer(run_dir).get("url")
    if url and url != own and exists(run_dir):
        raise InputError(f"{run_dir} keeps its store in {own or FILE}. Leave out --store, or choose another --run-dir.")
    if url := url or own:
        try:
            from lightning_rl.store.postgres import Postgres
        except ImportError:
            raise InputError("A PostgreSQL store needs psycopg. Install this project's `postgres` extra.") from None
        return Postgres(url, create)
    if not (exists(run_dir) and (run_dir / FILE).stat().st_size) and newest_saved_version(run_dir):
        raise lost_store(run_dir, f"The store {run_dir / FILE} is {'empty' if exists(run_dir) else 'missing'}")
    if not create and not exists(run_dir):
        raise InputError(f"{run_dir} is not a run directory: it has no {FILE}.")
    return Sqlite(run_dir / FILE)


class Database:
    """One connection. Any number of processes may each have their own."""

    def __init__(self, run_dir: Path, create: bool = False, url: str | None = None) -> None:
        """`url` names the database of a directory that may not know it yet."""
        self.db = _connect(run_dir, create, url)
        self.state = RunState(self.db)

    def close(self) -> None:
        self.db.close()

    def transaction(self, durable: bool = False, writes: bool = True) -> AbstractContextManager[None]:
        return transaction(self.db, durable, writes)

    def query(self, statement: str, *values: Any) -> list[Row]:
        return self.db.execute(statement, values)

    def tallies(self) -> Tallies:
        rows = self.query("SELECT * FROM tallies")
        skipped = {row["reason"]: row["calls"] for row in rows if row["calls"]}
        return {
            "calls": {"recorded": sum(skipped.values()), "trainable": skipped.pop("", 0), "skipped": skipped},
            "usage": {name: sum(row[name] for row in rows) for name in ("input_tokens", "output_tokens", "cost")},
        }

    def add_usage(self, input_tokens: int, cost: float, output_tokens: int = 0) -> None:
        """Counts what was spent on embeddings and on writing instructions, which are not an agent's calls.

        Their row has the name that stores already have for the first kind.
        """
        self.db.execute(
            """INSERT INTO tallies VALUES ('embeddings', 0, ?1, ?3, ?2) ON CONFLICT (reason) DO UPDATE
            SET input_tokens = tallies.input_tokens + ?1, output_tokens = tallies.output_tokens + ?3,
                cost = tallies.cost + ?2""",
            (input_tokens, cost, output_tokens),
        )

    def status(self, recent: int = 2**62) -> RunStatus:
        state = self.state
        with self.transaction(writes=False):  # one moment's view of a run that is going on
            steps = state.steps.read(recent)
            return {
                "step": steps[-1]["step"] if steps else 0,
                "policy_version": state.latest_version,
                **self.tallies(),
                "evals": state.evaluations.read(recent),
                "steps": steps,
                "served_version": state.promoted[-1],
                "decisions": state.decisions.read(recent),
                "best": state.best_version,
                "dropping": state.dropping,
            }
