"""Finds episodes by their facts and by their text.

Steps and tasks have indexes. The rest is searched in slices, because an index on text or agents would slow every
stored call and keep words of deleted episodes.
"""

import json
import re
import time
import unicodedata
from collections.abc import Iterator
from typing import Any

import msgspec

from lightning_rl.records import Episode, Json
from lightning_rl.store import queries
from lightning_rl.store.queries import OF_EVALUATION, SCORE
from lightning_rl.store.store import Store
from lightning_rl.text import well_formed

SLICE = 1000
CONTEXT = 60
"""Characters on each side of a hit."""

_IN_SLICE, _CALLS = "seq >= :low AND seq < :high", "FROM calls WHERE episode_id = episodes.id"
_OWN_TEXT = ("answer", "error", "stderr", "id")
_FILTERS = {
    "step": f"""seq IN (SELECT seq FROM episodes WHERE trained_step = :step AND {_IN_SLICE}
        UNION ALL SELECT seq FROM episodes WHERE phase = 'eval' AND policy_version = :evaluated AND {_IN_SLICE}
            AND group_id LIKE :after_step ESCAPE '^')""",
    "evaluation": OF_EVALUATION,
    "task": "task_id = :task",
    "phase": "+phase = :phase",  # the plus keeps SQLite from an index that is not in our order
    "status": "+status = :status",
    "thumb": "thumb = :thumb",
    "min": f"({SCORE}) >= :min",
    "max": f"({SCORE}) <= :max",
    "skipped": f"EXISTS (SELECT 1 {_CALLS} AND skipped = :skipped)",
    "agent": f"EXISTS (SELECT 1 {_CALLS} AND $agent = :agent)",
    "word": f"""({" OR ".join(f"{name} $like :word" for name in _OWN_TEXT)}
        OR EXISTS (SELECT 1 {_CALLS} AND $text(detail) $like :word)
        OR EXISTS (WITH RECURSIVE chain (node) AS (
                SELECT messages {_CALLS} UNION SELECT parent FROM nodes JOIN chain ON nodes.id = node)
            SELECT 1 FROM chain JOIN nodes ON nodes.id = node WHERE $text(data) $like :word))""",
}
_NOT_TEXT = ("role", "type", "image", "image_url", "input_audio", "file")
_ESCAPES = re.compile(r'(?:\\+u[0-9a-fA-F]{4})+|\\["\\/nt]')

Excerpt = tuple[str, str, str]
"""What stands before a hit, the hit, and what follows it."""


class Hit(msgspec.Struct):
    """Where an episode has the text."""

    call: int | None  # None outside its conversation
    excerpt: Excerpt


def _unescaped(match: re.Match[str]) -> str:
    return well_formed(json.loads('"' + re.sub(r"\\+u", r"\\u", match[0]) + '"'))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in _NOT_TEXT]
    if isinstance(value, list):
        yield from (text for item in value for text in _strings(item))
    elif isinstance(value, str):
        yield value


class Needle:
    """Text to find, whatever its case, however its accents are composed, and also where JSON has escaped it."""

    def __init__(self, text: str) -> None:
        self._folded = unicodedata.normalize("NFC", text).casefold()
        # The databases cannot compare like that, so they only narrow the search, by a part that has one spelling.
        self.word = max(re.split(r"[^a-z0-9 ]|ss", self._folded), key=len)

    def excerpt(self, value: Any) -> Excerpt | None:
        """Of its first place in a text or a message."""
        for stored in _strings(value):
            for spelt in dict.fromkeys([stored, _ESCAPES.sub(_unescaped, stored)]):
                folded = (text := unicodedata.normalize("NFC", spelt)).casefold()
                if (start := folded.find(self._folded)) >= 0:
                    text, end = text if len(text) == len(folded) else folded, start + len(self._folded)
                    return text[max(0, start - CONTEXT) : start], text[start:end], text[end : end + CONTEXT]
        return None

    def hits(self, store: Store, episode: Episode) -> Iterator[Hit]:
        """One for each call that brings the text, and then for each other place."""
        in_replies = set()  # a reply comes back in the next call, where it is no new hit
        for call, _ in queries.conversation(store, episode.id, 0, 2**31, with_tokens=False):
            sent = (
                excerpt
                for message in call.messages
                if (excerpt := self.excerpt(message))
                and not (message.get("role") == "assistant" and excerpt in in_replies)
            )
            in_reply = self.excerpt([call.response, call.error])
            if found := next(sent, in_reply):
                yield Hit(call.index, found)
            in_replies.add(in_reply)
        yield from (Hit(None, found) for name in _OWN_TEXT if (found := self.excerpt(getattr(episode, name))))


class Matches(msgspec.Struct):
    """What a search found before its time was up."""

    episodes: list[tuple[Episode, Hit | None]]  # newest first
    before: int | None  # where to go on from, or None at the oldest episode
    searched: float  # the share of the run that lies behind it


def search(store: Store, filters: Json, before: float, limit: int, seconds: float) -> Matches:
    """Episodes that have the `text`, if there is one, and pass each of `filters` that is named in `_FILTERS`.

    With a `step` come the version that was `evaluated` after it, and that evaluation's name as `after_step`.
    """
    needle, deadline = Needle(filters["text"]) if "text" in filters else None, time.monotonic() + seconds
    values = {
        name: queries.groups_of(value) if name in ("evaluation", "after_step") else value
        for name, value in filters.items()
    }
    if needle and needle.word:
        values["word"] = f"%{needle.word}%"
    conditions = " AND ".join([_IN_SLICE, *(_FILTERS[name] for name in _FILTERS if name in values)])
    statement = f"SELECT seq, id FROM episodes WHERE {conditions} ORDER BY seq DESC LIMIT :limit"

    ((oldest, newest),) = store.query("SELECT (SELECT min(seq) FROM episodes), (SELECT max(seq) FROM episodes)")
    oldest, end = oldest or 1, (newest or 0) + 1
    high, found = max(oldest, int(min(before, end))), list[tuple[Episode, Hit | None]]()
    while high > oldest and len(found) < limit:
        low = max(oldest, high - SLICE)
        candidates = queries.select(store, statement, **values, low=low, high=high, limit=limit)
        for seq, episode_id in candidates:
            high, episode = seq, store.episode(episode_id)
            hit = next(needle.hits(store, episode), None) if needle and episode else None
            if episode and (hit or not needle):
                found.append((episode, hit))
            if len(found) == limit or (needle and time.monotonic() > deadline):
                break
        else:
            high = high if len(candidates) == limit else low
        if time.monotonic() > deadline:
            break
    return Matches(found, high if high > oldest else None, (end - high) / max(end - oldest, 1))
