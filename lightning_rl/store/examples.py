"""The solved examples of a run's versions. Each row is a part of its episode, and is deleted with it."""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import orjson
from msgspec import Struct

from lightning_rl.records import Json
from lightning_rl.store import Store
from lightning_rl.system.keys import digest

_COLUMNS = ("episode_id", "task_id", "agent", "scope", "question", "opening", "is_users", "vector")


class Example(Struct, kw_only=True):
    """One agent's part of a solved episode, which is shown to later calls. It is deleted with that episode."""

    episode_id: str
    task_id: str
    agent: str  # "" is one without a name
    scope: str | None  # None reaches every call, and "" those that name no scope
    question: str  # what it is found by
    opening: str  # a digest of the conversation before the question, less the system prompt
    turns: list[Json]
    vector: bytes | None = None  # the question's embedding, as float32 of length 1
    is_users: bool = False  # from live traffic or from logs
    id: int = 0  # given by the store
    version: int = 0  # the one that added it


class Entry(NamedTuple):
    """What an example is found by."""

    id: int
    version: int
    key: str
    task_id: str
    agent: str
    scope: str | None
    question: str
    vector: bytes | None


def key_of(example: Example) -> str:
    """Of a version's examples with the same key, only the latest counts."""
    return digest(orjson.dumps([example.agent, example.scope, example.question]).decode())[:32]


def lineage(store: Store, number: int) -> set[int]:
    """A version and its ancestors."""
    versions, found = store.state.versions.read(), set()
    while 0 <= number < len(versions):
        found.add(number)
        number = versions[number].ancestor
    return found


def add(store: Store, examples: Iterable[Example], version: int) -> None:
    """Not those whose episode has been deleted meanwhile."""
    insert = (
        f"INSERT INTO examples (version, key, turns, {', '.join(_COLUMNS)}) VALUES (?, ?, ?{', ?' * len(_COLUMNS)})"
    )
    rows = [
        (version, key_of(each), orjson.dumps(each.turns), *(getattr(each, name) for name in _COLUMNS))
        for each in examples
        if store.query("SELECT 1 FROM episodes WHERE id = ?", each.episode_id)
    ]
    store.db.executemany(insert, rows)


def turns_under_key(store: Store, example: Example, versions: Collection[int]) -> list[Json] | None:
    """What those versions already have for the same question."""
    rows = store.query("SELECT version, turns FROM examples WHERE key = ? ORDER BY id DESC", key_of(example))
    return next((orjson.loads(turns) for version, turns in rows if version in versions), None)


def entries_after(store: Store, last_id: int, limit: int) -> list[Entry]:
    rows = store.query(
        f"SELECT {', '.join(Entry._fields)} FROM examples WHERE id > ? ORDER BY id LIMIT ?", last_id, limit
    )
    return [Entry(*row) for row in rows]


def by_id(store: Store, ids: list[int]) -> dict[int, Example]:
    """Those that are still there."""
    return {each.id: each for each in _where(store, f"id IN ({', '.join('?' * len(ids))})", *ids)} if ids else {}


def added_by(store: Store, version: int, limit: int = 2**62) -> list[Example]:
    return _where(store, "version = ? ORDER BY id LIMIT ?", version, limit)


def counts(store: Store) -> dict[int, int]:
    """By the version that added them."""
    return {row[0]: row[1] for row in store.query("SELECT version, count(*) FROM examples GROUP BY version")}


def of_version(store: Store, number: int) -> Iterator[Example]:
    """All that it has, the oldest first."""
    added = (each for version in sorted(lineage(store, number)) for each in added_by(store, version))
    return iter({key_of(each): each for each in added}.values())


def _where(store: Store, condition: str, *values: object) -> list[Example]:
    names = ("id", "version", "turns", *_COLUMNS[:-1])
    rows = store.query(f"SELECT {', '.join(names)} FROM examples WHERE {condition}", *values)
    return [Example(**dict(row, turns=orjson.loads(row["turns"]))) for row in rows]
