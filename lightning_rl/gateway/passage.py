"""One request on its way to a provider of its own protocol, and the reply on its way back, both as they are."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

import aiohttp
import orjson

from lightning_rl.gateway.additions import Insertion
from lightning_rl.gateway.errors import TOO_LONG, ApiError, outage
from lightning_rl.gateway.native import Native
from lightning_rl.gateway.native.anthropic import NativeMessages
from lightning_rl.gateway.native.openai import NativeChat, NativeResponses
from lightning_rl.gateway.protocols import Protocol
from lightning_rl.gateway.protocols.chat import ChatCompletions
from lightning_rl.gateway.protocols.messages import Messages
from lightning_rl.gateway.protocols.responses import Responses
from lightning_rl.gateway.providers import TRANSLATED_FIELDS, Providers, Refusal
from lightning_rl.records import Call, Json
from lightning_rl.system.logs import brief, log, once
from lightning_rl.system.web_server import MAX_BODY_BYTES
from lightning_rl.system.wire import event
from lightning_rl.text import parse_json, without_keys

NATIVE: dict[type[Protocol], Native] = {
    ChatCompletions: NativeChat(),
    Responses: NativeResponses(),
    Messages: NativeMessages(),
}
_UNKNOWN_OPTION = re.compile(r"unsupported|not supported|unknown.parameter|unrecognized|extra inputs", re.I)
_UNKNOWN_ID = re.compile(r"\b(item|response|conversation|container|file)s? (with|id|not found)", re.I)

Send = Callable[[bytes], Awaitable[None]]


def can_pass(protocol: Protocol, target: str, providers: Providers) -> bool:
    """Not if it goes on from a reply that was translated, whose ids the provider has never seen."""
    is_ours = protocol.continues and not protocol.continues.sampling.get("passed_through")
    return not is_ours and providers.speaks(target, NATIVE[type(protocol)].provider, type(protocol))


class Passage:
    """Once it `has_answered`, it writes the agent's reply in the protocol's place."""

    def __init__(self, protocol: Protocol, headers: Mapping[str, str], target: str, providers: Providers) -> None:
        self._protocol, self._headers, self._target, self._providers = protocol, headers, target, providers
        self._native = NATIVE[type(protocol)]
        self.has_answered = False
        self._reply: Json = {}
        self._closing = b""  # the stream's last events, which wait until the call is stored

    async def exchange(self, call: Call, insertion: Insertion, decoding: Json, send: Send | None) -> Json | None:
        """The reply in chat form. None if the provider lacks this route or an option, and a translation may do."""
        protocol, providers = self._protocol, self._providers
        body = self._native.request(protocol.body, insertion, providers.accepted(self._target, decoding))
        url, headers = self._native.address(self._headers)
        payload = orjson.dumps(body | {"model": providers.model_name(self._target)})
        headers["Content-Type"] = "application/json"
        async with (
            providers.spending(self._target),
            providers.session.post(url, data=payload, headers=headers, allow_redirects=False) as response,
        ):
            if response.status != 200:
                return self._refused(response.status, await response.text(errors="replace"), response.headers)
            self.has_answered = True
            providers.note_route(self._target, type(protocol), is_there=True)
            self._note_on(call)
            if send:
                self._reply = await self._relay_stream(response, call, send)
            else:
                self._rename(reply := parse_json(await response.read()), call)
                self._reply = reply
            return self._native.completion(self._reply)

    def _refused(self, status: int, text: str, headers: Mapping[str, str]) -> Json | None:
        """Many servers that pass for OpenAI have only its chat completions, and only their common options."""
        kind, providers = type(self._protocol), self._providers
        is_about_an_id = status == 404 and (providers.has_route(self._target, kind) or _UNKNOWN_ID.search(text))
        lacks_route = status in (404, 405) and not is_about_an_id
        has_rare_options = kind is ChatCompletions and self._protocol.body.keys() - TRANSLATED_FIELDS
        lacks_option = status in (400, 422) and (has_rare_options or _UNKNOWN_OPTION.search(text))
        if self._protocol.unserved or not (lacks_route or lacks_option) or TOO_LONG.search(text):
            raise Refusal(400 if is_about_an_id else status, text, headers)
        if lacks_route:
            providers.note_route(self._target, kind, is_there=False)
        message = f"{self._target} answered {status} to a request as it was, so that is translated"
        log.warning(f"{message}: {brief(without_keys(text))}", extra=once(message))
        return None

    def _note_on(self, call: Call) -> None:
        notes: Json = {"passed_through": True, "provider_tools": call.sampling.get("tools_left_out")}
        notes["instructed"] = self._native.keeps_its_ids and bool(self._protocol.body.get("instructions"))
        call.sampling = {name: value for name, value in (call.sampling | notes).items() if value}
        call.sampling.pop("tools_left_out", None)

    def _rename(self, head: Json, call: Call) -> None:
        """A reward names the reply by the id that the agent got, and the agent sees one stable model name."""
        if self._native.keeps_its_ids:
            call.response_id = str(head.get("id") or call.response_id)
        head.update(id=call.response_id, model=call.model)
        if "instructions" in head:  # echoed, and ours are no concern of the agent's
            head["instructions"] = self._protocol.body.get("instructions")

    async def _relay_stream(self, response: aiohttp.ClientResponse, call: Call, send: Send) -> Json:
        events: list[Json] = []
        wants_usage = (self._protocol.body.get("stream_options") or {}).get("include_usage")
        async for name, data in _server_sent_events(response):
            if data == b"[DONE]":
                self._closing += b"data: [DONE]\n\n" if self._closing else b""
                break
            events.append(part := parse_json(data))
            if part.get("error") or part.get("type") in ("error", "response.failed"):
                raise Refusal(500, data.decode(errors="replace"))
            if head := self._native.head(part):
                self._rename(head, call)
            if part.get("choices") == [] and part.get("usage") and not wants_usage:
                continue
            if self._closing or self._native.is_closing(part):
                self._closing += event(part, name)
            else:
                await send(event(part, name))
        if not self._closing:
            raise outage(f"{self._target} broke off its reply. Send the request again.")
        return self._native.whole_reply(events)

    def reply(self, completion: Json) -> Json:
        return self._reply

    def stream_end(self, completion: Json) -> bytes:
        return self._closing

    def stream_error(self, error: ApiError) -> bytes:
        if isinstance(self._protocol, Responses):
            return event({"type": "error", "message": error.message, **self._protocol.error(error)}, "error")
        return self._protocol.stream_error(error)


async def _server_sent_events(response: aiohttp.ClientResponse) -> AsyncIterator[tuple[str | None, bytes]]:
    """Each one's name, if it has one, and its data."""
    name, data = None, list[bytes]()
    while line := await response.content.readline(max_line_length=MAX_BODY_BYTES):
        field, _, value = line.strip().partition(b":")
        if field == b"event":
            name = value.strip().decode()
        elif field == b"data":
            data.append(value.strip())
        elif not line.strip() and data:
            yield name, b"\n".join(data)
            name, data = None, []
    if data:
        yield name, b"\n".join(data)
