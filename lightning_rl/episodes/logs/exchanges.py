"""Requests with their responses, each as the provider's API has it, and the two halves of OpenAI's batches."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from lightning_rl.episodes.logs.entries import Log, LoggedCall, Passed, as_object, decoded, digest, first, seconds
from lightning_rl.episodes.logs.messages import is_blank, tools_of
from lightning_rl.gateway import requests
from lightning_rl.gateway.passage import NATIVE
from lightning_rl.gateway.protocols import FindReply, Protocol
from lightning_rl.gateway.protocols.chat import ChatCompletions
from lightning_rl.gateway.protocols.messages import Messages
from lightning_rl.gateway.protocols.responses import Responses
from lightning_rl.gateway.replies import Cleaner
from lightning_rl.records import Call, Json
from lightning_rl.text import as_text, parse_json

_SCORE_FIELDS = ("reward", "score", "comment", "correction")


def is_exchange(row: Json) -> bool:
    is_batch_line = "customid" in row and bool(row.keys() & {"body", "response", "error"})
    return is_batch_line or ("request" in row and bool(row.keys() & {"response", "error"}))


def is_score(row: Json) -> bool:
    """A line that only scores a call, or an episode, of another line."""
    return bool(row.keys() & {"episodeid", "responseid"} and row.keys() & _SCORE_FIELDS) and "messages" not in row


def read_score(row: Json, log: Log, identity: str | None = None) -> None:
    """A `reward` may be an object of named numbers."""
    if first(row, *_SCORE_FIELDS) is None:
        return
    value, words = decoded(first(row, "reward", "score")), (row.get("comment"), row.get("correction"))
    target = {"span": identity} if identity else {"response_id": row.get("responseid")}
    for name, each in (
        value if isinstance(value, dict) else {row.get("name") if not identity else None: value}
    ).items():
        log.add_score(identity, name, each, *words, trace=None if identity else row.get("episodeid"), **target)
        words = (None, None)


class Exchanges:
    """They are read once every file has been, since a line may need one in another file."""

    def __init__(self, log: Log, find_stored: FindReply) -> None:
        self._log, self._find_stored = log, find_stored
        self._rows: list[tuple[str, Json]] = []
        self._halves: dict[str, tuple[dict[str, Json], dict[str, tuple[str, Json]]]] = defaultdict(lambda: ({}, {}))
        self._replies: dict[str, Call] = {}

    def add(self, where: str, row: Json) -> None:
        if "request" in row:
            self._rows.append((where, row))
        elif "body" in row:
            self._halves[as_text(row["customid"])][0][digest(row)] = row
        else:
            self._halves[as_text(row["customid"])][1][digest(row)] = (where, row)

    def in_order(self) -> Iterator[tuple[str, Json]]:
        """By time. A line that has none stays behind the line before it."""
        for inputs, outputs in self._halves.values():
            asked = [*inputs.values()] * (len(outputs) if len(inputs) == 1 else 1)
            if len(asked) != len(outputs) or not asked:  # several batches may use one id, and then pair in order
                self._log.passed[Passed.UNPAIRED] += len(inputs) + len(outputs)
                continue
            for request, (where, answer) in zip(asked, outputs.values(), strict=True):
                self._rows.append((where, request | answer | {"request": request["body"]}))
        latest, times = 0.0, []
        for _, row in self._rows:
            times.append(latest := _time(row) or latest)
        return (self._rows[place] for place in sorted(range(len(times)), key=times.__getitem__))

    def read(self, row: Json) -> None:
        """Raises one of WRONG_SHAPE."""
        logged = self._logged(row)
        if isinstance(logged, Passed):
            self._log.passed[logged] += 1
            return
        self._log.calls.append(logged)
        self._replies[logged.call.response_id] = logged.call
        read_score(row, self._log, logged.identity)

    def _logged(self, row: Json) -> LoggedCall | Passed:
        request, reply = _body(row["request"]), _body(row.get("response"))
        if not isinstance(request, dict) or not isinstance(reply or {}, dict | list):
            raise TypeError("`request` must be an object, and `response` an object or a list of events")
        events = reply if isinstance(reply, list) else [reply]
        if not reply or row.get("error") or any(map(_is_failure, events)):
            return Passed.FAILED
        if "messages" not in request and ("data" in events[0] or "results" in events[0] or "choices" in events[0]):
            return Passed.NOT_A_CALL  # embeddings, moderation, or the completion of a text
        kind = _protocol(request, events)
        if isinstance(reply, list):
            if not any(map(NATIVE[kind].is_closing, events)):
                return Passed.FAILED
            reply = NATIVE[kind].whole_reply(events)
        protocol = kind(request | {"background": None})
        chat = protocol.to_chat(lambda id: self._replies.get(id) or self._find_stored(id))
        if first(request, "conversation", "prompt") or any(each.code != "unsupported" for each in protocol.unserved):
            return Passed.PARTIAL_PROMPT
        call = Call(
            episode_id="",
            response_id=as_text(reply.get("id") or ""),
            messages=chat["messages"],
            tools=tools_of(chat.get("tools") or []),
            agent=as_text(row.get("agent") or "") or None,
            model=as_text(request.get("model") or reply.get("model") or ""),
            sampling=requests.prefill(chat) | ({"instructed": True} if request.get("instructions") else {}),
            started=_time(row),
        )
        requests.check({"messages": call.messages, "tools": call.tools})
        completion = Cleaner(call).completion(NATIVE[kind].completion(reply))
        (choice, *further), usage = completion["choices"], completion["usage"]
        call.response, call.finish_reason = choice["message"], choice["finish_reason"]
        call.input_tokens, call.output_tokens = usage["prompt_tokens"], usage["completion_tokens"]
        if is_blank(call.response):
            return Passed.NO_TEXT
        self._log.passed[Passed.FURTHER_CHOICE] += len(further)
        trace = None if first(row, "episodeid") is None else as_text(row["episodeid"])
        identity = digest(trace, row.get("customid"), request, reply)
        return LoggedCall(
            call, identity, trace, continues=protocol.continues.response_id if protocol.continues else None
        )


def _body(value: Any) -> Any:
    """Without an envelope of HTTP's. A stream may still be the text of its events."""
    if isinstance(value := decoded(value), dict) and "body" in value:
        value = decoded(value["body"])
    if isinstance(value, str) and value.lstrip().startswith(("data:", "event:")):
        data = (line.removeprefix("data:").strip() for line in value.split("\n") if line.startswith("data:"))
        return [parse_json(each) for each in data if each != "[DONE]"]
    return value


def _is_failure(event: Json) -> bool:
    return bool(event.get("error")) or event.get("status") in ("failed", "cancelled", "queued", "in_progress")


def _protocol(request: Json, events: list[Json]) -> type[Protocol]:
    if "messages" not in request:
        return Responses
    return Messages if events[0].get("type") == "message_start" or "content" in events[0] else ChatCompletions


def _time(row: Json) -> float:
    reply = decoded(row.get("response"))
    head = as_object(reply[0] if reply and isinstance(reply, list) else reply)
    head = as_object(first(head, "body", "response")) or head
    return seconds(first(row, "timestamp", "time")) or seconds(first(head, "created", "created_at"))
