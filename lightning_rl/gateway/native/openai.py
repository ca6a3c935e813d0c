"""OpenAI's chat completions and Responses."""

import os
from collections.abc import Mapping

from lightning_rl.gateway.additions import Insertion
from lightning_rl.gateway.native import Native, lower_cap, one_choice, with_temperature
from lightning_rl.gateway.protocols.chat import with_function_calls
from lightning_rl.gateway.protocols.responses import Responses
from lightning_rl.records import Json
from lightning_rl.system.wire import Assembler
from lightning_rl.text import message_text

_CAPS = ("max_tokens", "max_completion_tokens")
_ENDS = ("response.completed", "response.incomplete")


class _OpenAI(Native):
    provider = "openai"
    path: str

    def address(self, headers: Mapping[str, str]) -> tuple[str, dict[str, str]]:
        base = os.getenv("OPENAI_BASE_URL") or os.getenv("OPENAI_API_BASE") or "https://api.openai.com/v1"
        sent = {
            "Authorization": f"Bearer {os.getenv('OPENAI_API_KEY', '')}",
            "OpenAI-Organization": os.getenv("OPENAI_ORGANIZATION") or os.getenv("OPENAI_ORG_ID"),
            "OpenAI-Project": os.getenv("OPENAI_PROJECT_ID"),
            "OpenAI-Beta": headers.get("OpenAI-Beta"),
        }
        return base.rstrip("/") + self.path, {name: value for name, value in sent.items() if value}


class NativeChat(_OpenAI):
    """POST /chat/completions."""

    path = "/chat/completions"

    def request(self, body: Json, insertion: Insertion, decoding: Json) -> Json:
        # OpenAI refuses these, and the policy does not: its own `reasoning`, and options about tools without tools.
        refused = (
            "api_base",
            "api_key",
            *(() if body.get("tools") else ("tools", "tool_choice", "parallel_tool_calls")),
        )
        body = {name: value for name, value in with_temperature(body, decoding).items() if name not in refused}
        messages = [{name: value for name, value in each.items() if name != "reasoning"} for each in body["messages"]]
        body["messages"] = insertion.into_chat(messages)
        for name in [name for name in _CAPS if body.get(name)] or [name for name in _CAPS if name in decoding]:
            body[name] = lower_cap(body.get(name), decoding)
        if body.get("stream"):
            body["stream_options"] = (body.get("stream_options") or {}) | {"include_usage": True}
        return body

    def completion(self, reply: Json) -> Json:
        choices = [
            {"message": with_function_calls(each["message"]), "finish_reason": each.get("finish_reason") or "stop"}
            for each in reply["choices"]
        ]
        return {"choices": choices, "usage": reply.get("usage")}

    def whole_reply(self, events: list[Json]) -> Json:
        assembler = Assembler()
        for event in events:
            assembler.add(event)
        return assembler.completion()

    def is_closing(self, event: Json) -> bool:
        return any(choice.get("finish_reason") for choice in event.get("choices") or [])

    def head(self, event: Json) -> Json | None:
        return event


class NativeResponses(_OpenAI):
    """POST /responses."""

    path = "/responses"
    keeps_its_ids = True

    def request(self, body: Json, insertion: Insertion, decoding: Json) -> Json:
        body = dict(with_temperature(body, decoding))
        if cap := lower_cap(body.get("max_output_tokens"), decoding):
            body["max_output_tokens"] = cap
        if insertion.instructions:
            body["instructions"] = insertion.after(body.get("instructions"))
        # The provider has the earlier turns of a conversation that goes on, and the examples among them.
        if insertion.turns and not body.get("previous_response_id") and not body.get("conversation"):
            given = body.get("input") or []
            items = [{"role": "user", "content": given}] if isinstance(given, str) else given
            turns = [item for message in insertion.turns for item in _items(message)]
            body["input"] = insertion.into(items, lambda item: item.get("role") == "user", turns)
        return body

    def completion(self, reply: Json) -> Json:
        if reply.get("status") in ("failed", "cancelled"):
            raise ValueError(f"the response is {reply['status']}: {reply.get('error')}")
        parts = Responses({"input": reply["output"]}).to_chat(lambda _: None)["messages"]
        message = {
            "content": "\n".join(filter(None, map(message_text, parts))),
            "reasoning": "\n".join(part["reasoning"] for part in parts if "reasoning" in part),
            "tool_calls": [call for part in parts for call in part.get("tool_calls", [])],
        }
        reason, usage = (reply.get("incomplete_details") or {}).get("reason"), reply.get("usage") or {}
        finish = {"max_output_tokens": "length", "content_filter": "content_filter"}.get(reason or "", "stop")
        input_tokens, output_tokens = usage.get("input_tokens") or 0, usage.get("output_tokens") or 0
        return one_choice(message, finish, input_tokens, output_tokens, usage.get("input_tokens_details"))

    def whole_reply(self, events: list[Json]) -> Json:
        return next(event["response"] for event in events if self.is_closing(event))

    def is_closing(self, event: Json) -> bool:
        return event.get("type") in _ENDS

    def head(self, event: Json) -> Json | None:
        return event.get("response")


def _items(message: Json) -> list[Json]:
    if message["role"] == "tool":
        return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}]
    calls = [
        {"type": "function_call", "call_id": each["id"], **each["function"]} for each in message.get("tool_calls", [])
    ]
    return [{"role": message["role"], "content": message["content"]}, *calls] if message["content"] else calls
