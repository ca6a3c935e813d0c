"""Reads and writes a run's episodes, with their calls, rewards and spans."""

import math
import time
from array import array
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec
import orjson

from lightning_rl.ids import blocks_of, packed
from lightning_rl.records import Call, Episode, Json, Phase, Reward, Shown, Skip, Span, Status
from lightning_rl.store import prefixes
from lightning_rl.store.connection import Row
from lightning_rl.store.database import Database

_EPISODE = [name for name in Episode.__struct_fields__ if name not in ("calls", "rewards", "reward")]
_USAGE = ("input_tokens", "output_tokens", "cost")
_CALL_COLUMNS = ("episode_id", "response_id", "policy_version", "skipped", "advantage", *_USAGE)
_STORED_OTHERWISE = ("id", "index", "messages", "tools", "prompt_ids", "response_ids", "logprobs", "reward")
_CALL_DETAIL = [name for name in Call.__struct_fields__ if name not in (*_CALL_COLUMNS, *_STORED_OTHERWISE)]
_INSERT_EPISODE = f"""INSERT INTO episodes ({", ".join(_EPISODE)}) VALUES ({", ".join("?" * len(_EPISODE))})
    ON CONFLICT DO NOTHING"""
_INSERT_CALL = f"""INSERT INTO calls
    (place, messages, tools, prompt_ids, response_ids, logprobs, detail, {", ".join(_CALL_COLUMNS)})
    VALUES ({", ".join("?" * (7 + len(_CALL_COLUMNS)))}) RETURNING id"""


def decode_call(row: Row, with_tokens: bool = True, **prompt: Any) -> Call:
    """From a row of `calls`, and those parts of its prompt that the caller has read from the shared prefixes."""
    facts = {name: row[name] for name in _CALL_COLUMNS}
    call = Call(id=row["id"], index=row["place"], **prompt, **facts, **orjson.loads(row["detail"]))
    if with_tokens:
        call.response_ids = array("i", row["response_ids"]).tolist()
        call.logprobs = array("d", row["logprobs"]).tolist()
    return call


class Store(Database):
    """A run's episodes, on top of what `Database` keeps about the run as a whole."""

    # Episodes

    def add_episode(self, episode: Episode) -> None:
        """Does nothing if it is already there."""
        row = {name: getattr(episode, name) for name in _EPISODE}
        row["guidance"] = episode.guidance and msgspec.json.encode(episode.guidance)
        self.db.execute(_INSERT_EPISODE, list(row.values()))

    def update_episode(self, episode_id: str, **values: Any) -> None:
        assignments = ", ".join(f"{name} = ?" for name in values)
        self.db.execute(f"UPDATE episodes SET {assignments} WHERE id = ?", [*values.values(), episode_id])

    def touch_episodes(self, ids: list[str]) -> None:
        self.db.executemany("UPDATE episodes SET last_call = ? WHERE id = ?", [(time.time(), id) for id in ids])

    def end_episode(self, episode_id: str, status: Status, **values: Any) -> bool:
        """False if it had already ended: only the first result counts."""
        with self.transaction():
            episode = self.episode(episode_id)
            if episode is None or episode.status != Status.RUNNING:
                return False
            self.update_episode(episode_id, status=status, ended=time.time(), key_hash=None, guidance=None, **values)
            if status in (Status.OUTAGE, Status.INTERRUPTED):
                self.skip_episode(episode_id, Skip(status))
            return True

    def episode(self, episode_id: str) -> Episode | None:
        return next(self.episodes_where("id = ?", episode_id), None)

    def group(self, group_id: str, member: int | None = None) -> list[Episode]:
        return list(self.episodes_where("group_id = ? AND member = coalesce(?, member)", group_id, member))

    def running(self, phase: Phase, idle_since: float = math.inf) -> list[Episode]:
        running = "SELECT seq FROM episodes INDEXED BY episodes_running WHERE status = 'running' AND phase = ?"
        return list(self.episodes_where(f"seq IN ({running} AND coalesce(last_call, started) < ?)", phase, idle_since))

    def older_than(self, moment: float, limit: int) -> list[str]:
        """Episodes that ended before then."""
        old = "phase IN ('live', 'train', 'eval', 'imported') AND started < ?1 AND ended < ?1"
        return [id for (id,) in self.query(f"SELECT id FROM episodes WHERE {old} LIMIT ?2", moment, limit)]

    def groups(self) -> Iterator[list[Episode]]:
        """Every group, in the order in which they began, without holding the store while the caller works."""
        after = 0
        query = """SELECT seq, group_id FROM episodes AS first WHERE seq > ? AND NOT EXISTS
            (SELECT 1 FROM episodes WHERE group_id = first.group_id AND seq < first.seq) ORDER BY seq LIMIT 500"""
        while rows := self.query(query, after):
            after = rows[-1]["seq"]
            yield from (self.group(row["group_id"]) for row in rows)

    def groups_with_details(self) -> Iterator[list[Episode]]:
        """The same with their calls and rewards, by the run's own weights."""
        weights = self.state.reward_weights
        return ([self.with_details(episode, weights) for episode in group] for group in self.groups())

    def episodes_where(self, condition: str, *values: Any) -> Iterator[Episode]:
        rows = self.db.execute(f"SELECT {', '.join(_EPISODE)} FROM episodes WHERE {condition} ORDER BY seq", values)
        for row in map(dict, rows):
            row["guidance"] = row["guidance"] and orjson.loads(row["guidance"])
            yield msgspec.convert(row, Episode, strict=False)

    def with_details(self, episode: Episode, weights: dict[str, float]) -> Episode:
        """The episode with its calls and rewards."""
        with self.transaction(writes=False):
            calls = self._calls("episode_id = ? ORDER BY place", episode.id)
            episode = msgspec.structs.replace(episode, calls=calls, rewards=self.rewards(episode.id))
        episode.reward = episode.score(weights)
        if any(each.response_id for each in episode.rewards):
            for call in calls:
                call.reward = episode.total(weights, call.agent, call.response_id)
        return episode

    def reread(self, episode: Episode, weights: dict[str, float]) -> Episode:
        """The episode as it is stored now, with its calls and rewards."""
        return self.with_details(self.episode(episode.id) or episode, weights)

    def delete_episodes(self, ids: Iterable[str]) -> None:
        """Removes them with all that only they used. Tokens and cost stay counted."""
        with self.transaction():
            for episode in filter(None, map(self.episode, ids)):
                deleted = "DELETE FROM calls WHERE episode_id = ? RETURNING messages, tools, prompt_ids"
                for node in (node for row in self.query(deleted, episode.id) for node in row):
                    prefixes.release(self.db, node)
                for table in ("rewards", "marks", "verdicts", "spans", "examples"):
                    self.db.execute(f"DELETE FROM {table} WHERE episode_id = ?", (episode.id,))
                self.db.execute("DELETE FROM spans WHERE trace_id = ? AND episode_id IS NULL", (episode.trace_id,))
                self.db.execute("DELETE FROM episodes WHERE id = ?", (episode.id,))

    def count_awaiting_step(self) -> int:
        return self.query("SELECT count(*) FROM episodes WHERE due IS NOT NULL")[0][0]

    # Calls

    def shown_earlier(self, episode_id: str, agent: str | None) -> Shown | None:
        """What was added to the latest of that agent's calls in the episode."""
        latest = "SELECT detail FROM calls WHERE episode_id = ? ORDER BY place DESC LIMIT ?"
        for limit in (4, 2**31):  # it is mostly one of the last few
            details = (orjson.loads(detail) for (detail,) in self.query(latest, episode_id, limit))
            if shown := next((each["shown"] for each in details if each["agent"] == agent and each.get("shown")), None):
                return shown
        return None

    def add_calls(self, calls: list[Call], marks: Iterable[bytes] = ()) -> None:
        """Records the choices of one request, and gives each its id and index."""
        first = calls[0]
        prompt_ids = max((call.prompt_ids for call in calls), key=len)  # a choice whose reply was redacted has none
        with self.transaction():
            ((recorded,),) = self.db.execute(
                """UPDATE episodes SET recorded = recorded + ?, turns = turns + ?, last_call = ?
                WHERE id = ? RETURNING recorded""",
                (len(calls), first.response is not None, first.ended, first.episode_id),
            )
            shared = [
                prefixes.put(
                    self.db, [orjson.dumps(message) for message in first.messages], len(calls), are_messages=True
                ),
                prefixes.put(self.db, [orjson.dumps(first.tools)] if first.tools else [], len(calls)),
                prefixes.put(self.db, blocks_of(packed(prompt_ids)), len(calls)),
            ]
            for index, call in enumerate(calls, recorded - len(calls)):
                row = [
                    index,
                    *shared,
                    packed(call.response_ids),
                    array("d", call.logprobs).tobytes(),
                    orjson.dumps({name: getattr(call, name) for name in _CALL_DETAIL}),
                    *(getattr(call, name) for name in _CALL_COLUMNS),
                ]
                call.index, call.id = index, self.db.execute(_INSERT_CALL, row)[0][0]
            for mark in marks:
                self.query("INSERT INTO marks VALUES (?, ?) ON CONFLICT DO NOTHING", mark, first.episode_id)

    def call(self, response_id: str) -> Call | None:
        """The first choice of the reply with this id."""
        return next(iter(self._calls("response_id = ? ORDER BY id LIMIT 1", response_id)), None)

    def latest_calls(self, version: int, count: int) -> list[Call]:
        """Trainable calls that a version sampled by itself, from among the most recent."""
        recent = "id > (SELECT max(id) FROM calls) - 1000 AND prompt_ids IS NOT NULL"
        return self._calls(f"{recent} AND policy_version = ? AND skipped IS NULL LIMIT ?", version, count)

    def longest_call(self) -> int:
        """The tokens of the longest among the recent calls, or 0."""
        query = "SELECT max(input_tokens + output_tokens) FROM calls WHERE id > (SELECT max(id) FROM calls) - 10000"
        return next(iter(self.db.execute(query)))[0] or 0

    def marked(self, mark: bytes) -> list[str]:
        """Up to two of the running episodes that have this mark."""
        query = "SELECT id FROM marks JOIN episodes ON id = episode_id WHERE mark = ? AND status = 'running' LIMIT 2"
        return [episode_id for (episode_id,) in self.db.execute(query, (mark,))]

    def skip_calls(self, ids: Iterable[int], reason: Skip) -> None:
        self.db.executemany(
            "UPDATE calls SET skipped = ? WHERE id = ? AND skipped IS NULL", [(reason, id) for id in ids]
        )

    def skip_episode(self, episode_id: str, reason: Skip) -> None:
        self.db.execute("UPDATE calls SET skipped = ? WHERE episode_id = ? AND skipped IS NULL", (reason, episode_id))

    def unskip_episode(self, episode_id: str, reason: Skip) -> None:
        self.db.execute("UPDATE calls SET skipped = NULL WHERE episode_id = ? AND skipped = ?", (episode_id, reason))

    def set_advantages(self, advantages: dict[int, float]) -> None:
        self.db.executemany("UPDATE calls SET advantage = ?2 WHERE id = ?1", advantages.items())

    def _calls(self, condition: str, *values: Any) -> list[Call]:
        """They share the messages, tools and ids that their prompts have in common."""
        reader = prefixes.Reader(self.db)
        with self.transaction(writes=False):
            return [
                decode_call(
                    row,
                    messages=reader.values(row["messages"]),
                    tools=row["tools"] and reader.values(row["tools"])[0],
                    prompt_ids=reader.ids(row["prompt_ids"]),
                )
                for row in self.db.execute(f"SELECT * FROM calls WHERE {condition}", values)
            ]

    # Rewards and spans

    def put_rewards(self, episode_id: str, rewards: Iterable[Reward]) -> None:
        """The same target and name again replaces the value. A correction is used even if its episode has been."""
        rows, is_corrected = [], False
        for each in rewards:
            about = (each.response_id, each.agent, each.reason, each.judge, each.shaped, each.comment)
            rows.append(
                (episode_id, each.value, each.name, *about, orjson.dumps(each.correction) if each.correction else None)
            )
            if each.correction:  # a target has only its latest
                is_corrected, target = True, (episode_id, each.response_id or "", each.agent or "")
                self.query(
                    "UPDATE rewards SET correction = NULL WHERE episode_id = ? AND response_id = ? AND agent = ?",
                    *target,
                )
        self.db.executemany(
            """INSERT INTO rewards
                (episode_id, value, name, response_id, agent, reason, judge, shaped, comment, correction)
            VALUES (?, ?, ?, coalesce(?, ''), coalesce(?, ''), ?, ?, ?, ?, ?)
            ON CONFLICT (episode_id, response_id, agent, name) DO UPDATE
            SET value = excluded.value, reason = excluded.reason, judge = excluded.judge, shaped = excluded.shaped,
                comment = excluded.comment, correction = excluded.correction""",
            rows,
        )
        if rows:
            waiting = "id = ? AND phase = 'live'" + ("" if is_corrected else " AND trained_step IS NULL")
            self.db.execute(f"UPDATE episodes SET due = ? WHERE {waiting}", (time.time(), episode_id))
        if is_corrected:
            self.query("UPDATE episodes SET trained_step = NULL WHERE id = ? AND phase = 'imported'", episode_id)

    def rewards(self, episode_id: str) -> list[Reward]:
        columns = """value, name, nullif(response_id, '') AS response_id, nullif(agent, '') AS agent,
            reason, judge, shaped, comment, correction"""
        order = "rewards.response_id, rewards.agent, name"
        rows = self.query(f"SELECT {columns} FROM rewards WHERE episode_id = ? ORDER BY {order}", episode_id)
        decoded = (dict(row, correction=row["correction"] and orjson.loads(row["correction"])) for row in rows)
        return [msgspec.convert(row, Reward, strict=False) for row in decoded]

    def verdict(self, key: str) -> Json | None:
        rows = self.query("SELECT body FROM verdicts WHERE key = ? LIMIT 1", key)
        return orjson.loads(rows[0][0]) if rows else None

    def put_verdict(self, key: str, episode_id: str, verdict: Json) -> None:
        """It is kept for as long as one of the episodes that it was put for."""
        insert = """INSERT INTO verdicts SELECT ?, id, ? FROM episodes WHERE id = ?
            ON CONFLICT (key, episode_id) DO UPDATE SET body = excluded.body"""
        self.db.execute(insert, (key, orjson.dumps(verdict), episode_id))

    def put_spans(self, spans: Iterable[Span], episode_id: str | None = None) -> None:
        rows = [(span.trace_id, span.span_id, msgspec.json.encode(span), episode_id, time.time()) for span in spans]
        self.db.executemany(
            """INSERT INTO spans VALUES (?, ?, ?, ?, ?) ON CONFLICT (trace_id, span_id)
            DO UPDATE SET body = excluded.body, episode_id = excluded.episode_id, stored = excluded.stored""",
            rows,
        )

    def delete_spans_before(self, moment: float) -> None:
        """Also those that belong to no episode. Some thousands at a time."""
        old = "SELECT trace_id, span_id FROM spans WHERE stored < ? LIMIT 20000"
        self.query(f"DELETE FROM spans WHERE (trace_id, span_id) IN ({old})", moment)

    def spans(self, trace_id: str) -> list[Span]:
        rows = self.db.execute("SELECT body FROM spans WHERE trace_id = ?", (trace_id,))
        return sorted((msgspec.json.decode(body, type=Span) for (body,) in rows), key=lambda span: span.started)


def erase(run_dir: Path, episode_ids: list[str]) -> None:
    """Deletes episodes, and what the database still holds of their text."""
    with closing(Store(run_dir)) as store:
        store.delete_episodes(episode_ids)
        store.db.purge()
