"""The chat-completions wire format, which the gateway and the embedded engine both speak."""

import secrets
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import orjson

from lightning_rl.records import Json
from lightning_rl.text import as_text, message_text

INSTRUCTING_ROLES = ("system", "developer")
_TEXTS = ("content", "reasoning", "reasoning_content", "refusal")


def event(data: Json, name: str | None = None) -> bytes:
    """One server-sent event."""
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + orjson.dumps(data) + b"\n\n"


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def tool_call(call_id: str | None, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def with_call_ids(messages: list[Json]) -> list[Json]:
    """Fills in the ids that a record of a conversation lacks. Its results then come in the order of the calls."""
    waiting: list[str] = []
    for place, message in enumerate(messages):
        calls = message.get("tool_calls", [])
        for number, call in enumerate(calls):
            call["id"] = call["id"] or f"c{place:05}{number:03}"
        if message["role"] != "tool":
            waiting = [call["id"] for call in calls]
        elif waiting and not message.get("tool_call_id"):
            message["tool_call_id"] = waiting.pop(0)
    return messages


def is_message(item: Any) -> bool:
    """Any other object is the reply of an agent that asks for JSON."""
    return isinstance(item, dict) and ("tool_calls" in item or {"role", "content"} <= item.keys())


def given_reply(message: Any) -> Json:
    """A reference or a correction as an assistant's message, whose tool calls have no ids. Raises ValueError."""
    if not is_message(message):
        return {"role": "assistant", "content": as_text(message)}
    if message.get("role", "assistant") != "assistant":
        raise ValueError(f"it holds a message of the {message['role']}. Give only the assistant's")
    if not isinstance(given := message.get("tool_calls") or [], list):
        raise ValueError("its tool calls are not a list")
    functions = [call.get("function") or call if isinstance(call, dict) else None for call in given]
    if not all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in functions):
        raise ValueError("a tool call has no name")
    calls = [
        {"function": {"name": each["name"], "arguments": as_text(each.get("arguments") or {})}}
        for each in filter(None, functions)
    ]
    content = message.get("content")
    text = message_text(message) if content is None or isinstance(content, list) else as_text(content)
    return message | {"role": "assistant", "content": text or None, "tool_calls": calls}


def token_usage(prompt: int, sampled: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}


def joined(chunks: list[Json]) -> Iterator[Json]:
    """Chunks that came together, with each run of plain text as one. So a reader that falls behind has less to do."""
    for kind, run in groupby(chunks, _kind_of_text):
        same = list(run)
        if kind is None or len(same) == 1:
            yield from same
            continue
        parts, name = [chunk["choices"][0] for chunk in same], kind[1]
        whole = {
            "delta": {name: "".join([part["delta"][name] for part in parts])},
            "token_ids": [token for part in parts for token in part["token_ids"]],
            "logprobs": {"content": [entry for part in parts for entry in part["logprobs"]["content"]]},
        }
        yield same[-1] | {"choices": [parts[-1] | whole]}


def _kind_of_text(chunk: Json) -> tuple[int, str] | None:
    """Its choice's index and its field, if a chunk holds only some sampled text with its ids and log-probabilities."""
    try:
        (part,) = chunk["choices"]
        (name,) = [name for name, value in part["delta"].items() if value]
        is_plain = name in _TEXTS and part["token_ids"] and part["logprobs"]["content"]
        has_more = part.get("finish_reason") or chunk.get("prompt_token_ids") or chunk.get("error")
        return (part["index"], name) if is_plain and not has_more else None
    except (KeyError, TypeError, ValueError, AttributeError):
        return None


class Assembler:
    """Adds streamed chunks up to the completion that an unstreamed call would have returned."""

    def __init__(self) -> None:
        self._head: Json = {}
        self._choices: dict[int, Json] = {}
        self._calls: dict[int, dict[int, Json]] = {}  # by the choice's index, then the call's

    def add(self, chunk: Json) -> None:
        self._head.update((key, value) for key, value in chunk.items() if value is not None)
        for part in chunk.get("choices") or []:
            index = part.get("index") or 0
            if index not in self._choices:
                message = {"role": "assistant", "content": ""}
                self._choices[index] = {"index": index, "message": message, "logprobs": None, "finish_reason": None}
            choice = self._choices[index]
            delta = part.get("delta") or {}
            for name in _TEXTS:
                if delta.get(name):
                    choice["message"][name] = choice["message"].get(name, "") + delta[name]
            for piece in delta.get("tool_calls") or []:
                self._add_call(index, piece)
            if part.get("token_ids") is not None:
                choice.setdefault("token_ids", []).extend(part["token_ids"])
            if entries := (part.get("logprobs") or {}).get("content"):
                choice["logprobs"] = choice["logprobs"] or {"content": []}
                choice["logprobs"]["content"] += entries
            choice.update((name, part[name]) for name in ("finish_reason", "stop_reason") if part.get(name) is not None)

    def _add_call(self, choice: int, piece: Json) -> None:
        call = self._calls.setdefault(choice, {}).setdefault(piece.get("index") or 0, tool_call(None, "", ""))
        call["id"] = call["id"] or piece.get("id")
        for name in ("name", "arguments"):
            call["function"][name] += (piece.get("function") or {}).get(name) or ""

    def completion(self) -> Json:
        for index, calls in self._calls.items():
            message = self._choices[index]["message"]
            message.update(content=message["content"] or None, tool_calls=list(calls.values()))
        choices = [self._choices[index] for index in sorted(self._choices)]
        return self._head | {"object": "chat.completion", "choices": choices}
