"""Anthropic's Messages."""

import os
from collections.abc import Mapping

from lightning_rl.gateway.additions import Insertion
from lightning_rl.gateway.native import Native, lower_cap, one_choice, with_temperature
from lightning_rl.gateway.protocols.messages import Messages
from lightning_rl.gateway.requests import object_text
from lightning_rl.records import Json
from lightning_rl.text import message_text, parse_json

_FINISH = {"max_tokens": "length", "model_context_window_exceeded": "length", "refusal": "content_filter"}
_INPUT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class NativeMessages(Native):
    """POST /v1/messages."""

    provider = "anthropic"

    def address(self, headers: Mapping[str, str]) -> tuple[str, dict[str, str]]:
        base = os.getenv("ANTHROPIC_API_BASE") or os.getenv("ANTHROPIC_BASE_URL") or "https://api.anthropic.com"
        key, token = os.getenv("ANTHROPIC_API_KEY"), os.getenv("ANTHROPIC_AUTH_TOKEN")
        sent = {
            "x-api-key": key,
            "Authorization": f"Bearer {token}" if token and not key else None,
            "anthropic-version": headers.get("anthropic-version") or "2023-06-01",
            "anthropic-beta": headers.get("anthropic-beta"),
        }
        url = base.rstrip("/").removesuffix("/v1/messages") + "/v1/messages"
        return url, {name: value for name, value in sent.items() if value}

    def request(self, body: Json, insertion: Insertion, decoding: Json) -> Json:
        thinking = body.get("thinking") or {"type": "disabled"}
        # While it thinks, the model takes no temperature, and its budget for that is a part of its cap.
        body = dict(with_temperature(body, decoding) if thinking["type"] == "disabled" else body)
        if cap := lower_cap(body.get("max_tokens"), decoding, more=thinking.get("budget_tokens") or 0):
            body["max_tokens"] = cap
        if insertion.instructions:
            body["system"] = insertion.after(body.get("system"))
        body["messages"] = insertion.into(body["messages"], _is_users, list(map(_turn, insertion.turns)))
        return body

    def completion(self, reply: Json) -> Json:
        turn = {"role": "assistant", "content": reply["content"]}
        message = Messages({"messages": [turn]}).to_chat(lambda _: None)["messages"][-1]
        usage, finish = reply.get("usage") or {}, _FINISH.get(reply.get("stop_reason") or "", "stop")
        input_tokens = sum(usage.get(name) or 0 for name in _INPUT_COUNTS)
        message["content"] = message_text(message)
        cached = {
            "cached_tokens": usage.get("cache_read_input_tokens"),
            "cache_write_tokens": usage.get("cache_creation_input_tokens"),
            "cache_creation_token_details": usage.get("cache_creation"),
        }
        return one_choice(message, finish, input_tokens, usage.get("output_tokens") or 0, cached)

    def whole_reply(self, events: list[Json]) -> Json:
        reply: Json = {}
        blocks: dict[int, Json] = {}
        for event in events:
            match event["type"]:
                case "message_start":
                    reply = dict(event["message"])
                case "content_block_start":
                    blocks[event["index"]] = dict(event["content_block"])
                case "content_block_delta":
                    for name in event["delta"].keys() & {"text", "thinking", "partial_json"}:
                        blocks[event["index"]][name] = blocks[event["index"]].get(name, "") + event["delta"][name]
                case "message_delta":
                    counted = {name: count for name, count in (event.get("usage") or {}).items() if count is not None}
                    reply |= event["delta"] | {"usage": (reply.get("usage") or {}) | counted}
        for block in (block for block in blocks.values() if block.get("partial_json")):
            block["input"] = parse_json(object_text(block["partial_json"]))
        return reply | {"content": list(blocks.values())}

    def is_closing(self, event: Json) -> bool:
        return event.get("type") in ("message_delta", "message_stop")

    def head(self, event: Json) -> Json | None:
        return event.get("message")


def _is_users(turn: Json) -> bool:
    blocks = turn["content"] if isinstance(turn["content"], list) else []
    return turn["role"] == "user" and not any(block["type"] == "tool_result" for block in blocks)


def _turn(message: Json) -> Json:
    """Anthropic joins neighbouring turns of one role by itself."""
    if message["role"] == "tool":
        result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}
        return {"role": "user", "content": [result]}
    uses = [
        {"type": "tool_use", "id": each["id"], "name": function["name"], "input": parse_json(function["arguments"])}
        for each in message.get("tool_calls", [])
        if (function := each["function"])
    ]
    texts = [{"type": "text", "text": message["content"]}] if message["content"] else []
    return {"role": message["role"], "content": texts + uses if uses else message["content"]}
