"""What the reader of each format makes of a log, and the small conversions that they share."""

import contextlib
import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

import orjson

from lightning_rl.gateway.errors import ApiError
from lightning_rl.records import MAX_REWARD, Call, Json
from lightning_rl.system.wire import given_reply
from lightning_rl.text import as_text, parse_json

WRONG_SHAPE = (ApiError, KeyError, IndexError, TypeError, ValueError, AttributeError)
"""What reading a row of the wrong shape raises."""


class Passed(StrEnum):
    """Why a part of a log is not imported."""

    NO_TEXT = "no message text recorded"
    UNREADABLE = "messages in an unknown form"
    FAILED = "failed call"
    NOT_A_CALL = "not a chat call"
    PARTIAL_PROMPT = "part of the prompt is not in the log"
    FURTHER_CHOICE = "choice after a reply's first"
    RECORDED_TWICE = "call that a nested span also recorded"
    UNPAIRED = "batch line without its other half"
    NO_NUMBER = "score without a number"
    UNKNOWN_TRACE = "score for an unknown trace"
    BAD_CORRECTION = "correction that is not for a reply"
    EMPTY_FILE = "empty file"


@dataclass
class LoggedCall:
    """A call that has no episode yet. Its `response_id` is empty, and its times are 0, where the log has none."""

    call: Call
    identity: str  # the same in every log of this format that holds the call
    trace: str | None  # the log's name for its episode
    span: str | None = None  # the log's name for the call, in formats that have traces
    continues: str | None = None  # the id of the reply that its request goes on from


@dataclass(kw_only=True)
class Score:
    """A number, a correction or both, and whatever the log says about their target."""

    id: Any  # tells it from other scores of the same name and target
    name: str
    value: float | None
    comment: str | None = None
    correction: str | Json | None = None
    trace: str | None = None
    span: str | None = None  # or the `identity` of a call that has no span
    response_id: str | None = None


@dataclass
class Log:
    """All that one command has read."""

    calls: list[LoggedCall] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    parents: dict[tuple[str, str], str | None] = field(default_factory=dict)  # by trace and span
    agents: dict[tuple[str, str], str] = field(default_factory=dict)  # the same, for spans that name one
    passed: Counter[Passed] = field(default_factory=Counter)

    def add_span(self, trace: str, span: str, parent: str | None, agent: Any) -> None:
        self.parents[trace, span] = parent or self.parents.get((trace, span))
        if agent:
            self.agents[trace, span] = as_text(agent)

    def lineage(self, logged: LoggedCall) -> Iterator[tuple[str, str]]:
        """The call's own span, then each one around it."""
        span, seen = logged.span, set()
        while logged.trace and span and span not in seen:
            yield logged.trace, span
            seen.add(span)
            span = self.parents.get((logged.trace, span))

    def add_score(self, id: Any, name: Any, value: Any, comment: Any, correction: Any = None, **target: Any) -> None:
        try:
            given_reply(correction)
        except ValueError:
            self.passed[Passed.BAD_CORRECTION] += 1
            correction = None
        if (value := number(value)) is None and not correction:
            self.passed[Passed.NO_NUMBER] += 1
            return
        named = {key: as_text(each) for key, each in (target | {"comment": comment}).items() if each not in (None, "")}
        correction = correction if isinstance(correction, dict) else as_text(correction) if correction else None
        self.scores.append(Score(id=id, name=as_text(name or "reward"), value=value, correction=correction, **named))


def digest(*values: Any) -> str:
    return hashlib.sha256(orjson.dumps(values, option=orjson.OPT_SORT_KEYS)).hexdigest()[:32]


def plain_keys(row: Json) -> Json:
    """`traceId` and `trace_id` both become `traceid`."""
    return {name.replace("_", "").lower(): value for name, value in row.items()}


def first(source: Json, *names: str) -> Any:
    """The first of these fields that is filled."""
    return next((source[name] for name in names if source.get(name) not in (None, "", [], {})), None)


def decoded(value: Any) -> Any:
    """Exports often hold an object or a list as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError):
            return parse_json(value)
    return value


def as_object(value: Any) -> Json:
    return value if isinstance(value := decoded(value), dict) else {}


def number(value: Any) -> float | None:
    """Also of a truth value, and of a table's cell."""
    with contextlib.suppress(TypeError, ValueError):
        found = float({"true": 1, "false": 0}.get(value.lower(), value) if isinstance(value, str) else value)
        return found if abs(found) <= MAX_REWARD else None
    return None


def token_count(value: Any) -> int:
    return int(count) if 0 < (count := number(value) or 0) < 2**31 else 0


def seconds(value: Any) -> float:
    """A date, which is in UTC unless it says otherwise, or a count since 1970 in any usual unit. 0 if it is neither."""
    if (count := number(value)) is not None:
        return next((count / unit for unit in (1, 1e3, 1e6, 1e9) if 0 < count / unit < 1e11), 0.0)
    with contextlib.suppress(TypeError, ValueError):
        moment = datetime.fromisoformat(value)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return 0.0
