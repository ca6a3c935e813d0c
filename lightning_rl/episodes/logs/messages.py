"""Brings messages into chat form, from the many shapes in which tracing libraries record them."""

from typing import Any

from lightning_rl.episodes.logs.entries import (
    WRONG_SHAPE,
    Log,
    LoggedCall,
    Passed,
    as_object,
    decoded,
    digest,
    first,
    token_count,
)
from lightning_rl.gateway import requests
from lightning_rl.gateway.protocols import chat_content, picked
from lightning_rl.gateway.protocols.responses import Responses
from lightning_rl.records import Call, Json
from lightning_rl.system.wire import INSTRUCTING_ROLES, tool_call, with_call_ids
from lightning_rl.text import as_text, message_text

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "ai": "assistant", "model": "assistant", "function": "tool"}
_SAID = {"content", "contents", "parts", "tool_calls", "function_call"}
_RESPONSES_ITEMS = ("function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output", "reasoning")
_WRAPPERS = ("messages", "message", "input", "contents", "output", "outputs", "kwargs")
_ALTERNATIVES = ("choices", "generations", "candidates")
_CUT_SHORT = dict.fromkeys(("length", "max_tokens", "max_output_tokens"), "length")
_CUT_SHORT |= {"content_filter": "content_filter"}


def add_traced_call(log: Log, trace: str, span: str, prompt: Any, reply: Any, facts: Json) -> None:
    """`facts` has `started` and `ended`, and any of `system`, `tools`, `model`, `id`, `finish` and the token counts."""
    if decoded(prompt) in (None, "", [], {}) or decoded(reply) in (None, "", [], {}):
        log.passed[Passed.NO_TEXT] += 1
        return
    try:
        call = _call(prompt, reply, facts)
        requests.check({"messages": [*call.messages, call.response], "tools": call.tools})
    except WRONG_SHAPE:
        log.passed[Passed.UNREADABLE] += 1
        return
    if is_blank(call.response) or all(map(is_blank, call.messages)):
        log.passed[Passed.NO_TEXT] += 1
        return
    identity = digest(trace, call.response_id or span, list(map(gist, [*call.messages, call.response])))
    log.calls.append(LoggedCall(call, identity, trace, span))


def is_blank(message: Json | None) -> bool:
    return not first(message or {}, "content", "tool_calls", "refusal")


def gist(message: Json | None) -> list[Any]:
    """What stays the same when a message is recorded twice, or sent back as history."""
    message = message or {}
    uses = [
        (use["function"]["name"], decoded(use["function"].get("arguments"))) for use in message.get("tool_calls") or []
    ]
    return [message.get("role"), message_text(message).strip(), uses]


def reply_of(value: Any) -> Json:
    """The assistant's message in a recorded output. An output that holds no message is the reply's own text."""
    if items := _items(value):
        parts = [each for each in _chat(items, "assistant") if each["role"] == "assistant"]
        parts = parts if _are_responses_items(items) else parts[:1]  # any others are further choices
    elif _are_blocks(blocks := decoded(value)):
        parts = _messages({"content": blocks}, "assistant")
    else:
        wrapped = as_object(value)
        inner = _first_choice(wrapped)
        text = inner.get("text") if inner else first(wrapped, "output", "outputs") if len(wrapped) == 1 else value
        parts = [{"content": as_text(value if text is None else text)}]
    uses = [use for part in parts for use in part.get("tool_calls", [])]
    text = "\n".join(filter(None, map(message_text, parts)))
    more = {"reasoning": "\n".join(part["reasoning"] for part in parts if "reasoning" in part), "tool_calls": uses}
    return {"role": "assistant", "content": text or (None if uses else "")} | {k: v for k, v in more.items() if v}


def _call(prompt: Any, reply: Any, facts: Json) -> Call:
    request, whole = as_object(prompt), as_object(reply)
    tools = list(decoded(facts.get("tools") or first(request, "tools", "functions")) or [])
    if items := _items(prompt):
        # Langfuse's handler for LangChain lists the tools' definitions as messages.
        listed = [each for each in items if each.get("role") == "tool" and _is_definition(each)]
        messages = _chat([each for each in items if each not in listed], "user")
        tools = tools or [each["content"] for each in listed]
    else:
        text = first(request, "input", "prompt", "prompts", "contents") if request else prompt
        (text,) = text if isinstance(text, list) else [text]
        if not isinstance(text, str):
            raise TypeError("it is neither messages nor text")
        messages = [{"role": "user", "content": text}]
    system = facts.get("system") or first(request, "system", "instructions")
    if system and messages[0]["role"] not in INSTRUCTING_ROLES:
        blocks = decoded(system)
        messages = _messages({"content": blocks if _are_blocks(blocks) else system}, "system") + messages

    response, item, choice = reply_of(reply), (_items(reply) or [{}])[0], _first_choice(whole)
    # Where the providers' own replies and LangChain's messages keep the other facts.
    about = item | as_object(item.get("response_metadata")) | as_object(choice.get("generation_info")) | choice
    about |= whole if choice or "usage" in whole or "usage_metadata" in whole else {}
    usage = as_object(first(about, "usage_metadata", "usage"))
    finish = facts.get("finish") or first(about, "finish_reason", "stop_reason")
    finish = finish or as_object(about.get("incomplete_details")).get("reason")
    return Call(
        episode_id="",
        response_id=as_text(facts.get("id") or about.get("id") or ""),
        messages=messages,
        tools=tools_of(tools),
        response=response,
        finish_reason=_CUT_SHORT.get(as_text(finish).lower(), "tool_calls" if "tool_calls" in response else "stop"),
        model=as_text(facts.get("model") or request.get("model") or first(about, "model", "model_name") or ""),
        input_tokens=token_count(facts.get("input_tokens") or first(usage, "input_tokens", "prompt_tokens")),
        output_tokens=token_count(facts.get("output_tokens") or first(usage, "output_tokens", "completion_tokens")),
        started=facts["started"],
        ended=facts["ended"],
    )


def tools_of(definitions: list[Any]) -> list[Json] | None:
    """The functions among them. A tool that its provider runs has no name, or a type of its own."""
    tools = []
    for tool in map(as_object, definitions):
        function = tool.get("function") or tool
        if function.get("name") and tool.get("type") in (None, "function", "custom"):
            schema = as_object(first(function, "parameters", "input_schema", "parameters_json_schema"))
            described = picked(function, "name", "description", "strict") | ({"parameters": schema} if schema else {})
            tools.append({"type": "function", "function": described})
    return tools or None


def _is_definition(item: Json) -> bool:
    content = item.get("content")
    return (
        isinstance(content, dict) and not item.get("tool_call_id") and bool(first(content, "function", "input_schema"))
    )


def _first_choice(whole: Json) -> Json:
    choice = first(whole, *_ALTERNATIVES)
    while choice and isinstance(choice, list):
        choice = choice[0]
    return choice if isinstance(choice, dict) else {}


def _items(value: Any) -> list[Json]:
    """The messages that a value holds, however they are wrapped. Empty if it is anything else."""
    if isinstance(value := decoded(value), list):
        if any(isinstance(each, dict) and each.get("type") == "message" for each in value):
            return value  # among the Responses API's items, which are of many types
        found = list(map(_items, value))
        return [item for items in found for item in items] if all(found) else []
    if not isinstance(value, dict):
        return []
    if "lc" in value and as_text(value["id"][-1]).endswith(("Message", "MessageChunk")):
        return [value["kwargs"] | {"type": value["id"][-1]}]
    if isinstance(value.get("data"), dict) and _role(value):
        return [value["data"] | {"type": value["type"]}]
    if (value.keys() & _SAID and ("role" in value or _role(value))) or value.get("type") in _RESPONSES_ITEMS:
        return [value]
    choice = _first_choice(value)
    inside = (choice.get("content", choice), *map(value.get, _WRAPPERS))
    return next(filter(None, map(_items, filter(None, inside))), [])


def _role(item: Json) -> str | None:
    """LangChain has it in the type, or in the name of the class."""
    return _ROLES.get(as_text(first(item, "role", "type")).lower().removesuffix("chunk").removesuffix("message"))


def _are_responses_items(items: list[Json]) -> bool:
    return any(item.get("type") in _RESPONSES_ITEMS and "role" not in item for item in items)


def _are_blocks(value: Any) -> bool:
    kinds = [each.get("type") for each in value if isinstance(each, dict)] if isinstance(value, list) else []
    return bool(kinds) and len(kinds) == len(value) and any(kind in ("text", "tool_use") for kind in kinds)


def _chat(items: list[Json], usual_role: str) -> list[Json]:
    if _are_responses_items(items):
        return Responses({"input": items}).to_chat(lambda _: None)["messages"]
    return with_call_ids([message for item in items for message in _messages(item, usual_role)])


def _messages(item: Json, usual_role: str) -> list[Json]:
    """One turn, of which each tool result becomes a message of its own."""
    item = as_object(item.get("additional_kwargs")) | {
        name: value for name, value in item.items() if value not in (None, [])
    }
    if not (role := _role(item) if item.get("role") else _role(item) or usual_role):
        raise ValueError("its role is unknown")
    content = first(item, "parts", "contents", "content", "refusal")
    is_data = role == "tool" and "parts" not in item and not _are_blocks(content)
    blocks = content if isinstance(content, list) and not is_data else [] if content is None else [as_text(content)]
    results, parts, uses, thoughts = [], list[Json](), [], [first(item, "reasoning_content", "reasoning")]
    for block in ({"text": each} if isinstance(each, str) else each for each in blocks):
        text = first(block, "text", "content", "thinking", "reasoning", "refusal")
        match block.get("type") or ("text" if "text" in block else "unknown"):
            case "text" | "input_text" | "output_text" | "refusal":
                parts.append({"type": "text", "text": as_text("" if text is None else text)})
            case "reasoning" | "thinking" | "redacted_thinking":
                thoughts.append(text)
            case "tool_call" | "tool_use" | "function_call":
                uses.append(block)
            case "tool_call_response" | "tool_result":
                result = first(block, "response", "result", "content")
                inner = _messages({"content": result}, "tool")[0]
                results.append(inner | {"tool_call_id": first(block, "tool_use_id", "tool_call_id", "id")})
            case kind:  # such a call is stored, and not imitated
                parts.append(block if kind == "image_url" else {"type": kind})
    listed = decoded(first(item, "tool_calls", "function_call")) or uses  # some record them in both places
    uses = list(map(_use, listed if isinstance(listed, list) else [listed]))
    message: Json = {"role": role, "content": chat_content(parts, dict) or (None if uses else "")}
    message |= {"tool_call_id": item.get("tool_call_id")} if role == "tool" else {}
    more = {"reasoning": "\n".join(each for each in thoughts if isinstance(each, str)), "tool_calls": uses}
    message |= {name: value for name, value in more.items() if value}
    if results and is_blank(message):
        return results
    return [message, *results] if uses else [*results, message]


def _use(use: Json) -> Json:
    function = use.get("function") or use
    arguments = as_text(first(function, "arguments", "args", "input") or {})
    return tool_call(first(use, "call_id", "id", "tool_call_id"), function["name"], requests.unquoted(arguments))
