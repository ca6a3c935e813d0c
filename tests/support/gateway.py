"""What the gateway's tests share: a look into the store, requests in each protocol, and the SDKs' own types."""

import functools
import json
import socket
from contextlib import closing
from dataclasses import dataclass
from urllib.parse import urlsplit

from lightning_rl.store import Store
from support.command import Project, Served
from support.scripted import ScriptedEngine

CHAT, RESPONSES, MESSAGES = PATHS = ("/v1/chat/completions", "/v1/responses", "/v1/messages")
NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOL = {"type": "function", "function": {"name": "multiply", "parameters": NUMBERS}}


def question(path, text="Hi", /, **more):
    """The smallest request of a protocol."""
    messages = [{"role": "user", "content": text}]
    own = {CHAT: {"messages": messages}, RESPONSES: {"input": text}, MESSAGES: {"messages": messages, "max_tokens": 99}}
    return {"model": "any", **own[path], **more}


def stored(project, episode_id):
    """The whole episode, or None."""
    with closing(Store(project.run_dir)) as store:
        episode = store.episode(episode_id)
        return episode and store.with_details(episode, {})


def stored_spans(project, episode):
    with closing(Store(project.run_dir)) as store:
        return store.spans(episode.trace_id)


def episode_of(reply):
    return reply.headers["x-lightning-episode"]


def begin_request(served, path, body, header="Accept: */*"):
    """A socket on which a request has been sent, for a client that reads slowly or hangs up."""
    address, data = urlsplit(served.url), body if isinstance(body, bytes) else json.dumps(body).encode()
    connection = socket.create_connection((address.hostname, address.port), timeout=60)
    head = f"POST {path} HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Length: {len(data)}\r\n{header}\r\n\r\n"
    connection.sendall(head.encode("latin-1") + data)
    return connection


def read_until(connection, marker):
    data = b""
    while marker not in data:
        block = connection.recv(65536)
        assert block, data
        data += block
    return data


@dataclass
class Shared(Served):
    project: Project
    engine: ScriptedEngine

    def say(self, *replies):
        """Scripts the engine's next replies. The last one is repeated."""
        waiting = list(replies)
        self.engine.script = lambda _: waiting.pop(0) if len(waiting) > 1 else waiting[0]

    def calls(self, reply):
        """The recorded calls of the reply's episode."""
        return stored(self.project, episode_of(reply)).calls


@functools.cache
def _validator(path, streamed):
    from anthropic.types import Message, RawMessageStreamEvent
    from openai.types.chat import ChatCompletion, ChatCompletionChunk
    from openai.types.responses import Response, ResponseStreamEvent
    from pydantic import TypeAdapter

    types = {
        CHAT: (ChatCompletion, ChatCompletionChunk),
        RESPONSES: (Response, ResponseStreamEvent),
        MESSAGES: (Message, RawMessageStreamEvent),
    }
    return TypeAdapter(types[path][streamed])


def validated(path, reply):
    """The reply, or its events, as the SDK's own types. The SDKs themselves do not check what they read."""
    assert reply.status == 200, reply.text
    if reply.headers["Content-Type"] != "text/event-stream":
        return _validator(path, False).validate_python(reply.json, strict=True)
    return [_validator(path, True).validate_python(event, strict=True) for event in reply.events]
