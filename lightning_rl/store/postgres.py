"""The store as a schema in a PostgreSQL database, for gateways on several machines.

Its format is the number of migrations applied: append one, here and in sqlite.py, and never edit one.
"""

import functools
import itertools
import os
import re
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

from lightning_rl.errors import InputError, StoreError, StoreUnreachable
from lightning_rl.store.connection import LOCK_SECONDS, Busy, Row, pending
from lightning_rl.system.keys import PASSWORD_VARIABLE, without_parameter

MIGRATIONS = [
    [
        "CREATE TABLE state (key text PRIMARY KEY, value bytea NOT NULL)",
        """CREATE TABLE episodes (
            seq bigserial PRIMARY KEY, id text NOT NULL UNIQUE, task_id text NOT NULL, phase text NOT NULL,
            group_id text NOT NULL, member int NOT NULL, attempt int NOT NULL, policy_version int NOT NULL,
            seed bigint, status text NOT NULL, fault text, error text, answer text, exit_code int, stderr text,
            turns int NOT NULL, trained_step int, key_hash text, trace_id text NOT NULL, span_id text NOT NULL,
            started float8 NOT NULL, ended float8, recorded int NOT NULL DEFAULT 0, last_call float8, parent_id text,
            branch_point int, by_surprise int NOT NULL DEFAULT 0, diverged int NOT NULL DEFAULT 0, call_limit int,
            due float8)""",
        "CREATE INDEX ON episodes (group_id)",
        "CREATE INDEX ON episodes (phase) WHERE status = 'running'",
        "CREATE INDEX ON episodes (due) WHERE due IS NOT NULL",
        "CREATE INDEX ON episodes (phase, started)",
        "CREATE INDEX ON episodes (task_id)",
        "CREATE INDEX ON episodes (trained_step) WHERE trained_step IS NOT NULL",
        "CREATE INDEX ON episodes (policy_version) WHERE phase = 'eval'",
        """CREATE TABLE nodes (
            id bigint PRIMARY KEY, hash bytea NOT NULL UNIQUE, parent bigint, data bytea NOT NULL,
            uses bigint NOT NULL)""",
        """CREATE TABLE calls (
            id bigserial PRIMARY KEY, episode_id text NOT NULL, place int NOT NULL, response_id text NOT NULL,
            policy_version int, skipped text, advantage float8, messages bigint, tools bigint, prompt_ids bigint,
            response_ids bytea NOT NULL, logprobs bytea NOT NULL, input_tokens bigint NOT NULL,
            output_tokens bigint NOT NULL, cost float8, detail bytea NOT NULL, UNIQUE (episode_id, place))""",
        "CREATE INDEX ON calls (response_id)",
        """CREATE TABLE rewards (
            episode_id text, response_id text, agent text, name text, value float8 NOT NULL, reason text, judge text,
            PRIMARY KEY (episode_id, response_id, agent, name))""",
        "CREATE TABLE marks (mark bytea, episode_id text, PRIMARY KEY (mark, episode_id))",
        "CREATE INDEX ON marks (episode_id)",
        """CREATE TABLE spans (
            trace_id text, span_id text, body bytea NOT NULL, episode_id text, stored float8,
            PRIMARY KEY (trace_id, span_id))""",
        "CREATE INDEX ON spans (episode_id)",
        "CREATE INDEX ON spans (stored)",
        "CREATE TABLE verdicts (key text, episode_id text, body bytea NOT NULL, PRIMARY KEY (key, episode_id))",
        "CREATE INDEX ON verdicts (episode_id)",
        "CREATE TABLE history (seq bigserial PRIMARY KEY, kind text NOT NULL, body bytea NOT NULL)",
        "CREATE INDEX ON history (kind, seq)",
        """CREATE TABLE leases (
            seq bigserial PRIMARY KEY, episode_id text NOT NULL UNIQUE, job bytea NOT NULL, holder text,
            beats int NOT NULL DEFAULT 0, result bytea)""",
        "CREATE INDEX ON leases (holder, seq)",
        "CREATE INDEX ON leases (seq) WHERE result IS NOT NULL",
        """CREATE TABLE tallies (
            reason text PRIMARY KEY, calls bigint NOT NULL, input_tokens bigint NOT NULL DEFAULT 0,
            output_tokens bigint NOT NULL DEFAULT 0, cost float8 NOT NULL DEFAULT 0)""",
        """CREATE FUNCTION tally() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
        DECLARE fresh int := (TG_OP = 'INSERT')::int;
        BEGIN
            IF TG_OP != 'INSERT' THEN
                UPDATE tallies SET calls = calls - 1 WHERE reason = coalesce(old.skipped, '');
            END IF;
            IF TG_OP != 'DELETE' THEN
                INSERT INTO tallies AS own VALUES (coalesce(new.skipped, ''), 1,
                    fresh * new.input_tokens, fresh * new.output_tokens, fresh * coalesce(new.cost, 0))
                ON CONFLICT (reason) DO UPDATE SET calls = own.calls + 1, cost = own.cost + excluded.cost,
                    input_tokens = own.input_tokens + excluded.input_tokens,
                    output_tokens = own.output_tokens + excluded.output_tokens;
            END IF;
            RETURN NULL;
        END $$""",
        """CREATE TRIGGER tally AFTER INSERT OR DELETE OR UPDATE OF skipped ON calls
        FOR EACH ROW EXECUTE FUNCTION tally()""",
        # JSON for the dashboard's search. PostgreSQL cannot read the escape of a NUL, so that becomes another.
        r"""CREATE FUNCTION parsed(bytea) RETURNS jsonb LANGUAGE sql IMMUTABLE
        AS $$ SELECT replace(convert_from($1, 'UTF8'), '\u0000', '\u0001')::jsonb $$""",
    ],
]

_PATIENCE = {"connect_timeout": 5, "keepalives_idle": 5, "keepalives_interval": 2, "tcp_user_timeout": 10_000}
"""So that a server whose machine has vanished is noticed within some ten seconds."""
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
        def __getitem__(self, key: Any) -> Any:
            return super().__getitem__(places.get(key, key))

        def keys(self) -> list[str]:
            return list(places)

    return lambda values: Named(map(_loaded, values))


class Postgres:
    dialect = "postgres"

    def __init__(self, url: str, create: bool) -> None:
        self._url, schema = without_parameter(url, "schema")
        self._schema, self._waits, self._claimed = schema or "lightning_rl", True, False
        if not re.fullmatch("[a-z_][a-z0-9_]{0,62}", self._schema):
            raise InputError(f"The store's schema {schema!r} must be of small letters, digits and underscores.")
        self._lock, self._resting_until = zlib.crc32(self._schema.encode()) >> 1, 0.0
        try:
            self._connect()
            if self._db.info.parameter_status("server_encoding") != "UTF8":
                raise ValueError("its encoding is not UTF8")
            if not (create or self._format()):
                raise ValueError(f"its schema {self._schema} holds no run")
            if pending(MIGRATIONS, self._format()):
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
        began = time.monotonic()
        try:
            self._db = psycopg.connect(self._url, autocommit=True, password=password, client_encoding="UTF8", **own)
        except psycopg.OperationalError:  # a slow failure holds up the caller's loop, so it is not repeated at once
            self._resting_until = time.monotonic() + 4 * (time.monotonic() - began)
            raise
        self._cursor = psycopg.RawCursor(self._db)
        # A writer whose machine has vanished must lose the lock before the others give up on it.
        self._cursor.execute(
            f"""SET search_path = "{self._schema}"; SET lock_timeout = '{LOCK_SECONDS}s'; SET jit = off;
            SET idle_in_transaction_session_timeout = '{LOCK_SECONDS // 2}s'; SET tcp_keepalives_idle = 30;
            SET tcp_keepalives_interval = 10; SET tcp_keepalives_count = 3"""
        )

    def _format(self) -> int:
        there = self.execute("SELECT 1 FROM pg_tables WHERE schemaname = ? AND tablename = 'format'", [self._schema])
        return self.execute("SELECT max(version) FROM format")[0][0] if there else 0

    def _migrate(self) -> None:
        with self._writing():
            if not self.execute("SELECT 1 FROM pg_namespace WHERE nspname = ?", [self._schema]):
                self._cursor.execute(f'CREATE SCHEMA "{self._schema}"')
            for statement in pending(MIGRATIONS, self._format()):
                self._cursor.execute(statement)
            self._cursor.execute("CREATE TABLE IF NOT EXISTS format (version int)")
            self.execute("INSERT INTO format VALUES (?)", [len(MIGRATIONS)])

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

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A lone statement takes the writers' lock too, so that no two writers ever deadlock."""
        if self.in_transaction:
            yield
            return
        try:
            self.begin()
            yield
            self.execute("COMMIT")
        finally:
            if self.in_transaction:
                self.execute("ROLLBACK")

    def execute(self, statement: str, values: Sequence[Any] = ()) -> list[Row]:
        if statement.startswith(("INSERT", "UPDATE", "DELETE")) and not self.in_transaction:
            with self._writing():
                return self.execute(statement, values)
        with self._connected():
            result = self._cursor.execute(_translated(statement), [*map(_stored, values)] or None).pgresult
            if not (result and result.nfields and result.ntuples):
                return []
            make = _row_maker(tuple(result.fname(place) for place in range(result.nfields)))
            return [*map(make, self._cursor.fetchall())]

    def executemany(self, statement: str, rows: Iterable[Sequence[Any]]) -> None:
        if stored := [[*map(_stored, row)] for row in rows]:
            with self._writing(), self._connected():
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
