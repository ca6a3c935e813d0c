"""Serving HTTP, and the chat-completions wire format, as both the gateway and the embedded engine need them."""

import os
import secrets
from typing import Any

import orjson
from aiohttp import web

from lightning_rl.errors import InputError
from lightning_rl.records import Json

MAX_BODY_BYTES = 32 * 2**20


async def listen(app: web.Application, host: str, port: int, **options: Any) -> web.AppRunner:
    await (runner := web.AppRunner(app, access_log=None, **options)).setup()
    try:
        await web.TCPSite(runner, host, port, backlog=4096).start()
    except (OSError, OverflowError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else error
        raise InputError(f"Cannot listen on {host}, port {port}: {reason}. Choose another --port or --host.") from None
    return runner


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, headers=headers, content_type="application/json")


def event(data: Json, name: str | None = None) -> bytes:
    """One server-sent event."""
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + orjson.dumps(data) + b"\n\n"


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def tool_call(call_id: str | None, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def token_usage(prompt: int, sampled: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}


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
            for name in ("content", "reasoning", "reasoning_content", "refusal"):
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
