"""Work that every episode would repeat, done once in the fork server or not at all."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from typing import Any

_BUNDLE_BYTES = 50_000
_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
_CHAT = [
    *({"role": role, "content": "text"} for role in ("system", "user")),
    {"role": "assistant", "content": [{"type": "text", "text": "text"}], "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "text"},
]
_ITEMS = [
    {"type": "message", "id": "1", "role": "assistant", "content": [{"type": "output_text", "text": "text"}]},
    {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
]
_ECHOED = {
    "instructions": "text",
    "tools": [{"type": "function", "name": "f"}],
    "tool_choice": "auto",
    "text": {"format": {"type": "text"}},
}
_BLOCKS = [{"type": "text", "text": "text"}, {"type": "tool_use", "id": "1", "name": "f", "input": {}}]
_REHEARSALS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "openai.resources.chat": (
        "OpenAI.chat.completions",
        {"messages": _CHAT, "tools": [{"type": "function", "function": {"name": "f"}}], "stop": [";"]},
        {"choices": [{"index": 0, "message": {"role": "assistant", "tool_calls": [_CALL]}}], "usage": {}},
    ),
    "openai.resources.responses": (
        "OpenAI.responses",
        {"input": [_CHAT[1], *_ITEMS], **_ECHOED},
        {"output": _ITEMS, "usage": {}, **_ECHOED},
    ),
    "anthropic.resources.messages": (
        "Anthropic.messages",
        {"messages": [{"role": "user", "content": _BLOCKS}], "tools": [{"name": "f"}], "max_tokens": 1},
        {"content": _BLOCKS, "usage": {}},
    ),
}
"""By the module that an agent has to use: the client's resource, a request and its reply."""


def warm() -> None:
    if "ssl" in sys.modules:
        _defer_certificates()
    for module in _REHEARSALS:
        if module in sys.modules:
            _rehearse(module)


@functools.cache
def _rehearse(module: str) -> None:
    """The SDKs resolve type hints and build pydantic's schemas during their first call. This one goes nowhere."""
    path, request, reply = _REHEARSALS[module]
    name, *resource = path.split(".")
    with contextlib.suppress(Exception):  # the episodes are then only slower
        sdk = sys.modules[module.partition(".")[0]]
        client_class = next(kind for kind in sdk.DefaultHttpxClient.__mro__ if kind.__name__ == "Client")
        http = sys.modules[client_class.__module__.partition(".")[0]]  # httpx or httpx2
        nowhere = http.Client(transport=http.MockTransport(lambda _: http.Response(200, json=reply)))
        with getattr(sdk, name)(api_key="none", base_url="http://127.0.0.1", http_client=nowhere) as client:
            answer = functools.reduce(getattr, resource, client).create(model="none", **request)
        _build(answer)


def _build(value: Any) -> None:
    if hasattr(value, "model_rebuild"):
        value.model_rebuild()
        _build(list(vars(value).values()))
    elif isinstance(value, list):
        for part in value:
            _build(part)


@functools.cache
def _defer_certificates() -> None:
    """Each HTTP client parses a bundle of authorities as it is built, and most never open a TLS connection.

    A bundle is now read when its context is first used. A context that was somehow used without it would trust less.
    """
    import ssl

    context: Any = ssl.SSLContext
    load, lock = context.load_verify_locations, threading.Lock()

    def deferred(self: Any, cafile: Any = None, capath: Any = None, cadata: Any = None) -> None:
        if isinstance(cafile, str) and os.path.isfile(cafile) and os.path.getsize(cafile) > _BUNDLE_BYTES:
            with open(cafile, "rb") as file:  # now, since it may be a temporary file
                blocks = file.read().split(b"-----BEGIN ")[1:]
            if blocks and cadata is None and all(block.startswith(b"CERTIFICATE-") for block in blocks):
                text = b"-----BEGIN ".join([b"", *blocks]).decode("ascii", "ignore")
                vars(self).setdefault("_unread", []).append((None, capath, text))
                return
        load(self, cafile, capath, cadata)

    def loading_first(original: Any) -> Any:
        @functools.wraps(original)
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            with lock:
                for unread in vars(self).pop("_unread", []):
                    load(self, *unread)
            return original(self, *args, **kwargs)

        return method

    context.load_verify_locations = deferred
    for name in ("wrap_socket", "wrap_bio", "get_ca_certs", "cert_store_stats"):
        setattr(context, name, loading_first(getattr(context, name)))
