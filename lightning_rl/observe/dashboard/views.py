"""What the pages show of episodes: a list, one alone, its group, and a task before and after training."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from lightning_rl.errors import InputError, suggest
from lightning_rl.observe import prompts
from lightning_rl.observe.dashboard import tokens
from lightning_rl.observe.diagnosis import comparable
from lightning_rl.records import Episode, Json, Phase, Status
from lightning_rl.store import Store, examples, queries
from lightning_rl.text import as_text, message_text

PAGE, CALLS, COMPARED_CALLS, COMPARED_EPISODES, PER_VERSION, SPANS, TASKS = 50, 100, 12, 64, 8, 1000, 1000
"""The most that one page shows."""
SEARCH_SECONDS = 0.2
"""A request stops then, and says where the next one goes on."""

_FACTS = [name for name in Episode.__struct_fields__ if name not in ("key_hash", "calls", "seed", "guidance")]
_CALL_FACTS = (
    *("response_id", "agent", "model", "choice", "finish_reason", "error", "skipped", "advantage", "guided"),
    *("input_tokens", "output_tokens", "span_id", "started", "ended"),
)


class Missing(InputError):
    """What was asked for is not in the run."""


def _number(query: Mapping[str, str], name: str, default: float = 0) -> Any:
    if name not in query:
        return default
    with suppress(ValueError):
        if math.isfinite(value := float(query[name])):
            return value
    raise InputError(f"The filter {name!r} must be a number, not {query[name]!r}.")


def episodes(store: Store, query: Mapping[str, str]) -> Json:
    """A page of matches, or as much of it as can be found in time."""
    for name, kind in (("status", Status), ("phase", Phase)):
        if name in query and query[name] not in list(kind):
            raise InputError(f"There is no {name} {query[name]!r}. {suggest(query[name], map(str, kind))}")
    filters = {**query, **{name: _number(query, name) for name in ("step", "min", "max") if name in query}}
    room = PAGE - int(min(max(_number(query, "found"), 0), PAGE - 1))  # earlier requests found the rest of this page
    matches = queries.search(store, filters, _number(query, "before", math.inf), room, SEARCH_SECONDS)
    return msgspec.structs.asdict(matches) | {"page": PAGE}


def _message(message: Json) -> Json:
    """Any shape is taken, since a call that the engine refused is recorded too."""
    asked = message["tool_calls"] if isinstance(message.get("tool_calls"), list) else []
    functions = [
        each["function"] for each in asked if isinstance(each, dict) and isinstance(each.get("function"), dict)
    ]
    parts = message["content"] if isinstance(message.get("content"), list) else []
    return {
        "role": as_text(message.get("role")),
        "text": message_text(message),
        "reasoning": as_text(message.get("reasoning") or message.get("reasoning_content") or ""),
        "tool_calls": [(as_text(each.get("name")), as_text(each.get("arguments") or "")) for each in functions],
        "attachments": [as_text(part.get("type")) for part in parts if isinstance(part, dict) and "text" not in part],
    }


def _gist(message: Json) -> tuple[str, ...]:
    """What a reply keeps when an agent sends it back, with its reasoning dropped and its JSON spaced anew."""
    said = [message["role"], message["text"], *(part for call in message["tool_calls"] for part in call)]
    return tuple("".join(part.split()) for part in said)


def _transcript(store: Store, episode: Episode, first: int, limit: int, pieces: Callable[..., Any] | None) -> Json:
    """Each call comes with just the messages that no earlier one showed, and with its tokens' `pieces` if asked."""
    weights = store.state.reward_weights
    episode.rewards = store.rewards(episode.id)
    episode.reward = episode.score(weights)
    replies, calls = set(), []
    for call, earlier in queries.conversation(store, episode.id, first, limit, with_tokens=bool(pieces)):
        messages, reply = list(map(_message, call.messages)), call.response and _message(call.response)
        if earlier and messages and _gist(messages[0]) in replies:
            messages, earlier = messages[1:], earlier + 1
        if reply:
            replies.add(_gist(reply))
        shown = {name: getattr(call, name) for name in _CALL_FACTS}
        shown |= {"place": call.index, "earlier": earlier, "messages": messages, "reply": reply}
        shown["reward"] = episode.total(weights, call.agent, call.response_id)
        if call.shown:
            found = examples.by_id(store, call.shown["examples"]).values()
            shown["additions"] = {"version": call.shown["version"], "episodes": [each.episode_id for each in found]}
        calls.append(shown | {"tokens": pieces(call.response_ids, call.logprobs)} if pieces else shown)
    facts = {name: getattr(episode, name) for name in _FACTS}
    return facts | {"calls": calls, "recorded": queries.count_calls(store, episode.id)}


def _known(store: Store, episode_id: str) -> Episode:
    if (found := store.episode(episode_id)) is None:
        raise Missing(f"This run has no episode with the id {episode_id!r}.")
    return found


def episode(store: Store, query: Mapping[str, str]) -> Json:
    found, tokenizer = _known(store, query.get("id", "")), tokens.tokenizer_of(store)
    spans = store.spans(found.trace_id)
    return {
        "episode": _transcript(store, found, _number(query, "first"), CALLS, partial(tokens.pieces, tokenizer)),
        "spans": msgspec.to_builtins(spans[:SPANS]),
        "more_spans": len(spans[SPANS:]),
        "has_tokenizer": tokenizer is not None,
        "page": CALLS,
    }


def compare(store: Store, query: Mapping[str, str]) -> Json:
    """An episode's group, or a task's episodes under its first and its latest version, or else the held-out tasks."""
    if "episode" in query:
        members = queries.nearest_in_group(store, _known(store, query["episode"]), COMPARED_EPISODES)
    elif "task" in query:
        # A held-out task may have the id of a training task, so the phase is part of its name.
        task, phase = query["task"], query.get("phase", "eval")
        if not (members := queries.first_and_latest(store, task, phase, PER_VERSION)):
            raise Missing(f"This run has no finished {phase} episode of the task {task!r}.")
    else:
        return _held_out(store)
    return {
        "episodes": [
            _transcript(store, each, 0, (each.branch_point or 0) + COMPARED_CALLS, None)
            | {"advantages": queries.advantages(store, each.id, CALLS)}
            for each in members
        ]
    }


def prompt(store: Store, query: Mapping[str, str]) -> Json:
    """The versions that changed the prompt, and what the chosen one changed: by default the latest."""
    if not (versions := prompts.history(store)):
        return {"versions": []}
    chosen = _number(query, "version", versions[-1]["version"])
    if chosen not in (each["version"] for each in versions):
        raise Missing(f"Version {chosen:g} did not change the prompt.")
    held_out = {entry["policy_version"]: entry["reward"] for entry in comparable(store.state.evaluations.read())}
    about = {"versions": versions, "chosen": int(chosen), "served": store.state.promoted[-1], "held_out": held_out}
    return about | prompts.change(store, int(chosen))


def _held_out(store: Store) -> Json:
    """Each held-out task's reward in the latest evaluation, and in the first that can be compared with it."""
    evals = comparable(store.state.evaluations.read())
    if len(evals) < 2:
        return {"tasks": []}
    first, last = evals[0], evals[-1]
    versions = first["policy_version"], last["policy_version"]
    return {"tasks": queries.task_changes(store, *versions, last.get("conditions", ""), TASKS), "evals": [first, last]}
