"""The task's own right reply: text, an assistant's message, a list of texts to choose from, or a message per call."""

from contextlib import suppress
from typing import Any

from lightning_rl import hookimpl
from lightning_rl.records import Guidance
from lightning_rl.system.wire import given_reply, is_message
from lightning_rl.text import as_text, parse_json


@hookimpl(specname="guide")
def reference(reference: Any) -> list[Guidance]:
    if isinstance(reference, str):  # a spreadsheet's cell can hold messages only as JSON text
        with suppress(ValueError):
            if any(map(is_message, _listed(parsed := parse_json(reference)))):
                reference = parsed
    items = _listed(reference)
    if items and all(map(is_message, items)):
        return [Guidance(list(map(given_reply, items)))]
    if any(map(is_message, items)):
        raise ValueError("it mixes messages with plain text")
    texts = (as_text(item) for item in items if item is not None)
    return [Guidance([{"role": "assistant", "content": text}]) for text in texts if text.strip()]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
