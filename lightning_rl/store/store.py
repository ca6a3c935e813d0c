"""Reads and writes a run's records, in SQLite."""

import sqlite3
import time
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import orjson

from lightning_rl.errors import InputError
from lightning_rl.records import Call, Episode, Json, Phase, PolicyVersion, Reward, Serving, Skip, Span, Status
from lightning_rl.store import prefixes
from lightning_rl.store.schema import migrate

StoreError = sqlite3.OperationalError
"""The store cannot be used just now: the disk is full, or another writer holds it too long."""

FILE = "store.sqlite"
_EPISODE = [name for name in Episode.__struct_fields__ if name not in ("calls", "rewards", "reward")]
_CALL_COLUMNS = [
    "episode_id",
    "response_id",
    "policy_version",
    "skipped",
    "advantage",
    "input_tokens",
    "output_tokens",
    "cost",
]
_CALL_DETAIL = [
    name
    for name in Call.__struct_fields__
    if name not in (*_CALL_COLUMNS, "id", "index", "messages", "tools", "prompt_ids", "response_ids", "logprobs")
]
_INSERT_CALL = f"""INSERT INTO calls
    (place, messages, tools, prompt_ids, response_ids, logprobs, detail, {", ".join(_CALL_COLUMNS)})
    VALUES ({", ".join("?" * (7 + len(_CALL_COLUMNS)))})"""


class Store:
    """One connection. Any number of processes may each have their own."""

    def __init__(self, run_dir: Path, create: bool = False) -> None:
        if not create and not (run_dir / FILE).is_file():
            raise InputError(f"{run_dir} is not a run directory: it has no {FILE}.")
        try:
            self._db = sqlite3.connect(run_dir / FILE, timeout=20, isolation_level=None, check_same_thread=False)
            self._db.row_factory = sqlite3.Row
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute("PRAGMA synchronous = NORMAL")
            migrate(self._db)
        except sqlite3.DatabaseError as error:
            raise InputError(f"Cannot open {run_dir / FILE}: {error}.") from None

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def transaction(self, durable: bool = False) -> Iterator[None]:
        """All or nothing; it may be nested. Any commit survives a crash, and a durable one a power cut too."""
        nested = self._db.in_transaction
        durable = durable and not nested  # only the outermost one commits
        if durable:
            self._db.execute("PRAGMA synchronous = FULL")
        self._db.execute("SAVEPOINT part" if nested else "BEGIN IMMEDIATE")
        try:
            yield
            self._db.execute("RELEASE part" if nested else "COMMIT")
        except BaseException:
            if self._db.in_transaction:  # after a full disk, SQLite has already rolled back
                self._db.execute("ROLLBACK TO part" if nested else "ROLLBACK")
                if nested:  # or the transaction around it would roll back only to here
                    self._db.execute("RELEASE part")
            raise
        finally:
            if durable:
                self._db.execute("PRAGMA synchronous = NORMAL")

    # The run as a whole

    def get(self, key: str, default: Any = None) -> Any:
        row = self._db.execute("SELECT value FROM state WHERE key = ?", (key,)).fetchone()
        return orjson.loads(row[0]) if row else default

    def put(self, key: str, value: Any) -> None:
        self._db.execute("INSERT OR REPLACE INTO state VALUES (?, ?)", (key, msgspec.json.encode(value)))

    def append(self, kind: str, entry: Any) -> None:
        """Adds to the run's history of a kind: step, eval or version."""
        self._db.execute("INSERT INTO history (kind, body) VALUES (?, ?)", (kind, msgspec.json.encode(entry)))

    def clear(self, *kinds: str) -> None:
        self._db.executemany("DELETE FROM history WHERE kind = ?", [(kind,) for kind in kinds])

    def history(self, kind: str) -> list[Json]:
        rows = self._db.execute("SELECT body FROM history WHERE kind = ? ORDER BY seq", (kind,))
        return [orjson.loads(body) for (body,) in rows]

    def versions(self) -> list[PolicyVersion]:
        """Every version so far. A version's number is its place."""
        return msgspec.convert(self.history("version"), list[PolicyVersion]) or [PolicyVersion(0)]

    def serving(self) -> Serving:
        return msgspec.convert(self.get("serving", {}), Serving, str_keys=True)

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

    def status(self) -> Json:
        self._db.execute("BEGIN")  # one moment's view of a run that is going on
        with self._db:
            steps, evals = self.history("step"), self.history("eval")
            return {
                "step": len(steps),
                "policy_version": self.versions()[-1].number,
                **self.tallies(),
                "evals": evals,
                "steps": steps,
            }

    # Episodes

    def add_episode(self, episode: Episode) -> None:
        """Does nothing if it is already there."""
        self._db.execute(
            f"INSERT OR IGNORE INTO episodes ({', '.join(_EPISODE)}) VALUES ({', '.join('?' * len(_EPISODE))})",
            [getattr(episode, name) for name in _EPISODE],
        )

    def update_episode(self, episode_id: str, **values: Any) -> None:
        assignments = ", ".join(f"{name} = ?" for name in values)
        self._db.execute(f"UPDATE episodes SET {assignments} WHERE id = ?", [*values.values(), episode_id])

    def end_episode(self, episode_id: str, status: Status, **values: Any) -> bool:
        """False if it had already ended: only the first result counts."""
        with self.transaction():
            episode = self.episode(episode_id)
            if episode is None or episode.status != Status.RUNNING:
                return False
            self.update_episode(episode_id, status=status, ended=time.time(), key_hash=None, **values)
            if status in (Status.OUTAGE, Status.INTERRUPTED):
                self.skip_episode(episode_id, Skip(status))
            return True

    def episode(self, episode_id: str) -> Episode | None:
        return next(self._episodes("id = ?", episode_id), None)

    def group(self, group_id: str) -> list[Episode]:
        return list(self._episodes("group_id = ?", group_id))

    def running(self, phase: Phase, idle_since: float | None = None) -> list[Episode]:
        if idle_since is None:
            return list(self._episodes("status = 'running' AND phase = ?", phase))
        idle = "status = 'running' AND phase = ? AND coalesce(last_call, started) < ?"
        return list(self._episodes(idle, phase, idle_since))

    def groups(self) -> Iterator[list[Episode]]:
        """Every group, in the order in which they began, without holding the store while the caller works."""
        after = 0
        query = """SELECT seq, group_id FROM episodes AS first WHERE seq > ? AND NOT EXISTS
            (SELECT 1 FROM episodes WHERE group_id = first.group_id AND seq < first.seq) ORDER BY seq LIMIT 500"""
        while rows := self._db.execute(query, (after,)).fetchall():
            after = rows[-1]["seq"]
            yield from (self.group(row["group_id"]) for row in rows)

    def _episodes(self, condition: str, *values: Any) -> Iterator[Episode]:
        rows = self._db.execute(f"SELECT {', '.join(_EPISODE)} FROM episodes WHERE {condition} ORDER BY seq", values)
        return (msgspec.convert(dict(row), Episode) for row in rows.fetchall())

    def whole(self, episode: Episode, weights: dict[str, float]) -> Episode:
        """The episode with its calls and rewards."""
        calls = list(self._calls("episode_id = ? ORDER BY place", episode.id))
        episode = msgspec.structs.replace(episode, calls=calls, rewards=self.rewards(episode.id))
        episode.reward = episode.total(weights)
        return episode

    # Calls

    def add_calls(self, calls: list[Call], marks: Iterable[bytes] = ()) -> None:
        """Records the choices of one request, and gives each its id and index."""
        first = calls[0]
        with self.transaction():
            ((recorded,),) = self._db.execute(
                """UPDATE episodes SET recorded = recorded + ?, turns = turns + ?, last_call = ?
                WHERE id = ? RETURNING recorded""",
                (len(calls), first.response is not None, first.ended, first.episode_id),
            ).fetchall()
            shared = [
                prefixes.put(self._db, [orjson.dumps(message) for message in first.messages]),
                prefixes.put(self._db, [orjson.dumps(first.tools)] if first.tools else []),
                prefixes.put_ids(self._db, first.prompt_ids),
            ]
            for index, call in enumerate(calls, recorded - len(calls)):
                row = [
                    index,
                    *shared,
                    array("i", call.response_ids).tobytes(),
                    array("d", call.logprobs).tobytes(),
                    orjson.dumps({name: getattr(call, name) for name in _CALL_DETAIL}),
                    *(getattr(call, name) for name in _CALL_COLUMNS),
                ]
                call.index, call.id = index, self._db.execute(_INSERT_CALL, row).lastrowid or 0
            self._db.executemany(
                "INSERT OR IGNORE INTO marks VALUES (?, ?)", [(mark, first.episode_id) for mark in marks]
            )

    def call(self, response_id: str) -> Call | None:
        """The first choice of the reply with this id."""
        return next(self._calls("response_id = ? ORDER BY id LIMIT 1", response_id), None)

    def latest_calls(self, version: int, count: int) -> list[Call]:
        """Trainable calls of a version, from among the most recent."""
        recent = "id > (SELECT max(id) FROM calls) - 1000"
        return list(self._calls(f"{recent} AND policy_version = ? AND skipped IS NULL LIMIT ?", version, count))

    def marked(self, mark: bytes) -> list[str]:
        """Up to two of the running episodes that have this mark."""
        query = "SELECT id FROM marks JOIN episodes ON id = episode_id WHERE mark = ? AND status = 'running' LIMIT 2"
        return [episode_id for (episode_id,) in self._db.execute(query, (mark,))]

    def skip_calls(self, ids: Iterable[int], reason: Skip) -> None:
        self._db.executemany(
            "UPDATE calls SET skipped = ? WHERE id = ? AND skipped IS NULL", [(reason, id) for id in ids]
        )

    def skip_episode(self, episode_id: str, reason: Skip) -> None:
        self._db.execute("UPDATE calls SET skipped = ? WHERE episode_id = ? AND skipped IS NULL", (reason, episode_id))

    def set_advantages(self, advantages: dict[int, float]) -> None:
        self._db.executemany("UPDATE calls SET advantage = ?2 WHERE id = ?1", advantages.items())

    def _calls(self, condition: str, *values: Any) -> Iterator[Call]:
        for row in self._db.execute(f"SELECT * FROM calls WHERE {condition}", values).fetchall():
            yield Call(
                id=row["id"],
                index=row["place"],
                messages=[orjson.loads(piece) for piece in prefixes.get(self._db, row["messages"])],
                tools=row["tools"] and orjson.loads(prefixes.get(self._db, row["tools"])[0]),
                prompt_ids=prefixes.get_ids(self._db, row["prompt_ids"]),
                response_ids=array("i", row["response_ids"]).tolist(),
                logprobs=array("d", row["logprobs"]).tolist(),
                **{name: row[name] for name in _CALL_COLUMNS},
                **orjson.loads(row["detail"]),
            )

    # Rewards and spans

    def put_rewards(self, episode_id: str, rewards: Iterable[Reward]) -> None:
        """The same target and name again replaces the value."""
        rows = [(episode_id, each.response_id or "", each.agent or "", each.name, each.value) for each in rewards]
        self._db.executemany("INSERT OR REPLACE INTO rewards VALUES (?, ?, ?, ?, ?)", rows)

    def rewards(self, episode_id: str) -> list[Reward]:
        rows = self._db.execute(
            "SELECT value, name, response_id, agent FROM rewards WHERE episode_id = ?", (episode_id,)
        )
        return [Reward(value, name, response_id or None, agent or None) for value, name, response_id, agent in rows]

    def put_spans(self, spans: Iterable[Span]) -> None:
        rows = [(span.trace_id, span.span_id, msgspec.json.encode(span)) for span in spans]
        self._db.executemany("INSERT OR REPLACE INTO spans VALUES (?, ?, ?)", rows)

    def spans(self, trace_id: str) -> list[Span]:
        rows = self._db.execute("SELECT body FROM spans WHERE trace_id = ?", (trace_id,))
        return sorted((msgspec.json.decode(body, type=Span) for (body,) in rows), key=lambda span: span.started)
