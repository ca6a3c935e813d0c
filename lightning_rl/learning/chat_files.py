"""The layouts in which people publish conversations to imitate: OpenAI's, ShareGPT, Alpaca, TRL's and verl's."""

import contextlib
from dataclasses import dataclass
from typing import Any

from lightning_rl.episodes.fields import Fields
from lightning_rl.records import Json
from lightning_rl.system.logs import log, once
from lightning_rl.system.wire import tool_call, with_call_ids
from lightning_rl.text import as_text, parse_json

_WHOLE = ("messages", "conversations", "conversation")
_PARTS_OF_A_PROMPT = ("instruction", "context", "question", "problem", "query", "input")
_PROMPTS = ("prompt", "input.messages", *_PARTS_OF_A_PROMPT)
_REPLIES = ("completion", "chosen", "preferred_output", "response", "output", "solution", "answer", "extra_info.answer")
_ROLES = {"human": "user", "observation": "tool", "function": "tool", "function_response": "tool", "ipython": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "model", "bot", "bing", "bard", "function_call"), "assistant")
_SAID = {"content", "value", "tool_calls", "function_call"}
_MARKS = ("weight", "train", "training", "loss", "loss_mask")
_YES, _NO = ("1", "1.0", "true"), ("0", "0.0", "false")


@dataclass
class Chat:
    """One row of a file, as OpenAI's chat messages."""

    messages: list[Json]
    taught: list[int]
    """The places of the replies to imitate."""
    tools: list[Json] | None
    variables: Json
    """For the chat template."""
    continued: int | None = None
    """The place of a reply that goes on from the assistant's words before it."""


def chat_of(fields: Fields) -> Chat:
    """Raises ValueError or TypeError."""
    context, rest = _context_and_rest(fields)
    system = fields.get("system") or fields.get("system_prompt")
    if isinstance(system, str) and system and _role((context + rest)[0]) != "system":
        context = [{"role": "system", "content": system}, *context]
    turns = context + rest
    messages = with_call_ids(list(map(_message, turns)))
    replies = [place for place in range(max(1, len(context)), len(turns)) if messages[place]["role"] == "assistant"]
    desirable = all(as_text(fields.get(name)).lower() not in _NO for name in _row_marks(fields))
    tools = _decoded(fields.get("tools") or fields.get("functions") or fields.get("input.tools")) or []
    variables = dict(_decoded(fields.get("chat_template_kwargs")) or {})
    if isinstance(thinks := fields.get("enable_thinking"), bool):
        variables["enable_thinking"] = thinks
    opened = context and _role(context[-1]) == "assistant" and not messages[len(context) - 1].get("tool_calls")
    return Chat(
        messages,
        [place for place in replies if desirable and _is_marked(turns[place])],
        [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None,
        variables,
        len(context) if opened else None,
    )


def _row_marks(fields: Fields) -> list[str]:
    """In unpaired preferences, `label` says whether the reply is a good one."""
    if as_text(fields.get("label")) == "0":
        message = "Rows whose `label` is 0 are taught, as it may be a class. If it marks bad replies, write false."
        log.warning(message, extra=once(message))
    return [name for name in ("label", "kto_tag") if as_text(fields.get(name)).lower() in ("true", "false")]


def _context_and_rest(fields: Fields) -> tuple[list[Json], list[Json]]:
    """The turns that are only read, and those among which the assistant's are taught."""
    whole, prompt = _first(fields, _WHOLE, "user"), _first(fields, _PROMPTS, "user")
    reply = _first(fields, _REPLIES, "assistant")
    if whole and not (fields.get("prompt") and fields.get("completion")):
        chosen = _first(fields, ("chosen",), "assistant") if _role(whole[-1]) != "assistant" else []
        return (whole, chosen) if chosen else ([], whole)
    if reply and _role(reply[0]) != "assistant":  # a preferred conversation, which repeats its prompt
        return reply[:-1], reply[-1:]
    if not (prompt and reply):
        raise ValueError(f"It has the fields {', '.join(fields)}.")
    if not (fields.get("prompt") or fields.get("input.messages")):
        prompt = _assembled(fields) or prompt
    if isinstance(reasoning := fields.get("reasoning"), str):
        reply = [*reply[:-1], {"reasoning": reasoning} | reply[-1]]
    if history := _decoded(fields.get("history")):  # Alpaca's earlier exchanges, which are taught too
        pairs = (zip(("user", "assistant"), pair, strict=True) for pair in history)
        return [], [{"role": role, "content": text} for pair in pairs for role, text in pair] + prompt + reply
    return prompt, reply


def _assembled(fields: Fields) -> list[Json]:
    """The user's turn, if several fields hold a part of it each."""
    if fields.get("choices") or fields.get("options"):
        raise ValueError("Write its choices into a `prompt`, as the model should see them.")
    parts = dict.fromkeys(as_text(fields[name]) for name in _PARTS_OF_A_PROMPT if fields.get(name))
    return [{"role": "user", "content": "\n".join(parts)}] if len(parts) > 1 else []


def _first(fields: Fields, names: tuple[str, ...], role: str) -> list[Json]:
    """The turns in the first of these fields that is filled. Plain text is one turn of `role`."""
    value: Any = next((fields[name] for name in names if fields.get(name) not in (None, "", [])), [])
    if isinstance(value, str):  # a table's cell may hold turns as JSON, but most JSON is simply what is said
        turns = _decoded(value)
        if turns and isinstance(turns, list) and all(_is_turn(turn) and turn.keys() & _SAID for turn in turns):
            return turns
    elif all(map(_is_turn, turns := value if isinstance(value, list) else [value])):
        return turns
    if names is _WHOLE or isinstance(value, list):
        raise ValueError("Each message is an object with `role` and `content`, or with `from` and `value`.")
    return [{"role": role, "content": as_text(value)}]


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and bool(value.keys() & {"role", "from"})


def _decoded(value: Any) -> Any:
    """A table's cell holds a list or an object as JSON."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return parse_json(value)
    return value


def _speaker(turn: Json) -> str:
    return str(turn.get("role") or turn.get("from")).lower()


def _role(turn: Json) -> str:
    role = _ROLES.get(_speaker(turn), _speaker(turn))
    if role not in ("system", "developer", "user", "assistant", "tool"):
        raise ValueError(f"The role {role!r} is none of system, user, assistant and tool.")
    return role


def _is_marked(turn: Json) -> bool:
    marks = {name: as_text(turn[name]).lower() for name in _MARKS if turn.get(name) is not None}
    for name, mark in marks.items():
        if mark not in _YES + _NO:
            raise ValueError(f"A message's `{name}` is 0 or 1, and not {mark}.")
    return all(mark in _YES for mark in marks.values())


def _message(turn: Json) -> Json:
    content = next((turn[key] for key in ("content", "value", "refusal") if turn.get(key) is not None), None)
    message = {key: value for key, value in turn.items() if key not in (*_MARKS, "from", "value", "function_call")}
    calls = _decoded(turn.get("tool_calls") or turn.get("function_call")) or []
    if _speaker(turn) == "function_call":
        thought, end, written = as_text(content).rpartition("</think>")
        content, calls = thought + end, parse_json(written)
    reasoning = turn.get("reasoning") or turn.get("reasoning_content") or turn.get("thinking")
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        thoughts = [part for part in content if part["type"] in ("thinking", "reasoning")]
        reasoning = reasoning or "".join(as_text(part.get("thinking") or part.get("text", "")) for part in thoughts)
        content = [part for part in content if part not in thoughts]
    elif content is not None:
        content = as_text(content)
    message |= {"role": _role(turn), "content": content, "reasoning": reasoning or None}
    return message | {"tool_calls": list(map(_call, calls if isinstance(calls, list) else [calls]))}


def _call(call: Any) -> Json:
    function = call.get("function") or call if isinstance(call, dict) else {}
    arguments = _decoded(function.get("arguments") or {})
    if not function.get("name") or not isinstance(arguments, dict):
        raise ValueError(f"A tool call needs a `name`, and an object of `arguments`: {as_text(call)[:200]}")
    return tool_call(call.get("id") or "", function["name"], as_text(arguments))


def without_padding(value: Any) -> Any:
    """Arrow gives each object in a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_padding(item) for key, item in value.items() if item is not None}
    return list(map(without_padding, value)) if isinstance(value, list) else value
