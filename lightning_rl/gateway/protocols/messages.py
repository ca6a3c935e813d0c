"""Anthropic's Messages API."""

import json
from functools import partial

from lightning_rl.gateway.errors import ApiError
from lightning_rl.gateway.protocols import (
    Block,
    BlockProtocol,
    FindReply,
    chat_content,
    found_tools,
    picked,
    unservable,
)
from lightning_rl.gateway.requests import object_text
from lightning_rl.records import Json
from lightning_rl.system.wire import event, tool_call
from lightning_rl.text import parse_json

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_STOPS = {"tool_calls": "tool_use", "length": "max_tokens", "content_filter": "refusal"}
_ERRORS = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_HOSTED = ("web_search", "web_fetch", "code_execution", "tool_search", "advisor")
_SIGNATURE = "unsigned"
"""Clients drop a thinking block whose signature is empty."""


class Messages(BlockProtocol):
    """A request to /v1/messages."""

    id_prefix = "msg_"

    def to_chat(self, find_reply: FindReply) -> Json:
        body = self.body
        self.unserved += [unservable(f"`{name}`") for name in ("container", "mcp_servers") if body.get(name)]
        system = [{"role": "system", "content": body["system"]}] if body.get("system") else []
        messages = [message for turn in [*system, *body["messages"]] for message in _messages(turn, self.unserved)]
        open_turn = messages and messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")

        chat = picked(body, "model", "stream", "max_tokens", "temperature", "top_p", "top_k", stop="stop_sequences")
        tools = body.get("tools") or []
        hosted_tools = [tool for tool in tools if (tool.get("type") or "").startswith(_HOSTED)]
        self.left_out = [tool["type"] for tool in hosted_tools]
        functions = [tool for tool in tools if tool.get("type") in (None, "custom")]
        others = [tool for tool in tools if tool not in functions and tool not in hosted_tools]
        self.unserved += [unservable(f"A tool of type {tool['type']!r:.100}") for tool in others]
        chat |= {"messages": messages, "tools": list(map(_function, functions))}
        chat |= {"continue_final_message": True} if open_turn else {}
        if choice := body.get("tool_choice"):
            named = choice["type"] == "tool" and {"type": "function", "function": {"name": choice["name"]}}
            chat["tool_choice"] = named or _CHOICES.get(choice["type"], choice["type"])
            chat |= {"parallel_tool_calls": False} if choice.get("disable_parallel_tool_use") else {}
        if form := (body.get("output_config") or {}).get("format") or body.get("output_format"):
            schema = {"name": "output", "schema": form["schema"], "strict": True}
            chat["response_format"] = {"type": "json_schema", "json_schema": schema}
        # An agent that did not ask for thinking takes the first block for the text.
        self.shows_reasoning = bool(body.get("thinking")) and body["thinking"]["type"] != "disabled"
        if body.get("thinking"):
            chat["chat_template_kwargs"] = {"enable_thinking": self.shows_reasoning}
        return chat

    def reply(self, completion: Json) -> Json:
        content = list(map(_block, self.blocks(completion["choices"][0]["message"])))
        return _message(completion) | {"content": content, "usage": _usage(completion)} | _stop(completion)

    def begin(self) -> bytes:
        usage = {"input_tokens": len(self.head["prompt_token_ids"] or []), "output_tokens": 0}
        return _event("message_start", message=_message(self.head) | {"usage": usage})

    def open(self, place: int, block: Block) -> bytes:
        return _event("content_block_start", index=place, content_block=_block(block))

    def fill(self, place: int, piece: Block) -> bytes:
        if piece.kind == "tool_call":
            delta = {"type": "input_json_delta", "partial_json": json.dumps(_block(piece)["input"])}
        else:
            name = "thinking" if piece.kind == "reasoning" else "text"
            delta = {"type": f"{name}_delta", name: piece.text}
        return _event("content_block_delta", index=place, delta=delta)

    def close(self, place: int, block: Block) -> bytes:
        signature = {"type": "signature_delta", "signature": _SIGNATURE}
        signing = _event("content_block_delta", index=place, delta=signature) if block.kind == "reasoning" else b""
        return signing + _event("content_block_stop", index=place)

    def finish(self, completion: Json) -> bytes:
        return _event("message_delta", delta=_stop(completion), usage=_usage(completion)) + _event("message_stop")

    def stream_error(self, error: ApiError) -> bytes:
        return event(self.error(error), "error")

    @staticmethod
    def error(error: ApiError) -> Json:
        # Agents know an overflow by Anthropic's wording, since its errors have no codes.
        message = f"prompt is too long: {error.message}" if error.code == "context_length_exceeded" else error.message
        kind = _ERRORS.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message, "code": error.code}}


def _function(tool: Json) -> Json:
    return {"type": "function", "function": picked(tool, "name", "description", "strict", parameters="input_schema")}


def _messages(turn: Json, unserved: list[ApiError]) -> list[Json]:
    """One turn in chat form, where each tool result is a message of its own."""
    role, blocks = turn["role"], turn["content"]
    if role == "system" and not blocks:
        return []
    if isinstance(blocks, str):
        return [{"role": role, "content": blocks}]
    results, other_blocks, part = [], [], partial(_part, unserved)
    message: Json = {"role": role, "content": None}
    for block in blocks:
        match block["type"]:
            case "tool_result":
                content = chat_content(block.get("content") or "", part)
                results.append({"role": "tool", "tool_call_id": block["tool_use_id"], "content": content})
            case "tool_use":
                call = tool_call(block["id"], block["name"], json.dumps(block["input"], ensure_ascii=False))
                message.setdefault("tool_calls", []).append(call)
            case "thinking" | "redacted_thinking":
                message["reasoning"] = message.get("reasoning", "") + block.get("thinking", "")
            case kind if kind.endswith(("_tool_use", "_tool_result")):  # the provider's own work, within one reply
                unserved.append(unservable(f"Content of type {kind!r:.100}"))
            case _:
                other_blocks.append(block)
    if other_blocks or "tool_calls" not in message:
        message["content"] = chat_content(other_blocks, part)
    return [*results, message] if other_blocks or not results else results


def _part(unserved: list[ApiError], block: Json) -> Json:
    source = block.get("source") or {}
    match block["type"], source.get("type"):
        case "text", _:
            return {"type": "text", "text": block["text"]}
        case "tool_reference", _:
            return {"type": "text", "text": found_tools([block["tool_name"]])}
        case "document", "text":
            return {"type": "text", "text": source["data"]}
        case "image", "base64" | "url":
            url = source.get("url") or f"data:{source['media_type']};base64,{source['data']}"
            return {"type": "image_url", "image_url": {"url": url}}
    unserved.append(unservable(f"Content of type {block['type']!r:.100}", "send text, or an image by its data or URL"))
    return {"type": block["type"]}


def _event(name: str, **fields: object) -> bytes:
    return event({"type": name, **fields}, name)


def _message(head: Json) -> Json:
    unfinished = {"type": "message", "role": "assistant", "stop_reason": None, "stop_sequence": None}
    return picked(head, "id", "model") | unfinished | {"content": []}


def _block(block: Block) -> Json:
    if block.kind == "tool_call":
        arguments = parse_json(object_text(block.text))
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.text else ""}
    return {"type": "text", "text": block.text}


def _usage(completion: Json) -> Json:
    return picked(completion["usage"], input_tokens="prompt_tokens", output_tokens="completion_tokens")


def _stop(completion: Json) -> Json:
    (choice, *_) = completion["choices"]
    if choice["finish_reason"] == "stop" and isinstance(choice["stop_reason"], str):
        return {"stop_reason": "stop_sequence", "stop_sequence": choice["stop_reason"]}
    return {"stop_reason": _STOPS.get(choice["finish_reason"], "end_turn"), "stop_sequence": None}
