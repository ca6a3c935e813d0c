"""What a person who looks into a run asks of the store: conversations, evaluations, groups and the latest episodes."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
import orjson

from lightning_rl.records import Call, Episode, Json, Phase
from lightning_rl.store import images
from lightning_rl.store.connection import Row
from lightning_rl.store.store import Store, decode_call

RAN_ELSEWHERE = (Phase.LIVE, Phase.IMPORTED)
"""These are often rated reply by reply, so the rewards of their calls count in their score."""

SCORE = """SELECT sum(rewards.value * $weight) FROM rewards
    WHERE episode_id = episodes.id AND (response_id = '' OR phase IN ('live', 'imported'))"""
"""`Episode.score`, for a row of `episodes`, by the weights that it was scored with."""

_DIALECTS = {
    "sqlite": {
        "weight": "coalesce((SELECT value FROM json_each(coalesce(weights, :weights)) WHERE key = rewards.name), 1)",
        "agent": "json_extract(CAST(detail AS TEXT), '$.agent')",
        "like": "LIKE",
        "text": "CAST({0} AS TEXT)",
    },
    "postgres": {
        "weight": "coalesce(CAST(CAST(coalesce(weights, :weights) AS jsonb) ->> rewards.name AS float8), 1)",
        "agent": "parsed(detail) ->> 'agent'",
        "like": "ILIKE",
        "text": "convert_from({0}, 'UTF8')",
    },
}
"""Where the two databases differ. A statement names these as `$weight` or `$text(column)`."""

OF_EVALUATION = "group_id LIKE :evaluation ESCAPE '^'"
"""It takes what `groups_of` gives."""
_HAS_ENDED = "status NOT IN ('running', 'interrupted')"


def select(store: Store, statement: str, **values: Any) -> list[Row]:
    """The rows of a statement with named parameters."""
    own = _DIALECTS[store.db.dialect]
    statement = re.sub(r"\$(\w+)(?:\((\w+)\))?", lambda match: own[match[1]].format(match[2]), statement)
    names = list(dict.fromkeys(re.findall(r":(\w+)", statement)))
    if "weights" in names:
        values["weights"] = orjson.dumps(store.state.reward_weights).decode()
    numbered = re.sub(r":(\w+)", lambda match: f"?{names.index(match[1]) + 1}", statement)
    return store.query(numbered, *(values[name] for name in names))


# One episode


class Notes(msgspec.Struct):
    """What is kept with an episode for those who read it."""

    recorded: int  # its calls
    thumb: int | None  # 1 for up, and 0 for down
    expected: str | None
    weights: dict[str, float]  # of its rewards


def notes(store: Store, episode_id: str) -> Notes | None:
    rows = store.query("SELECT recorded, thumb, expected, weights FROM episodes WHERE id = ?", episode_id)
    for recorded, thumb, expected, weights in rows:
        return Notes(recorded, thumb, expected, orjson.loads(weights) if weights else store.state.reward_weights)
    return None


def opening(store: Store, episode_id: str, limit: int) -> list[Json]:
    """The last messages of its first call, which usually hold its task. The latest comes first."""
    last = """WITH RECURSIVE chain (node, steps) AS (
            SELECT messages, 1 FROM calls WHERE episode_id = ? AND place = 0
            UNION ALL SELECT parent, steps + 1 FROM nodes JOIN chain ON nodes.id = node WHERE steps < ?)
        SELECT node, data FROM chain JOIN nodes ON nodes.id = node ORDER BY steps"""
    return [images.with_references(store.db, node, data) for node, data in store.query(last, episode_id, limit)]


def last_call(store: Store, episode_id: str) -> Call | None:
    """Without its prompt."""
    rows = store.query("SELECT * FROM calls WHERE episode_id = ? ORDER BY place DESC LIMIT 1", episode_id)
    return next((decode_call(row, False, messages=[]) for row in rows), None)


def conversation(
    store: Store, episode_id: str, first: int, limit: int, with_tokens: bool
) -> Iterator[tuple[Call, int]]:
    """Some calls, each with just the messages that no earlier call had, and with the number of those left out.

    So the work is linear in the conversation. They come without their tools and their prompt's ids, and with an
    `images.Reference` for each image.
    """
    depths: dict[int | None, int] = {None: 0}  # of the messages so far
    before_first = """WITH RECURSIVE chain (id, parent) AS (
            SELECT id, parent FROM nodes WHERE id IN (SELECT messages FROM calls WHERE episode_id = ? AND place < ?)
            UNION SELECT nodes.id, nodes.parent FROM nodes JOIN chain ON nodes.id = chain.parent)
        SELECT id, parent FROM chain ORDER BY id"""
    for node, parent in store.query(before_first, episode_id, first) if first else []:
        depths[node] = depths[parent] + 1
    rows = "SELECT * FROM calls WHERE episode_id = ? AND place >= ? ORDER BY place LIMIT ?"
    for row in store.query(rows, episode_id, first, limit):
        node, new = row["messages"], {}
        while node not in depths and (stored := store.query("SELECT parent, data FROM nodes WHERE id = ?", node)):
            new[node], node = images.with_references(store.db, node, stored[0]["data"]), stored[0]["parent"]
        earlier = depths.get(node, 0)
        depths |= {each: depth for depth, each in enumerate(reversed(new), earlier + 1)}
        yield decode_call(row, with_tokens, messages=list(new.values())[::-1]), earlier


def advantages(store: Store, episode_id: str, limit: int) -> list[float | None]:
    rows = store.query("SELECT advantage FROM calls WHERE episode_id = ? ORDER BY place LIMIT ?", episode_id, limit)
    return [value for (value,) in rows]


# Episodes that belong together


def nearest_in_group(store: Store, episode: Episode, limit: int) -> tuple[list[Episode], int]:
    """With the size of the whole group."""
    nearest = """SELECT seq FROM episodes WHERE group_id = ?
        ORDER BY abs(seq - (SELECT seq FROM episodes WHERE id = ?)) LIMIT ?"""
    ((size,),) = store.query("SELECT count(*) FROM episodes WHERE group_id = ?", episode.group_id)
    return list(store.episodes_where(f"seq IN ({nearest})", episode.group_id, episode.id, limit)), size


def first_and_latest(store: Store, task_id: str, phase: str, since: float) -> list[list[Row]]:
    """The `id` and `reward` of the policy's own attempts at a task, under its first version and under its latest."""
    own = f"""FROM episodes WHERE task_id = :task AND +phase = :phase AND started >= :since
        AND {_HAS_ENDED} AND parent_id IS NULL AND guide IS NULL"""
    values = {"task": task_id, "phase": phase, "since": since}
    (ends,) = select(store, f"SELECT min(policy_version), max(policy_version) {own}", **values)
    attempts = f"SELECT id, ({SCORE}) AS reward {own} AND +policy_version = :version ORDER BY seq"
    return [select(store, attempts, **values, version=version) for version in sorted({*ends} - {None})]


def evaluation_of(episode: Episode) -> str | None:
    """The name of the evaluation that it is a part of."""
    return episode.group_id.split("/")[1] if episode.group_id.startswith("eval/") else None


def groups_of(evaluation: str, ending: str = "/") -> str:
    """A pattern for the ids of an evaluation's groups."""
    return "eval/" + re.sub(r"([%_^])", r"^\1", evaluation) + ending + "%"


def latest_evaluation(store: Store, version: int, name_begins: str) -> str | None:
    of_version = f"SELECT max(seq) FROM episodes WHERE phase = 'eval' AND policy_version = :version AND {OF_EVALUATION}"
    ((seq,),) = select(store, of_version, version=version, evaluation=groups_of(name_begins, ending=""))
    return next(map(evaluation_of, store.episodes_where("seq = ?", seq or 0)), None)


def _last_attempts(condition: str) -> str:
    """An episode that was interrupted or lost is run again in its place, and only the last one counts.

    An earlier release kept a reader's thumb as a reward, which is no part of an evaluation's score.
    """
    last = f"SELECT max(seq) FROM episodes WHERE {condition} GROUP BY group_id, member"
    return f"""SELECT id, task_id, policy_version, ({SCORE} AND name != 'thumbs') AS reward FROM episodes
        WHERE seq IN ({last}) AND {_HAS_ENDED} ORDER BY seq"""


def results(store: Store, evaluation: str, version: int) -> list[Row]:
    """The `id`, `task_id`, `policy_version` and `reward` of each of an evaluation's episodes."""
    statement = _last_attempts(f"phase = 'eval' AND policy_version = :version AND {OF_EVALUATION}")
    return select(store, statement, version=version, evaluation=groups_of(evaluation))


def task_results(store: Store, evaluation: str, task_id: str) -> list[Row]:
    """The same, for one task."""
    return select(store, _last_attempts("group_id = :group"), group=f"eval/{evaluation}/{task_id}")


# The latest episodes. None of these reads more as the run grows.


def latest_endings(store: Store, phase: Phase, since: float, limit: int) -> list[Row]:
    """How the policy's latest episodes ended, newest first: `id`, `group_id`, `member`, `fault` and `has_error`."""
    newest = f"""SELECT id, group_id, member, fault, error IS NOT NULL AS has_error
        FROM episodes INDEXED BY episodes_by_time WHERE phase = ? AND started >= ? AND {_HAS_ENDED} AND guide IS NULL
        ORDER BY started DESC LIMIT ?"""
    return store.query(newest, phase, since, limit)


def latest_news(store: Store) -> list[Any]:
    """It changes when an episode begins or ends, and when a live one is rewarded."""
    (row,) = store.query(
        """SELECT (SELECT max(seq) FROM episodes), (SELECT max(due) FROM episodes WHERE due IS NOT NULL),
            (SELECT count(*) FROM episodes INDEXED BY episodes_running
                WHERE status = 'running' AND phase IN ('train', 'eval'))"""
    )
    return list(row)


def live_rewards(store: Store, stretches: int, length: int) -> tuple[list[Row], bool]:
    """The `seq`, `started` and `reward` of scored live episodes, and whether those are only a sample.

    A long run is cut into stretches, and the last `length` episodes of each are read.
    """
    end = "SELECT seq FROM episodes INDEXED BY episodes_by_time WHERE phase = 'live' ORDER BY started {} LIMIT 1"
    if not (ends := sorted(seq for order in ("ASC", "DESC") for (seq,) in store.query(end.format(order)))):
        return [], False
    # An episode is stored when its first call ends, so its place can be a little off its time.
    first, last = max(0, ends[0] - length), min(ends[-1] + length, latest_news(store)[0])
    stride = max(length, -((first - last) // stretches))
    stretch = f"""SELECT seq, started, ({SCORE}) AS reward FROM episodes
        WHERE seq > :low AND seq <= :high AND +phase = 'live'"""
    rows = [row for high in range(last, first, -stride) for row in select(store, stretch, low=high - length, high=high)]
    return sorted((row for row in rows if row["reward"] is not None), key=lambda row: row["started"]), stride > length
