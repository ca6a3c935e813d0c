"""Serving HTTP, and the chat-completions wire format, as both the gateway and the embedded engine need them."""

import os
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


class Assembler:
    """Adds streamed chunks up to the completion that an unstreamed call would have returned."""

    def __init__(self) -> None:
        self._whole: Json = {}
        self._choices: dict[int, Json] = {}
        self._calls: dict[int, dict[int, Json]] = {}

    def add(self, chunk: Json) -> None:
        self._whole.update((key, value) for key, value in chunk.items() if value is not None)
        for part in chunk.get("choices") or []:
            index = part.get("index") or 0
            empty = {
                "index": index,
                "message": {"role": "assistant", "content": ""},
                "logprobs": None,
                "finish_reason": None,
            }
            choice = self._choices.setdefault(index, empty)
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
        empty = {"id": None, "type": "function", "function": {"name": "", "arguments": ""}}
        call = self._calls.setdefault(choice, {}).setdefault(piece.get("index") or 0, empty)
        call["id"] = call["id"] or piece.get("id")
        for name in ("name", "arguments"):
            call["function"][name] += (piece.get("function") or {}).get(name) or ""

    def completion(self) -> Json:
        for index, calls in self._calls.items():
            message = self._choices[index]["message"]
            message.update(content=message["content"] or None, tool_calls=list(calls.values()))
        choices = [self._choices[index] for index in sorted(self._choices)]
        return self._whole | {"object": "chat.completion", "choices": choices}
