"""The store as a schema in a PostgreSQL database, for gateways on several machines."""

import functools
import itertools
import os
import re
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

from lightning_rl.errors import InputError, StoreError, StoreUnreachable
from lightning_rl.store import schema
from lightning_rl.store.connection import LOCK_SECONDS, Busy, Row, transaction
from lightning_rl.system.keys import PASSWORD_VARIABLE, without_parameter

_SCHEMA_WORDS = {
    r"INTEGER PRIMARY KEY( AUTOINCREMENT)?": "bigserial PRIMARY KEY",
    r"\bREAL\b": "float8",
    r"\bBLOB\b": "bytea",
    r" WITHOUT ROWID": "",
    r"UNIQUE \(": "PRIMARY KEY (",
    r"strftime\('%s'\)": "extract(epoch FROM now())",
    r"INDEX \w+ ON": "INDEX ON",  # the server names them, as it did in the first stores
    r"history \(kind\)": "history (kind, seq)",  # SQLite ends every index with the row's number by itself
    r"\(phase, last_call\)": "(phase)",  # or every call would add to each index of its episode
}
"""Where the schema differs here: patterns in SQLite's words, and what takes their place."""
_TRIGGER = """DROP FUNCTION IF EXISTS tally, {0} CASCADE;
    CREATE FUNCTION {0}() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT
        AS $$ BEGIN {2} RETURN NULL; END $$;
    CREATE TRIGGER {0} AFTER {1} FOR EACH ROW EXECUTE FUNCTION {0}()"""
"""From a name, an event and a body. `tally` did the work of them all in format 1."""
_PARSED = r"""CREATE OR REPLACE FUNCTION parsed(bytea) RETURNS jsonb LANGUAGE sql IMMUTABLE
    AS $$ SELECT replace(convert_from($1, 'UTF8'), '\u0000', '\u0001')::jsonb $$"""
"""JSON for searches. PostgreSQL cannot read the escape of a NUL, so that becomes another."""
_PATIENCE = {"connect_timeout": 5, "keepalives_idle": 5, "keepalives_interval": 2, "tcp_user_timeout": 10_000}
"""So that a server whose machine has vanished is noticed within some ten seconds."""
_SHARED_SESSIONS = (
    "a pooler shares the server's sessions among its clients, as PgBouncer does with pool_mode = transaction or "
    "statement. The store keeps its schema and the trainer's lock in a session, so runs could write into each other. "
    "Give it a database entry with pool_mode = session, or the server's own address"
)
_WRITER, _TRAINER = 1, 2
"""The two advisory locks of a schema."""
_ESCAPE = "\uffff"
"""Text cannot hold a NUL, so that is stored as this noncharacter and a 0, and this one doubled."""


@functools.lru_cache(1024)
def _translated(statement: str) -> str:
    """With `$N` for parameters, and without the hints to SQLite's planner."""
    places = itertools.count(1)
    numbered = re.sub(r"\?(\d*)", lambda found: f"${found[1] or next(places)}", statement)
    return re.sub(r" INDEXED BY \w+|(?<= )\+(?=[a-z])", "", numbered)


def _stored(value: Any) -> Any:
    if isinstance(value, str):
        return value.replace(_ESCAPE, 2 * _ESCAPE).replace("\0", _ESCAPE + "0")
    return int(value) if isinstance(value, bool) else value


def _loaded(value: Any) -> Any:
    if isinstance(value, str) and _ESCAPE in value:
        return re.sub(f"{_ESCAPE}([{_ESCAPE}0])", lambda found: "\0" if found[1] == "0" else _ESCAPE, value)
    return value


@functools.lru_cache(1024)
def _row_maker(names: tuple[bytes, ...]) -> Callable[[Sequence[Any]], Row]:
    places = {name.decode(): place for place, name in enumerate(names)}

    class Named(tuple[Any, ...]):
        """A row that, like SQLite's, also gives its values by name."""

        def __getitem__(self, key: Any) -> Any:
            return super().__getitem__(places.get(key, key))

        def keys(self) -> list[str]:
            return list(places)

    return lambda values: Named(map(_loaded, values))


def _shares_sessions(db: psycopg.Connection[Any], connect: Callable[[], psycopg.Connection[Any]]) -> bool:
    """Whether a pooler hands one server process to two clients in turn, or several to one. It changes nothing there."""

    def process(client: psycopg.Connection[Any]) -> int:
        return client.execute("SELECT pg_backend_pid()", prepare=False).fetchall()[0][0]

    if (ours := process(db)) == db.info.backend_pid:  # a pooler makes this number up
        return False
    with connect() as other:
        turns = [(process(db), process(db), process(other), process(other)) for _ in range(2)]
    theirs = turns[0][-1]
    return ours == theirs or set(turns) != {(ours, ours, theirs, theirs)}


class Postgres:
    """A `Connection` to the schema that the URL names, which it migrates if need be."""

    dialect = "postgres"

    def __init__(self, url: str, create: bool) -> None:
        self._url, name = without_parameter(url, "schema")
        self._schema, self._waits, self._claimed = name or "lightning_rl", True, False
        if not re.fullmatch("[a-z_][a-z0-9_]{0,62}", self._schema):
            raise InputError(f"The store's schema {name!r} must be of small letters, digits and underscores.")
        self._lock, self._resting_until = zlib.crc32(self._schema.encode()) >> 1, 0.0
        try:
            self._connect()
            if self._db.info.parameter_status("server_encoding") != "UTF8":
                raise ValueError("its encoding is not UTF8")
            if not (create or self._format()):
                raise ValueError(f"its schema {self._schema} holds no run")
            if schema.pending(self._format()):
                self._migrate()
        except (ValueError, StoreError, psycopg.Error) as error:
            if hasattr(self, "_db"):
                self.close()
            cause = " ".join(str(error).split())
            hint = f" Put the password into {PASSWORD_VARIABLE}." if "password" in cause else ""
            kind = StoreUnreachable if isinstance(error, StoreError | psycopg.OperationalError) else InputError
            raise kind(f"Cannot open the store at {url}: {cause}.{hint}") from None

    def _connect(self) -> None:
        if time.monotonic() < self._resting_until:
            raise StoreError("its server cannot be reached")
        own: dict[str, Any] = {name: value for name, value in _PATIENCE.items() if f"{name}=" not in self._url}
        password = os.environ.get(PASSWORD_VARIABLE) or None
        own |= {"autocommit": True, "password": password, "client_encoding": "UTF8"}
        connect, began = functools.partial(psycopg.connect, self._url, **own), time.monotonic()
        try:
            with ExitStack() as unless_usable:
                db = unless_usable.enter_context(connect())
                if _shares_sessions(db, connect):
                    raise StoreError(_SHARED_SESSIONS)
                unless_usable.pop_all()
        except psycopg.OperationalError:  # a slow failure holds up the caller's loop, so it is not repeated at once
            self._resting_until = time.monotonic() + 4 * (time.monotonic() - began)
            raise
        self._db, self._cursor = db, psycopg.RawCursor(db)
        # A writer whose machine has vanished must lose the lock before the others give up on it.
        self._cursor.execute(
            f"""SET search_path = "{self._schema}"; SET lock_timeout = '{LOCK_SECONDS}s'; SET jit = off;
            SET idle_in_transaction_session_timeout = '{LOCK_SECONDS // 2}s'; SET tcp_keepalives_idle = 30;
            SET tcp_keepalives_interval = 10; SET tcp_keepalives_count = 3"""
        )

    def _format(self) -> int:
        there = self.execute("SELECT 1 FROM pg_tables WHERE schemaname = ? AND tablename = 'format'", [self._schema])
        version: int = self.execute("SELECT max(version) FROM format")[0][0] if there else 0
        return 5 if version == 1 else version  # the first stores here had the first five migrations as one

    def _migrate(self) -> None:
        with transaction(self):
            if not self.execute("SELECT 1 FROM pg_namespace WHERE nspname = ?", [self._schema]):
                self._cursor.execute(f'CREATE SCHEMA "{self._schema}"')
            for statement in schema.pending(self._format()):
                for pattern, own_words in _SCHEMA_WORDS.items():
                    statement = re.sub(pattern, own_words, statement)
                self._cursor.execute(statement)
            for name, (event, body) in schema.TRIGGERS.items():
                self._cursor.execute(_TRIGGER.format(name, event, body))
            self._cursor.execute(_PARSED)
            self._cursor.execute("CREATE TABLE IF NOT EXISTS format (version int)")
            self.execute("INSERT INTO format VALUES (?)", [len(schema.MIGRATIONS)])

    @property
    def in_transaction(self) -> bool:
        return self._db.pgconn.transaction_status in (TransactionStatus.INTRANS, TransactionStatus.INERROR)

    @contextmanager
    def _connected(self) -> Iterator[None]:
        """A connection that has broken fails one statement, and is made again for the next."""
        try:
            if self._db.broken:
                self._connect()
                if self._claimed and not self.claim():
                    self.close()
                    raise StoreError("another trainer has taken it")
            yield
        except psycopg.errors.ProgramLimitExceeded:
            raise InputError("An id or a name is too long for PostgreSQL's indexes. Use shorter ones.") from None
        except (psycopg.OperationalError, psycopg.InternalError) as error:
            raise StoreError(" ".join(str(error).split())) from None

    def execute(self, statement: str, values: Sequence[Any] = ()) -> list[Row]:
        """A lone write takes the writers' lock too, so that no two writers ever deadlock."""
        if statement.startswith(("INSERT", "UPDATE", "DELETE")) and not self.in_transaction:
            with transaction(self):
                return self.execute(statement, values)
        with self._connected():
            result = self._cursor.execute(_translated(statement), [*map(_stored, values)] or None).pgresult
            if not (result and result.nfields and result.ntuples):
                return []
            make = _row_maker(tuple(result.fname(place) for place in range(result.nfields)))
            return [*map(make, self._cursor.fetchall())]

    def executemany(self, statement: str, rows: Iterable[Sequence[Any]]) -> None:
        if stored := [[*map(_stored, row)] for row in rows]:
            with transaction(self), self._connected():
                self._cursor.executemany(_translated(statement), stored)

    def begin(self, writes: bool = True, durable: bool = False) -> None:
        """Every commit is as durable as the server is set to make it."""
        if not writes:
            self.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
            return
        take = "pg_advisory_xact_lock" if self._waits else "pg_try_advisory_xact_lock"
        with self._connected():
            self._cursor.execute(f"BEGIN; SELECT {take}({self._lock}, {_WRITER})").nextset()
            if self._cursor.fetchall() == [(False,)]:
                raise Busy("another writer holds the store")

    def never_wait(self) -> None:
        self._waits = False

    def claim(self) -> bool:
        ((self._claimed,),) = self.execute(f"SELECT pg_try_advisory_lock({self._lock}, {_TRAINER})")
        return self._claimed

    def purge(self) -> None:
        """The server's own vacuum frees deleted rows, in its own time."""

    def close(self) -> None:
        if self._claimed:  # at once, and not when the server notices that we have gone
            with suppress(psycopg.Error):
                self._cursor.execute("SELECT pg_advisory_unlock_all()")
        self._db.close()
