"""An episode as data for another model to read."""

import json
import re
from typing import Any

from lightning_rl.records import Episode, Json
from lightning_rl.text import as_text, message_text, parse_json


def transcript(episode: Episode, max_characters: int, agent: str | None = None) -> list[Json]:
    """Each message once, then the agent's answer. With `agent`, only that one's calls; "" is one without a name."""
    turns: list[Json] = []
    seen: list[Json] = []
    for call in episode.calls:
        if call.response and not call.choice and agent in (None, call.agent or ""):
            spoken = list(map(_spoken, [*call.messages, call.response]))
            shared = next((at for at, (a, b) in enumerate(zip(seen, spoken, strict=False)) if a != b), len(seen))
            turns, seen = turns + spoken[min(shared, len(spoken) - 1) :], spoken
    turns += [{"final_answer": episode.answer}] if episode.answer else []
    text, half = json.dumps(turns, ensure_ascii=False), max_characters // 2
    return turns if len(text) <= 2 * half else [{"start": text[:half]}, {"end": text[-half:]}]


def _spoken(message: Json) -> Json:
    calls = [call["function"] for call in message.get("tool_calls") or []]
    return {"role": message["role"], "text": message_text(message)} | ({"tool_calls": calls} if calls else {})


def verdict(episode: Episode, max_characters: int) -> Json:
    """Its score, with whatever was said about it in words."""
    said = {
        "comments": [text for each in episode.rewards for text in (each.comment, each.reason) if text],
        "right_replies": [as_text(each.correction) for each in episode.rewards if each.correction],
        "errors": [episode.error] if episode.error else [],
    }
    words = {name: [text[:max_characters] for text in texts] for name, texts in said.items() if texts}
    return {"score": episode.reward} | words


def as_data(value: Any) -> str:
    """JSON with < escaped, so that no text in it can pass for one of the chat template's own markers."""
    return json.dumps(value, ensure_ascii=False).replace("<", "\\u003c")


def object_in(reply: str) -> Json:
    """The JSON object that a model was asked for, also from inside a code block. Empty if there is none."""
    try:
        return dict(parse_json(re.sub(r"^```\w*|```$", "", reply.strip())))
    except (ValueError, TypeError):
        return {}
