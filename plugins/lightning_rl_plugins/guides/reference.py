"""The task's own right reply: text, an assistant's message, a list of texts to choose from, or a message per call."""

from contextlib import suppress
from typing import Any

from lightning_rl import hookimpl
from lightning_rl.records import Guidance, Json
from lightning_rl.text import as_text, message_text, parse_json


@hookimpl(specname="guide")
def reference(reference: Any) -> list[Guidance]:
    if isinstance(reference, str):  # a spreadsheet's cell can hold messages only as JSON text
        with suppress(ValueError):
            if any(map(_is_message, _listed(parsed := parse_json(reference)))):
                reference = parsed
    items = _listed(reference)
    if items and all(map(_is_message, items)):
        return [Guidance(list(map(_reply, items)))]
    if any(map(_is_message, items)):
        raise ValueError("it mixes messages with plain text")
    texts = (as_text(item) for item in items if item is not None)
    return [Guidance([{"role": "assistant", "content": text}]) for text in texts if text.strip()]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_message(item: Any) -> bool:
    """Any other object is the reply of an agent that asks for JSON."""
    return isinstance(item, dict) and ("tool_calls" in item or {"role", "content"} <= item.keys())


def _reply(message: Json) -> Json:
    if message.get("role", "assistant") != "assistant":
        raise ValueError(f"it holds a message of the {message['role']}. Give only the assistant's")
    given = message.get("tool_calls") or []
    functions = [call.get("function") or call if isinstance(call, dict) else None for call in given]
    if not all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in functions):
        raise ValueError("a tool call has no name")
    calls = [
        {"function": {"name": each["name"], "arguments": as_text(each.get("arguments") or {})}}
        for each in filter(None, functions)
    ]
    content = message.get("content")
    text = message_text(message) if content is None or isinstance(content, list) else as_text(content)
    return message | {"role": "assistant", "content": text or None, "tool_calls": calls}
