"""What a person who looks into a run asks of the store: searches, conversations and comparisons.

Steps and tasks have indexes. The rest is searched in slices, because an index on text or agents would slow every
stored call and keep words of deleted episodes.
"""

import re
import time
from collections.abc import Iterator
from typing import Any

import msgspec
import orjson

from lightning_rl.records import Call, Episode, Json
from lightning_rl.store import images
from lightning_rl.store.store import Store, decode_call
from lightning_rl.text import message_text

SLICE = 1000

_SCORE = "SELECT sum(rewards.value * $weight) FROM rewards WHERE episode_id = episodes.id AND response_id = ''"
"""`Episode.score`, for a row of `episodes`."""

_DIALECTS = {
    "sqlite": {
        "weight": "coalesce((SELECT value FROM json_each(:weights) WHERE key = rewards.name), 1)",
        "agent": "json_extract(CAST(detail AS TEXT), '$.agent')",
        "like": "LIKE",
        # A quick look at the stored JSON first. Then a true one, at its strings and not at its keys.
        "says": """CAST({0} AS TEXT) LIKE :quoted ESCAPE '^' AND EXISTS (
            SELECT 1 FROM json_tree(CAST({0} AS TEXT), '{1}')
            WHERE atom LIKE :text ESCAPE '^' AND key NOT IN ('role', 'type'))""",
    },
    "postgres": {
        "weight": "coalesce(CAST(CAST(:weights AS jsonb) ->> rewards.name AS float8), 1)",
        "agent": "parsed(detail) ->> 'agent'",
        "like": "ILIKE",
        "says": """convert_from({0}, 'UTF8') ILIKE :quoted ESCAPE '^' AND EXISTS (
            SELECT 1 FROM jsonb_path_query(parsed({0}), 'strict {1}.**', '{{}}', true) AS part,
                jsonb_each(CASE jsonb_typeof(part) WHEN 'object' THEN part END)
            WHERE jsonb_typeof(value) = 'string' AND value #>> '{{}}' ILIKE :text ESCAPE '^'
                AND key NOT IN ('role', 'type'))""",
    },
}
"""Where the two databases differ. A statement names these as `$weight` or `$says(column, path)`."""

_IN_SLICE, _CALLS = "seq >= :low AND seq < :high", "FROM calls WHERE episode_id = episodes.id"
_FILTERS = {
    "step": f"""seq IN (SELECT seq FROM episodes WHERE trained_step = :step AND {_IN_SLICE} UNION ALL
        SELECT seq FROM episodes WHERE phase = 'eval' AND policy_version = :evaluated AND {_IN_SLICE})""",
    "task": "task_id = :task",
    "phase": "+phase = :phase",  # the plus keeps SQLite from an index that is not in our order
    "status": "+status = :status",
    "min": f"({_SCORE}) >= :min",
    "max": f"({_SCORE}) <= :max",
    "skipped": f"EXISTS (SELECT 1 {_CALLS} AND skipped = :skipped)",
    "agent": f"EXISTS (SELECT 1 {_CALLS} AND $agent = :agent)",
    "text": f"""({" OR ".join(f"{name} $like :text ESCAPE '^'" for name in ("id", "answer", "error", "stderr"))}
        OR EXISTS (SELECT 1 {_CALLS} AND $says(detail, $.response))
        OR EXISTS (WITH RECURSIVE chain (node) AS (
                SELECT messages {_CALLS} UNION SELECT parent FROM nodes JOIN chain ON nodes.id = node)
            SELECT 1 FROM chain JOIN nodes ON nodes.id = node WHERE $says(data, $)))""",
}


class Matches(msgspec.Struct):
    """What a search found before its time was up, newest first."""

    episodes: list[Json]  # a row of a list for each
    before: int | None  # where to go on from, or None at the oldest episode
    searched: float  # the share of the run that lies behind it


def _select(store: Store, statement: str, **values: Any) -> list[Json]:
    """The rows of a statement with named parameters. Each is of an episode, and gains that one's `prompt`."""
    values["weights"] = orjson.dumps(store.state.reward_weights).decode()
    own = _DIALECTS[store.db.dialect]
    statement = re.sub(r"\$(\w+)(?:\((\w+), (\S+?)\))?", lambda m: own[m[1]].format(m[2], m[3]), statement)
    names = list(dict.fromkeys(re.findall(r":(\w+)", statement)))
    numbered = re.sub(r":(\w+)", lambda match: f"?{names.index(match[1]) + 1}", statement)
    rows = store.query(numbered, *(values[name] for name in names))
    return [dict(row, prompt=_prompt(store, row["id"])) for row in rows]


def _prompt(store: Store, episode_id: str) -> str:
    """The start of the last message in the episode's first call, which is usually its task."""
    first = "SELECT data FROM calls JOIN nodes ON nodes.id = messages WHERE episode_id = ? AND place = 0"
    return "".join(message_text(orjson.loads(data))[:200] for (data,) in store.query(first, episode_id))


def _containing(text: str) -> str:
    return "%" + re.sub(r"([%_^])", r"^\1", text) + "%"


def search(store: Store, filters: Json, before: float, limit: int, seconds: float) -> Matches:
    """Episodes that pass each of `filters` that is named in `_FILTERS`. `min` and `max` bound the reward."""
    text, deadline = filters.get("text", ""), time.monotonic() + seconds
    evaluated = {entry["step"]: entry["policy_version"] for entry in store.state.evaluations.read()}
    values = filters | {"text": _containing(text), "quoted": _containing(orjson.dumps(text).decode()[1:-1])}
    values["evaluated"] = evaluated.get(filters.get("step", -1))
    statement = f"""SELECT seq, id, task_id, phase, status, fault, trained_step, policy_version, parent_id, guide,
            started, ended, recorded AS calls, substr(coalesce(answer, error), 1, 200) AS answer, ({_SCORE}) AS reward
        FROM episodes WHERE {" AND ".join([_IN_SLICE, *(_FILTERS[name] for name in _FILTERS if name in filters)])}
        ORDER BY seq DESC LIMIT :limit"""

    ((oldest, newest),) = store.query("SELECT (SELECT min(seq) FROM episodes), (SELECT max(seq) FROM episodes)")
    oldest, end = oldest or 1, (newest or 0) + 1
    high, found = max(oldest, int(min(before, end))), list[Json]()
    while high > oldest and len(found) < limit:
        found += _select(store, statement, **values | {"low": high - SLICE, "high": high, "limit": limit - len(found)})
        high = found[-1]["seq"] if len(found) == limit else max(oldest, high - SLICE)
        if time.monotonic() > deadline:
            break
    return Matches(found, high if high > oldest else None, (end - high) / max(end - oldest, 1))


def conversation(
    store: Store, episode_id: str, first: int, limit: int, with_tokens: bool
) -> Iterator[tuple[Call, int]]:
    """Some calls, each with just the messages that none before it had, and with the number of those left out.

    So the work is linear in the conversation. They come without their tools and their prompt's ids.
    """
    depths: dict[int | None, int] = {None: 0}  # of the messages so far
    rows = "SELECT * FROM calls WHERE episode_id = ? AND place >= ? ORDER BY place LIMIT ?"
    for row in store.query(rows, episode_id, first, limit):
        node, new = row["messages"], {}
        while node not in depths and (stored := store.query("SELECT parent, data FROM nodes WHERE id = ?", node)):
            new[node], node = images.restored(store.db, node, stored[0]["data"]), stored[0]["parent"]
        earlier = depths.get(node, 0)
        depths |= {each: depth for depth, each in enumerate(reversed(new), earlier + 1)}
        yield decode_call(row, with_tokens, messages=list(new.values())[::-1]), earlier


def count_calls(store: Store, episode_id: str) -> int:
    return store.query("SELECT count(*) FROM calls WHERE episode_id = ?", episode_id)[0][0]


def advantages(store: Store, episode_id: str, limit: int) -> list[float | None]:
    rows = store.query("SELECT advantage FROM calls WHERE episode_id = ? ORDER BY place LIMIT ?", episode_id, limit)
    return [value for (value,) in rows]


def nearest_in_group(store: Store, episode: Episode, limit: int) -> list[Episode]:
    nearest = """SELECT seq FROM episodes WHERE group_id = ?
        ORDER BY abs(seq - (SELECT seq FROM episodes WHERE id = ?)) LIMIT ?"""
    return list(store.episodes_where(f"seq IN ({nearest})", episode.group_id, episode.id, limit))


def first_and_latest(store: Store, task_id: str, phase: str, limit: int) -> list[Episode]:
    """A task's newest finished episodes, without branches, under the first version that ran it and under the latest."""
    own = "FROM episodes WHERE task_id = ? AND +phase = ? AND status != 'running'"
    (ends,) = store.query(f"SELECT min(policy_version), max(policy_version) {own}", task_id, phase)
    newest = f"seq IN (SELECT seq {own} AND +policy_version = ? AND parent_id IS NULL ORDER BY seq DESC LIMIT ?)"
    by_version = (store.episodes_where(newest, task_id, phase, version, limit) for version in sorted({*ends} - {None}))
    return [episode for episodes in by_version for episode in reversed([*episodes])]


def task_changes(store: Store, first: int, last: int, conditions: str, limit: int) -> list[Json]:
    """Each held-out task's mean reward under two versions, as `before` and `after`: the worst change first.

    Thumbs are left out, since they came after the evaluation.
    """
    statement = f"""SELECT * FROM (SELECT task_id, min(id) AS id,
            avg(reward) FILTER (WHERE policy_version = :first) AS before,
            avg(reward) FILTER (WHERE policy_version = :last) AS after
        FROM (SELECT id, task_id, policy_version, ({_SCORE} AND name != 'thumbs') AS reward FROM episodes
            WHERE phase = 'eval' AND policy_version IN (:first, :last) AND group_id LIKE :conditions) AS scored
        GROUP BY task_id) AS tasks
        ORDER BY after - before = 0 NULLS FIRST, after - before, after, task_id LIMIT :limit"""
    return _select(store, statement, first=first, last=last, conditions=f"%{conditions}%", limit=limit)
