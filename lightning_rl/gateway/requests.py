"""Checks a chat request, and rewrites it into what the engine is sent."""

import contextlib
import hashlib
import re
from typing import Annotated, Any, Literal

import msgspec
import orjson
from msgspec import Meta, Struct

from lightning_rl.config import GatewaySettings
from lightning_rl.gateway.errors import ApiError
from lightning_rl.images import is_inline, parts_of, url_of
from lightning_rl.records import Episode, Json, Phase, Skip
from lightning_rl.system.wire import INSTRUCTING_ROLES, tool_call
from lightning_rl.text import message_text, parse_json

NEUTRAL = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
"""Always sent, or a server would fill the gaps from the model's generation_config.json."""

_SHAPE_THE_PROMPT = ("chat_template_kwargs", "continue_final_message", "add_generation_prompt")
_PASSED_ON = (
    *("tools", "tool_choice", "parallel_tool_calls", "response_format", "structured_outputs", "stop", "stop_token_ids"),
    *("n", "top_logprobs", "reasoning_effort", *_SHAPE_THE_PROMPT),
)
_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header:.*\s*")
_TEXT_PARTS = ("text", "refusal")
_Count = Annotated[int, Meta(ge=1, le=2**31)]


class _Function(Struct):
    """A tool's definition, which has `parameters`, or a use of it, which has `arguments`."""

    name: str
    arguments: str | Json | None = None
    parameters: Json | None = None


class _Tool(Struct):
    """A tool, or a call of one."""

    function: _Function
    type: Literal["function"] = "function"
    id: str | None = None


class _Message(Struct):
    """One turn of the conversation."""

    role: str
    content: str | list[Json] | None = None
    tool_calls: list[_Tool] | None = None
    tool_call_id: str | None = None


class _Request(Struct):
    """The fields that the gateway itself reads. The engine checks the rest."""

    messages: Annotated[list[_Message], Meta(min_length=1)]
    model: str | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _Tool | None = None
    response_format: Json | None = None
    stream: bool | None = None
    stream_options: Json | None = None
    chat_template_kwargs: Json | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None


def check(chat: Json) -> None:
    try:
        msgspec.convert(chat, _Request)
    except msgspec.ValidationError as error:
        raise ApiError(400, f"The request is not valid: {error}.") from None


def prepared(chat: Json, settings: GatewaySettings) -> Json:
    """A checked request, with the messages and the template's variables that the model is to be given."""
    messages = [kept for message in chat["messages"] if (kept := _without_billing_line(message))] or chat["messages"]
    variables = settings.chat_template_kwargs | (chat.get("chat_template_kwargs") or {})
    prefilled = chat.get("continue_final_message")
    if prefilled and (messages[-1]["role"] != "assistant" or chat.get("add_generation_prompt")):
        raise ApiError(400, "`continue_final_message` needs the assistant's message last, and no generation prompt.")
    if prefilled and len(messages) > 1 and not message_text(messages[-1]):  # nothing to go on from
        messages, prefilled = messages[:-1], None
        chat = chat | {"continue_final_message": None, "add_generation_prompt": None}
    if prefilled:  # the answer has begun, and vLLM would otherwise take its rest for reasoning
        chat, variables = chat | {"add_generation_prompt": False}, variables | {"enable_thinking": False}
    return chat | {"messages": messages, "chat_template_kwargs": variables or None}


def _without_billing_line(message: Json) -> Json | None:
    """Claude Code opens its system prompt with a line that differs in every call, so that no prefix would be shared."""
    if message["role"] not in INSTRUCTING_ROLES or not _BILLING_LINE.match(message_text(message)):
        return message
    text = _BILLING_LINE.sub("", message_text(message))
    return message | {"content": text} if text else None


def prefill(chat: Json) -> Json:
    """What a call's `sampling` says of a reply that goes on from the last message."""
    return {"continue_final_message": True} if chat.get("continue_final_message") else {}


def token_limit(chat: Json, settings: GatewaySettings) -> Json:
    limits = (chat.get("max_tokens"), chat.get("max_completion_tokens"), settings.max_tokens)
    return {"max_tokens": min(filter(None, limits))} if any(limits) else {}


def sampling(chat: Json, settings: GatewaySettings, episode: Episode, turn: int, learns: bool) -> Json:
    """How the call is decoded. Only live traffic gets what the agent asked for."""
    if episode.phase == Phase.LIVE:
        chosen = {name: chat[name] for name in (*NEUTRAL, "seed", "logit_bias") if chat.get(name) is not None}
        unlearnable = settings.learn and learns and not is_fair_draw(chosen)
        if unlearnable and lottery(episode.id, "explore") < settings.live.explore:
            chosen = {"temperature": settings.temperature}
    else:
        seed = _hash_48(f"{episode.seed}/{turn}")  # hashed, because vLLM's consecutive seeds overlap
        # A frozen teammate has nothing to explore, and its noise would only blur the others' credit.
        exploring = episode.phase == Phase.TRAIN and learns
        temperature = settings.temperature if exploring else settings.evaluation.temperature
        chosen = {"temperature": temperature, "seed": seed}
    if chosen.get("temperature") == 0 and (chat.get("n") or 1) > 1:
        chosen |= {"temperature": 1.0, "top_k": 1}  # greedy in the one form that vLLM takes for several choices
    return NEUTRAL | chosen | token_limit(chat, settings)


def is_fair_draw(decoding: Json) -> bool:
    """Whether a reply is a fair draw from the policy at some temperature, which is all that the learner can follow."""
    shaped = (
        decoding.get(name, plain) != plain for name, plain in NEUTRAL.items() if name not in ("temperature", "top_k")
    )
    fixed = decoding.get("logit_bias") or "seed" in decoding or decoding.get("top_k", 0) not in (0, -1)
    return decoding.get("temperature", 1.0) >= 0.01 and not fixed and not any(shaped)


def lottery(episode_id: str, purpose: str) -> float:
    """A number from 0 to 1 that is the same for all of an episode's calls."""
    return _hash_48(f"{purpose} {episode_id}") / 2**48


def _hash_48(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6])


def for_engine(chat: Json, model: str, decoding: Json) -> Json:
    body = {name: chat[name] for name in _PASSED_ON if chat.get(name) not in (None, [])}
    if "tools" not in body:
        body.pop("tool_choice", None)
    if chat.get("stream"):
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    messages = [_acceptable(message) for message in chat["messages"]]
    return body | decoding | {"model": model, "messages": messages, "logprobs": True, "return_token_ids": True}


def for_counting(chat: Json, model: str) -> Json:
    body = {name: chat[name] for name in ("tools", *_SHAPE_THE_PROMPT) if chat.get(name) not in (None, [])}
    return body | {"model": model, "messages": list(map(_acceptable, chat["messages"]))}


def _acceptable(message: Json) -> Json:
    """The message without what makes engines refuse a history that clients really send."""
    message = {key: value for key, value in message.items() if value not in (None, []) or key == "content"}
    if message["role"] == "developer":
        message["role"] = "system"
    if calls := message.get("tool_calls"):
        message["tool_calls"] = list(map(_acceptable_call, calls))
    if isinstance(message.get("content"), list):
        message["content"] = list(map(_acceptable_part, message["content"]))
    return message


def _acceptable_part(part: Json) -> Json:
    """An image is its URL alone. Given a `uuid`, vLLM would show the model whichever image last had the same."""
    return part if (url := url_of(part)) is None else {"type": "image_url", "image_url": {"url": url}}


def _acceptable_call(call: Json) -> Json:
    function = call["function"]
    return tool_call(call.get("id") or "call", function["name"], object_text(function.get("arguments")))


def unquoted(arguments: str) -> str:
    """Models also write a call's arguments as a string that holds the object. Agents parse them only once."""
    with contextlib.suppress(ValueError):
        if arguments.lstrip().startswith('"') and isinstance(parse_json(inner := parse_json(arguments)), dict):
            return inner
    return arguments


def object_text(arguments: Any) -> str:
    """Arguments as the text of a JSON object. Broken ones are the policy's own, so it gets to see them."""
    if not isinstance(arguments, str) or not arguments.strip():
        return orjson.dumps(arguments if isinstance(arguments, dict) else {}).decode()
    try:
        if isinstance(parse_json(arguments), dict):
            return arguments
    except ValueError:
        pass
    return orjson.dumps({"invalid_json": arguments}).decode()


def is_constrained(chat: Json) -> bool:
    """Whether the engine may mask tokens with a grammar."""
    tools, choice = chat.get("tools") or [], chat.get("tool_choice") or "auto"
    strict = any(tool["function"].get("strict") for tool in tools) or chat.get("parallel_tool_calls") is False
    calls = bool(tools) and choice != "none" and (choice != "auto" or strict)
    form = (chat.get("response_format") or {}).get("type", "text")
    return calls or form != "text" or bool(chat.get("structured_outputs"))


def is_text(chat: Json) -> bool:
    return all(part.get("type") in _TEXT_PARTS for part in parts_of(chat["messages"]))


def why_unreadable(messages: list[Json]) -> Skip | None:
    """The learner reads text, and images that come with their data."""
    urls = [url_of(part) for part in parts_of(messages) if part.get("type") not in _TEXT_PARTS]
    if None in urls:
        return Skip.NOT_TEXT
    return None if all(is_inline(url) for url in urls if url is not None) else Skip.IMAGE_BY_URL
