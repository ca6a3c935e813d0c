"""Stores a log's calls as episodes, and its scores as their rewards.

Whatever is stored leaves a mark on its episode. A later import knows by the marks what is there, and what it adds to.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import TypeVar

from msgspec.structs import replace

from lightning_rl.episodes.logs.entries import Log, LoggedCall, Passed, Score, digest
from lightning_rl.episodes.logs.messages import gist
from lightning_rl.gateway.attribution import MAX_NAME, agent_in_prompt, task_of
from lightning_rl.records import Call, Episode, Json, Phase, Reward, Skip, Status
from lightning_rl.store import Store
from lightning_rl.store.redaction import Redactor
from lightning_rl.system.wire import INSTRUCTING_ROLES
from lightning_rl.text import message_text, printable

T = TypeVar("T")

CORRECTION = "correction"
"""The name of the reward that carries one. Its value is 0."""
_TURN_SECONDS, _PAUSE_SECONDS = 0.25, 0.02
_UNIQUE_ID_LENGTH = 20
"""A tool call's id that is shorter may be a mere count."""


@dataclass
class Summary:
    """What an import did."""

    episodes: int = 0
    calls: int = 0
    calls_already_there: int = 0
    scores: int = 0
    scores_already_there: int = 0
    passed_over: Counter[Passed] = field(default_factory=Counter)


class Importer:
    """Writes in short transactions, since a gateway may be waiting for the store."""

    def __init__(self, store: Store, redactors: list[Redactor]) -> None:
        self._store, self._redactors, self._summary = store, redactors, Summary()

    def add(self, log: Log) -> Summary:
        self._summary = Summary(passed_over=log.passed.copy())
        for logged in self._in_turns(log.calls):
            self._add_call(logged)
        for (trace, span), parent in self._in_turns(log.parents.items()):  # a later score may name only its span
            if self._has_episode(episode_id := _episode_id(trace)):
                self._mark(episode_id, [span] if parent else [span, f"outermost {span}"])
        by_episode = defaultdict(list)
        for score in log.scores:
            by_episode[self._scored_episode(score)].append(score)
        self._summary.passed_over[Passed.UNKNOWN_TRACE] += len(by_episode.pop("", []))
        for episode_id, scores in self._in_turns(by_episode.items()):
            self._add_scores(episode_id, scores)
        self._summary.passed_over = +self._summary.passed_over
        return self._summary

    def _in_turns(self, items: Iterable[T]) -> Iterator[T]:
        """Each item is handled inside a transaction, which is given up now and then."""
        waiting = iter(items)
        while True:
            deadline = time.monotonic() + _TURN_SECONDS
            with self._store.transaction():
                for item in waiting:
                    yield item
                    if time.monotonic() > deadline:
                        break
                else:
                    return
            time.sleep(_PAUSE_SECONDS)

    # Calls

    def _add_call(self, logged: LoggedCall) -> None:
        if self._marked(logged.identity):
            self._summary.calls_already_there += 1
            return
        store, call, task = self._store, replace(logged.call, skipped=Skip.IMPORTED), task_of(logged.call.messages)
        call.episode_id = _episode_id(logged.trace) if logged.trace else self._continued_episode(logged)
        call.span_id = _span_id(logged.span or logged.identity)
        call.started = call.started or time.time()
        call.ended = max(call.started, call.ended)
        if not call.response_id or store.query("SELECT 1 FROM calls WHERE response_id = ? LIMIT 1", call.response_id):
            call.response_id = f"import-{logged.identity}"
        call.response_id = printable(call.response_id)
        for redact in self._redactors:
            redact.call(call)
            call.agent, call.model = redact([call.agent, call.model])
        call.agent = printable(call.agent)[:MAX_NAME] if call.agent else agent_in_prompt(call.messages)
        self._make_room(call, task)
        marks = [logged.identity]
        if logged.span is None:
            marks += _conversation_marks([*logged.call.messages, logged.call.response or {}])
        store.add_calls([call], map(_key, marks))
        self._summary.calls += 1

    def _continued_episode(self, logged: LoggedCall) -> str:
        """That of the reply which the call goes on from, unless another call already does. Otherwise a new one."""
        messages, own = logged.call.messages, _episode_id(logged.identity)
        if logged.continues:
            return self._episode_of_reply(logged.continues) or own
        replies = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        marks = _conversation_marks(messages[: replies[-1] + 1]) if replies else []
        if not (episode_id := next(filter(None, map(self._marked, marks)), "")):
            return own
        for mark in marks:
            self._store.query("DELETE FROM marks WHERE mark = ? AND episode_id = ?", _key(mark), episode_id)
        return episode_id

    def _make_room(self, call: Call, task: str) -> None:
        """Begins the call's episode, or extends it. A verdict on less than the whole of it no longer holds."""
        store, answer = self._store, message_text(call.response or {}).replace("\0", "")
        if episode := store.episode(call.episode_id):
            last = {"ended": call.ended, "answer": answer} if call.ended >= (episode.ended or 0) else {}
            store.update_episode(episode.id, started=min(episode.started, call.started), **last)
            store.query("DELETE FROM rewards WHERE episode_id = ? AND judge IS NOT NULL", episode.id)
            return
        ids = {"trace_id": digest(call.episode_id), "span_id": _span_id(call.episode_id)}
        episode = Episode(id=call.episode_id, task_id=task, group_id=f"imported/{task}", phase=Phase.IMPORTED)
        store.add_episode(
            replace(episode, status=Status.COMPLETED, answer=answer, started=call.started, ended=call.ended, **ids)
        )
        self._summary.episodes += 1

    # Scores

    def _scored_episode(self, score: Score) -> str:
        if score.response_id and (episode_id := self._episode_of_reply(score.response_id)):
            return episode_id
        if score.trace:
            return episode_id if self._has_episode(episode_id := _episode_id(score.trace)) else ""
        return self._marked(score.span) if score.span else ""

    def _add_scores(self, episode_id: str, scores: list[Score]) -> None:
        """Those of one name make one reward, their mean. It is written only if one of them is new."""
        marked = {
            digest(episode_id, each.id, each.name, each.value, each.comment, each.correction): each for each in scores
        }
        new = {mark: each for mark, each in marked.items() if not self._marked(mark)}
        rewards, unused = [], set()
        for name in {each.name for each in new.values() if each.value is not None}:
            named = [each for each in marked.values() if each.name == name and each.value is not None]
            comments = "\n".join(dict.fromkeys(each.comment for each in named if each.comment))
            rewards.append(Reward(fmean(each.value or 0 for each in named), name, comment=comments or None))
        corrections = {mark: each for mark, each in new.items() if each.correction}
        episode = self._store.episode(episode_id) if corrections else None
        calls = self._store.with_details(episode, {}).calls if episode else []
        for mark, each in corrections.items():
            if call := self._corrected_call(each, calls):
                comment = each.comment if each.value is None else None
                rewards.append(Reward(0.0, CORRECTION, call.response_id, comment=comment, correction=each.correction))
            else:
                self._summary.passed_over[Passed.BAD_CORRECTION] += 1
                unused |= {mark} if each.value is None else set()
        for redact in self._redactors:
            rewards = [replace(redact.reward(each), name=printable(redact(each.name))[:MAX_NAME]) for each in rewards]
        self._store.put_rewards(episode_id, rewards)
        self._mark(episode_id, new.keys() - unused)
        self._summary.scores += len(new) - len(unused)
        self._summary.scores_already_there += len(scores) - len(new)

    def _corrected_call(self, score: Score, calls: list[Call]) -> Call | None:
        """The one that it names. A correction of a whole trace is for the last reply, and one of a tool's for none."""
        span_id = score.span and _span_id(score.span)
        if named := [call for call in calls if call.response_id == score.response_id or call.span_id == span_id]:
            return named[0]
        return calls[-1] if calls and (not score.span or self._marked(f"outermost {score.span}")) else None

    # Marks

    def _mark(self, episode_id: str, marks: Iterable[str]) -> None:
        rows = [(_key(mark), episode_id) for mark in marks]
        self._store.db.executemany("INSERT INTO marks VALUES (?, ?) ON CONFLICT DO NOTHING", rows)

    def _marked(self, mark: str) -> str:
        """An episode that has this mark, or ""."""
        rows = self._store.query("SELECT episode_id FROM marks WHERE mark = ? LIMIT 1", _key(mark))
        return rows[0][0] if rows else ""

    def _has_episode(self, episode_id: str) -> bool:
        return bool(self._store.query("SELECT 1 FROM episodes WHERE id = ?", episode_id))

    def _episode_of_reply(self, response_id: str) -> str:
        query = "SELECT episode_id FROM calls WHERE response_id = ? AND skipped = ? LIMIT 1"
        rows = self._store.query(query, printable(response_id), Skip.IMPORTED)
        return rows[0][0] if rows else ""


def _conversation_marks(messages: list[Json]) -> list[str]:
    """What a later call repeats of a reply: the conversation less system prompts, or at least its tool calls' ids."""
    ids = [use.get("id") or "" for use in messages[-1].get("tool_calls") or []]
    spoken = [gist(message) for message in messages if message["role"] not in INSTRUCTING_ROLES]
    return [digest(spoken, ids), *([digest(ids)] if ids and len(ids[0]) >= _UNIQUE_ID_LENGTH else [])]


def _key(mark: str) -> bytes:
    return bytes.fromhex(digest("imported", mark))


def _episode_id(name: str) -> str:
    return f"import-{digest(name)[:16]}"


def _span_id(name: str) -> str:
    return digest("span", name)[:16]
