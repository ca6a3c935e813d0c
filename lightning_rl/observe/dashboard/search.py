"""Finds episodes, newest first.

Steps and tasks have indexes. The rest is read in slices, because an index on text or agents would slow every stored
call and keep words of deleted episodes. A request stops when its time is up, and says where the next one goes on.
"""

import math
import re
import time
from collections.abc import Mapping
from typing import Any

import orjson

from lightning_rl.errors import InputError, suggest
from lightning_rl.records import Json, Phase, Status
from lightning_rl.store import Store
from lightning_rl.text import message_text

PAGE, SLICE, SECONDS = 50, 1000, 0.2

REWARD = """(SELECT sum(rewards.value * $weight) FROM rewards
    WHERE episode_id = episodes.id AND response_id = '' AND agent = '')"""
"""`Episode.total`, for a row of `episodes`."""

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

_SLICE, _CALLS = "seq >= :low AND seq < :high", "FROM calls WHERE episode_id = episodes.id"
_FILTERS = {
    "step": f"""seq IN (SELECT seq FROM episodes WHERE trained_step = :step AND {_SLICE} UNION ALL
        SELECT seq FROM episodes WHERE phase = 'eval' AND policy_version = :evaluated AND {_SLICE})""",
    "task": "task_id = :task",
    "phase": "+phase = :phase",  # the plus keeps SQLite from an index that is not in our order
    "status": "+status = :status",
    "min": f"{REWARD} >= :min",
    "max": f"{REWARD} <= :max",
    "skipped": f"EXISTS (SELECT 1 {_CALLS} AND skipped = :skipped)",
    "agent": f"EXISTS (SELECT 1 {_CALLS} AND $agent = :agent)",
    "text": f"""({" OR ".join(f"{name} $like :text ESCAPE '^'" for name in ("id", "answer", "error", "stderr"))}
        OR EXISTS (SELECT 1 {_CALLS} AND $says(detail, $.response))
        OR EXISTS (WITH RECURSIVE chain (node) AS (
                SELECT messages {_CALLS} UNION SELECT parent FROM nodes JOIN chain ON nodes.id = node)
            SELECT 1 FROM chain JOIN nodes ON nodes.id = node WHERE $says(data, $)))""",
}


class Missing(InputError):
    """What was asked for is not in the run."""


def number(query: Mapping[str, str], name: str, default: float | None = None) -> Any:
    try:
        value = float(query[name]) if name in query else default
    except ValueError:
        value = math.nan
    if value is not None and not math.isfinite(value):
        raise InputError(f"The filter {name!r} must be a number, not {query[name]!r}.")
    return value


def weights(store: Store) -> dict[str, float]:
    return store.state.reward_weights


def select(store: Store, statement: str, **values: Any) -> list[Json]:
    """The rows of a statement with named parameters, which may use `REWARD`."""
    values["weights"] = orjson.dumps(weights(store)).decode()
    own = _DIALECTS[store.db.dialect]
    statement = re.sub(r"\$(\w+)(?:\((\w+), (\S+?)\))?", lambda m: own[m[1]].format(m[2], m[3]), statement)
    names = list(dict.fromkeys(re.findall(r":(\w+)", statement)))
    numbered = re.sub(r":(\w+)", lambda match: f"?{names.index(match[1]) + 1}", statement)
    return [dict(row) for row in store.query(numbered, *(values[name] for name in names))]


def _pattern(text: str) -> str:
    return "%" + re.sub(r"([%_^])", r"^\1", text) + "%"


def episodes(store: Store, query: Mapping[str, str]) -> Json:
    """A page of matches. `before` is where to go on from, or null at the oldest episode."""
    for name, kind in (("status", Status), ("phase", Phase)):
        if name in query and query[name] not in list(kind):
            raise InputError(f"There is no {name} {query[name]!r}. {suggest(query[name], map(str, kind))}")
    values: Json = {**query, **{name: number(query, name) for name in ("step", "min", "max")}}
    text = query.get("text", "")
    values |= {"text": _pattern(text), "quoted": _pattern(orjson.dumps(text).decode()[1:-1])}
    evaluated = {entry["step"]: entry["policy_version"] for entry in store.state.evaluations.read()}
    values["evaluated"] = evaluated.get(values["step"])
    statement = f"""SELECT seq, id, task_id, phase, status, fault, trained_step, policy_version, parent_id, started,
            ended, recorded AS calls, substr(coalesce(answer, error), 1, 200) AS answer, {REWARD} AS reward
        FROM episodes WHERE {" AND ".join([_SLICE, *(_FILTERS[name] for name in _FILTERS if name in query)])}
        ORDER BY seq DESC LIMIT :limit"""

    ((oldest, newest),) = store.query("SELECT (SELECT min(seq) FROM episodes), (SELECT max(seq) FROM episodes)")
    oldest, newest = oldest or 1, newest or 0
    high, deadline = max(oldest, int(min(number(query, "before", newest + 1), newest + 1))), time.monotonic() + SECONDS
    found: list[Json] = []
    room = PAGE - int(min(max(number(query, "found", 0), 0), PAGE - 1))  # earlier requests found the rest of this page
    while high > oldest and len(found) < room:
        found += select(store, statement, **values | {"low": high - SLICE, "high": high, "limit": room - len(found)})
        high = found[-1]["seq"] if len(found) == room else max(oldest, high - SLICE)
        if time.monotonic() > deadline:
            break
    for row in found:
        row["prompt"] = prompt(store, row["id"])
    searched = (newest + 1 - high) / max(newest + 1 - oldest, 1)
    return {"episodes": found, "before": high if high > oldest else None, "searched": searched, "page": PAGE}


def prompt(store: Store, episode_id: str) -> str:
    """The start of the last message in the episode's first call, which is usually its task."""
    first = "SELECT data FROM calls JOIN nodes ON nodes.id = messages WHERE episode_id = ? AND place = 0"
    return "".join(message_text(orjson.loads(data))[:200] for (data,) in store.query(first, episode_id))
