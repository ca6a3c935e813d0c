"""OpenAI's Responses API. Stored replies are the run's own calls, so their ids outlive a restart."""

import re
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
from lightning_rl.gateway.protocols.responses_tools import Tools, as_function_call, flat_name
from lightning_rl.records import Call, Json
from lightning_rl.system.wire import event

_INSTRUCTED = "resp_i"
"""Begins the id of a reply whose first message is its `instructions`, which the next request does not inherit."""
_ITEM_ID = re.compile(r"(?:msg|rs|fc)_(i?[0-9a-f]{32})_\d+")
_EVENTS = {"reasoning": "reasoning_text", "content": "output_text", "tool_call": "function_call_arguments"}
_SHELL_NOISE = re.compile(r"\AChunk ID: \w+\nWall time: [\d.]+ seconds\n")
"""Codex opens each shell result with these lines. They never repeat, so two episodes would never share a history."""
_CUT_SHORT = {"length": "max_output_tokens", "content_filter": "content_filter"}


def _reply_with(item: Json, find_reply: FindReply) -> Call | None:
    """The id of an item of ours also names the reply that it was in."""
    ours = _ITEM_ID.fullmatch(item.get("id") or "")
    return find_reply(f"resp_{ours[1]}") if ours else None


class Responses(BlockProtocol):
    """A request to /v1/responses."""

    id_prefix = "resp_"
    _sequence = 0

    def __init__(self, body: Json) -> None:
        super().__init__(body)
        self._tools = Tools()
        self.left_out, self.unserved = self._tools.left_out, self._tools.unserved

    def to_chat(self, find_reply: FindReply) -> Json:
        body = self.body
        instead = "send the whole `input`, or a `previous_response_id`"
        if body.get("background"):  # its reply would come to no request
            raise unservable("`background`", instead)
        self.unserved += [unservable(f"`{name}`", instead) for name in ("conversation", "prompt") if body.get(name)]
        messages = self._history(find_reply)
        if body.get("instructions"):
            self.id_prefix = _INSTRUCTED
            messages.insert(0, {"role": "system", "content": body["instructions"]})
        self._tools.add(body.get("tools") or [])
        given, turn = body.get("input") or [], list[Json]()
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        for item in items:
            if resolved := self._resolved(item, find_reply):
                _append(turn, resolved, self._tools)
        # Each reply is read with its whole conversation, so only the latest is looked up.
        replies = (_reply_with(item, find_reply) for item in reversed(items))
        self.continues = next(filter(None, replies), self.continues)
        if self.unserved and not messages + turn:
            turn.append({"role": "user", "content": [{"type": "kept_by_the_provider"}]})

        chat = picked(
            body, "model", "stream", "temperature", "top_p", "parallel_tool_calls", max_tokens="max_output_tokens"
        )
        chat |= picked(body.get("reasoning") or {}, reasoning_effort="effort")
        chat |= {"messages": messages + turn, "tools": list(self._tools.functions.values())}
        if choice := body.get("tool_choice"):
            if isinstance(choice, str):
                chat["tool_choice"] = choice
            elif choice["type"] in ("function", "custom"):
                chat["tool_choice"] = {"type": "function", "function": {"name": flat_name(choice)}}
            else:
                self.unserved.append(unservable(f"A tool choice of type {choice['type']!r:.100}"))
        if form := (body.get("text") or {}).get("format"):
            schema = picked(form, "name", "description", "schema", "strict")
            chat["response_format"] = {"type": form["type"]} | ({"json_schema": schema} if schema else {})
        return chat

    def _history(self, find_reply: FindReply) -> list[Json]:
        if not (previous := self.body.get("previous_response_id")):
            return []
        self.continues = call = find_reply(str(previous))
        if call is None or call.response is None:
            unknown = f"There is no response with the id {previous!r:.100}."
            self.unserved.append(ApiError(400, unknown, "previous_response_not_found"))
            return []
        was_instructed = call.response_id.startswith(_INSTRUCTED) or call.sampling.get("instructed")
        inherited = call.messages[1:] if was_instructed else call.messages
        return [*inherited, call.response]

    def _resolved(self, item: Json, find_reply: FindReply) -> Json | None:
        """The item, or the one that it refers to."""
        if (item.get("type") or ("message" if "role" in item else "item_reference")) != "item_reference":
            return item
        call = _reply_with(item, find_reply)
        items = self._items(call.response_id, self.blocks(call.response)) if call and call.response else []
        if found := [each for each in items if each["id"] == item["id"]]:
            return found[0]
        self.unserved.append(ApiError(400, f"There is no item with the id {item['id']!r:.100}."))
        return None

    def reply(self, completion: Json) -> Json:
        return self._finished(completion, self.blocks(completion["choices"][0]["message"]))

    def _response(self, head: Json, status: str, blocks: list[Block]) -> Json:
        echoed = picked(
            self.body,
            *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id"),
            *("reasoning", "temperature", "text", "tool_choice", "tools", "top_p"),
        )
        return {
            **picked(head, "id", "model", created_at="created"),
            **{"parallel_tool_calls": True, "tool_choice": "auto", "tools": []} | echoed,
            "object": "response",
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": self._items(head["id"], blocks),
        }

    def _finished(self, completion: Json, blocks: list[Block]) -> Json:
        reason = _CUT_SHORT.get(completion["choices"][0]["finish_reason"])
        usage = picked(
            completion["usage"], "total_tokens", input_tokens="prompt_tokens", output_tokens="completion_tokens"
        )
        usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
        usage["output_tokens_details"] = {"reasoning_tokens": 0}
        response = self._response(completion, "incomplete" if reason else "completed", blocks)
        return response | {"usage": usage, "incomplete_details": reason and {"reason": reason}}

    def _event(self, name: str, /, **fields: object) -> bytes:
        self._sequence += 1
        return event({"type": name, "sequence_number": self._sequence - 1, **fields}, name)

    def begin(self) -> bytes:
        response = self._response(self.head, "in_progress", [])
        return b"".join(self._event(f"response.{name}", response=response) for name in ("created", "in_progress"))

    def _text_event(self, name: str, place: int, block: Block, /, **fields: object) -> bytes:
        """An event about the text of an item."""
        fields |= {"item_id": self._item(self.head["id"], place, block)["id"], "output_index": place}
        fields |= {} if block.kind == "tool_call" else {"content_index": 0}
        fields |= {"logprobs": []} if name.startswith("output_text") else {}
        return self._event(f"response.{name}", **fields)

    def open(self, place: int, block: Block) -> bytes:
        item = self._item(self.head["id"], place, block)
        empty: Json = item | {"status": "in_progress"} | ({"content": []} if "content" in item else {})
        empty |= {"input": ""} if "input" in item else {}
        return self._event("response.output_item.added", output_index=place, item=empty) + b"".join(
            self._text_event("content_part.added", place, block, part=part) for part in item.get("content", [])
        )

    def fill(self, place: int, piece: Block) -> bytes:
        item = self._item(self.head["id"], place, piece)
        name = _text_events(item, piece)
        return self._text_event(f"{name}.delta", place, piece, delta=item.get("input", piece.text)) if name else b""

    def close(self, place: int, block: Block) -> bytes:
        item = self._item(self.head["id"], place, block)
        text = picked(item, "input") or picked(item, "name", "arguments") or {"text": block.text}
        name = _text_events(item, block)
        events = [self._text_event(f"{name}.done", place, block, **text)] if name else []
        events += [self._text_event("content_part.done", place, block, part=part) for part in item.get("content", [])]
        return b"".join(events) + self._event("response.output_item.done", output_index=place, item=item)

    def finish(self, completion: Json) -> bytes:
        response = self._finished(completion, self.streamed)
        return self._event(f"response.{response['status']}", response=response)

    def stream_error(self, error: ApiError) -> bytes:
        # The SDKs raise only for an event that has an `error` object, and frameworks look for `response.failed`.
        events = self._event("error", code=error.code, message=error.message, param=None, **self.error(error))
        failure = {"error": {"code": "server_error", "message": error.message}}
        return events + self._event("response.failed", response=self._response(self.head, "failed", []) | failure)

    def _items(self, response_id: str, blocks: list[Block]) -> list[Json]:
        return [self._item(response_id, place, block) for place, block in enumerate(blocks)]

    def _item(self, response_id: str, place: int, block: Block) -> Json:
        name, done = f"{response_id.removeprefix('resp_')}_{place}", {"status": "completed"}
        if block.kind == "tool_call":
            return self._tools.item(block) | {"id": f"fc_{name}", **done}
        part: Json = {"type": _EVENTS[block.kind], "text": block.text}
        if block.kind == "reasoning":
            return {"type": "reasoning", "id": f"rs_{name}", "summary": [], "content": [part], **done}
        part |= {"annotations": [], "logprobs": []}
        return {"type": "message", "id": f"msg_{name}", "role": "assistant", "content": [part], **done}


def _text_events(item: Json, block: Block) -> str | None:
    """The name of the events that carry an item's text. A search for tools has none."""
    return {"custom_tool_call": "custom_tool_call_input", "tool_search_call": None}.get(
        item["type"], _EVENTS[block.kind]
    )


def _append(messages: list[Json], item: Json, tools: Tools) -> None:
    """The items of one reply (reasoning, text, calls) become one message again, as the policy wrote it."""
    last = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
    part = partial(_part, tools.unserved)
    match kind := item.get("type") or "message":
        case "message" if item["role"] == "assistant" and last and last["content"] is None:
            last["content"] = chat_content(item["content"], part)
        case "message":
            messages.append({"role": item["role"], "content": chat_content(item["content"], part)})
        case "reasoning":
            if text := "\n".join(each["text"] for each in item.get("content") or item.get("summary") or []):
                messages.append({"role": "assistant", "content": None, "reasoning": text})
        case "function_call" | "custom_tool_call" | "tool_search_call":
            _append_call(messages, item)
        case "function_call_output" | "custom_tool_call_output":
            output = chat_content(item["output"], part)
            output = _SHELL_NOISE.sub("", output) if isinstance(output, str) else output
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": output})
        case "tool_search_output":
            output = found_tools(tools.add(item["tools"]))
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": output})
        case "additional_tools":
            tools.add(item["tools"])
        case "agent_message":
            parts = [{"type": "text", "text": f"From {item['author']}:"}, *item["content"]]
            messages.append({"role": "user", "content": chat_content(parts, part)})
        case _:
            tools.unserved.append(unservable(f"An input item of type {kind!r:.100}"))
            if "call_id" in item and kind.endswith("_output"):
                messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": [{"type": kind}]})
            elif "call_id" in item:
                _append_call(messages, item)


def _append_call(messages: list[Json], item: Json) -> None:
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": None})
    call = {"id": item["call_id"], "type": "function", "function": as_function_call(item)}
    messages[-1].setdefault("tool_calls", []).append(call)


def _part(unserved: list[ApiError], part: Json) -> Json:
    match part["type"]:
        case "input_text" | "output_text" | "text":
            return {"type": "text", "text": part["text"]}
        case "encrypted_content":  # between Codex's agents. Only a hosted service would have encrypted it
            return {"type": "text", "text": part["encrypted_content"]}
        case "refusal":
            return {"type": "text", "text": part["refusal"]}
        case "input_image" if part.get("image_url"):
            return {"type": "image_url", "image_url": picked(part, "detail", url="image_url")}
    unserved.append(unservable(f"Content of type {part['type']!r:.100}", "send text, or an image as a data: URL"))
    return {"type": part["type"]}
