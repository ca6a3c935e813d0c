"""Finds the episode that a call belongs to, and the agent that made it."""

import hashlib
import re
from collections.abc import Iterator
from urllib.parse import unquote

import orjson
from aiohttp import web
from msgspec.structs import replace

from lightning_rl.gateway.coding_agents import SESSION_HEADERS
from lightning_rl.gateway.errors import ApiError
from lightning_rl.images import images_in
from lightning_rl.records import Call, Episode, Json, Phase
from lightning_rl.store import Store
from lightning_rl.system.wire import INSTRUCTING_ROLES
from lightning_rl.text import message_text, well_formed

MAX_NAME = 256
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-")
_BAGGAGE = re.compile(r"(?:^|,)\s*gen_ai\.agent\.name\s*=\s*([^,;]+)")
_INTRODUCTION = re.compile(
    r"\W*you(?: are|'re) (?:an? |the )?([\w -]{1,40}?)(?:[.,:;!\n]|$| (?:that|who|which|for|of|in|with|and) )", re.I
)


def checked_name(value: str | None, what: str) -> str | None:
    if value and (len(value) > MAX_NAME or re.search(r"[\x00-\x1f\x7f]", value)):
        raise ApiError(400, f"{what} must be at most {MAX_NAME} characters, none of them a control character.")
    return well_formed(value) if value else None


def _header(request: web.Request, name: str) -> str | None:
    return checked_name(request.headers.get(name), name)


def _trace_id(request: web.Request) -> str | None:
    match = _TRACEPARENT.match(request.headers.get("traceparent", ""))
    return match[1] if match else None


def named_episode(request: web.Request, by_trace: bool = True) -> str | None:
    in_path = checked_name(request.match_info.get("episode"), "An episode's id")
    return in_path or _header(request, "x-lightning-episode") or (_trace_id(request) if by_trace else None)


def scope(request: web.Request) -> str | None:
    return _header(request, "x-lightning-scope")


def session(request: web.Request) -> str | None:
    """The id that a coding agent gives all the calls of one run."""
    names = (name for sign, own in SESSION_HEADERS.items() if sign in request.headers for name in own)
    return next(filter(None, (_header(request, name) for name in names)), None)


def continued_episode(store: Store, messages: list[Json]) -> str | None:
    """The one running episode whose reply these messages go on from."""
    last = next((place for place in reversed(range(len(messages))) if messages[place]["role"] == "assistant"), None)
    if last is None:
        return None
    for mark in _marks(messages[: last + 1]):
        if len(found := store.marked(mark)) == 1:
            return found[0]
    return None


def reply_marks(calls: list[Call]) -> list[bytes]:
    """What `continued_episode` will recognise these replies by."""
    return [mark for call in calls if call.response for mark in _marks(_finished_conversation(call))]


def _finished_conversation(call: Call) -> list[Json]:
    reply = call.response or {}
    if not call.sampling.get("continue_final_message"):
        return [*call.messages, reply]
    return [*call.messages[:-1], reply | {"content": message_text(call.messages[-1]) + message_text(reply)}]


def _marks(messages: list[Json]) -> Iterator[bytes]:
    """The last message's tool call ids, then the conversation's text. Not system prompts, which teams swap."""
    for call in messages[-1].get("tool_calls") or []:
        yield _hash(call.get("id"))
    spoken = [message for message in messages if message["role"] not in INSTRUCTING_ROLES]
    said = [(message["role"], message_text(message).strip()) for message in spoken]
    if images := images_in(spoken):  # the words alone still tell, once the agent has dropped an old screenshot
        yield _hash([said, [image.digest for image in images]])
    yield _hash(said)


def _hash(value: object) -> bytes:
    return hashlib.sha256(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).digest()[:16]


def live_episode(run_id: str, episode_id: str) -> Episode:
    """Its trace and span ids follow from its name, so that they are known before it has made a call."""
    trace_id, span_id = (_hash((run_id, episode_id, part)).hex() for part in ("trace", "span"))
    return Episode(id=episode_id, task_id="", phase=Phase.LIVE, trace_id=trace_id, span_id=span_id[:16])


def task_of(messages: list[Json]) -> str:
    """The task of an episode that names none, by its first call's messages."""
    return _hash(messages).hex()


def trace_of(request: web.Request, episode: Episode) -> str:
    """The trace that a live episode joins, if this is its first request."""
    return _trace_id(request) or episode.trace_id


def with_first_call(episode: Episode, request: web.Request, messages: list[Json], version: int) -> Episode:
    """A live episode, with what its first call says about it."""
    task = _header(request, "x-lightning-task") or task_of(messages)
    episode = replace(episode, scope=scope(request), policy_version=version, trace_id=trace_of(request, episode))
    return replace(episode, task_id=task, group_id=f"live/{task}")


def stated_agent(request: web.Request) -> str | None:
    """From the header that users and adapters set, else the calling span's baggage."""
    if name := _header(request, "x-lightning-agent"):
        return checked_name(unquote(name), "x-lightning-agent")
    if baggage := _BAGGAGE.search(request.headers.get("baggage", "")):
        return checked_name(unquote(baggage[1].strip()), "gen_ai.agent.name")
    return None


def agent_in_prompt(messages: list[Json]) -> str | None:
    """The name that the system prompt gives."""
    if messages[0]["role"] not in INSTRUCTING_ROLES:
        return None
    prompt = message_text(messages[0]).strip()[:200]
    if introduction := _INTRODUCTION.match(prompt):
        return introduction[1].strip().lower().replace(" ", "-")
    # Only the first sentence, since the rest often changes with the task or the date.
    return "prompt-" + _hash(re.split(r"[.:\n]", prompt)[0]).hex()[:6]
