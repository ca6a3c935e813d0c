"""An episode's conversation, as the pages show it."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

from lightning_rl.images import url_of
from lightning_rl.observe.dashboard import summaries
from lightning_rl.records import Episode, Json
from lightning_rl.store import Store, examples, queries
from lightning_rl.store.images import Reference
from lightning_rl.store.search import Needle
from lightning_rl.text import as_text, message_text

_FACTS = ("rewards", "answer", "error", "stderr", "span_id", "branch_point", "by_surprise", "diverged")
_CALL_FACTS = (
    *("response_id", "agent", "model", "choice", "finish_reason", "error", "skipped", "advantage", "guided"),
    *("input_tokens", "output_tokens", "span_id", "started", "ended"),
)


def _objects(value: Any) -> list[Json]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _attachment(part: Reference | Json) -> Json:
    """An image that the store holds, or else what the part is. No address is ever given to load."""
    if isinstance(part, Reference):
        return {"image": part}
    address = url_of(part) or ""
    return {"kind": as_text(part.get("type")), "address": "" if address.startswith("data:") else address[:200]}


def _parts(message: Json) -> list[str | Json]:
    """Texts and attachments, in the order in which the model was given them."""
    if not isinstance(content := message.get("content"), list):
        return [text] if (text := message_text(message)) else []
    parts: list[str | Json] = []
    known: list[Any] = [part for part in content if isinstance(part, dict | Reference)]
    for is_text, run in groupby(known, lambda part: isinstance(part, dict) and "text" in part):
        alike = list(run)
        parts += [message_text({"content": alike})] if is_text else map(_attachment, alike)
    return parts


def _message(message: Json, tools: dict[str, str], needle: Needle | None) -> Json:
    """Any shape is taken, since a call that the engine refused is recorded too. `tools` gathers names by call id."""
    asked = [each for each in _objects(message.get("tool_calls")) if isinstance(each.get("function"), dict)]
    functions = [[as_text(each["function"].get(part) or "") for part in ("name", "arguments")] for each in asked]
    tools |= {as_text(each.get("id")): name for each, (name, _) in zip(asked, functions, strict=True)}
    answered = tools.get(as_text(message["tool_call_id"])) if "tool_call_id" in message else None
    return {
        "role": as_text(message.get("role")),
        "name": answered or as_text(message.get("name") or ""),
        "parts": _parts(message),
        "reasoning": as_text(message.get("reasoning") or message.get("reasoning_content") or ""),
        "tool_calls": functions,
        "hit": needle and needle.excerpt(message),
    }


def _gist(message: Json) -> tuple[str, ...]:
    """What a reply keeps when an agent sends it back, with its reasoning dropped and its JSON spaced anew."""
    text = "".join(part for part in message["parts"] if isinstance(part, str))
    said = [message["role"], text, *(part for call in message["tool_calls"] for part in call)]
    return tuple("".join(part.split()) for part in said)


def transcript(
    store: Store,
    episode: Episode,
    calls: range,
    pieces: Callable[..., Any] | None = None,
    needle: Needle | None = None,
) -> Json:
    """Each call comes with just the messages that no earlier one showed, and with its tokens' `pieces` if asked."""
    about, replies, tools, listed = summaries.facts(store, episode), set(), dict[str, str](), []
    for call, earlier in queries.conversation(store, episode.id, calls.start, len(calls), with_tokens=bool(pieces)):
        messages = [_message(each, tools, needle) for each in call.messages]
        if earlier and messages and _gist(messages[0]) in replies:
            messages, earlier = messages[1:], earlier + 1
        if reply := call.response and _message(call.response, tools, needle):
            replies.add(_gist(reply))
        shown = {name: getattr(call, name) for name in _CALL_FACTS}
        shown |= {"place": call.index, "earlier": earlier, "messages": messages, "reply": reply}
        shown["reward"] = episode.total(about["weights"], call.agent, call.response_id)
        if call.shown:
            found = examples.by_id(store, call.shown["examples"]).values()
            shown["additions"] = {"version": call.shown["version"], "episodes": [each.episode_id for each in found]}
        listed.append(shown | {"tokens": pieces(call.response_ids, call.logprobs)} if pieces else shown)
    return about | {name: getattr(episode, name) for name in _FACTS} | {"calls": listed}
