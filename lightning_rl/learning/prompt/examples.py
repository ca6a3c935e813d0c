"""Turns a solved episode into examples: for each agent, its task and its replies as plain turns of a conversation."""

from collections.abc import Iterator
from typing import NamedTuple

import orjson

from lightning_rl.config import PolicySettings
from lightning_rl.gateway.additions import turn_starts
from lightning_rl.gateway.requests import is_text, object_text
from lightning_rl.records import Call, Episode, Json, Phase
from lightning_rl.store.examples import Example
from lightning_rl.system.keys import digest
from lightning_rl.system.wire import INSTRUCTING_ROLES, tool_call
from lightning_rl.text import message_text

BYTES_PER_TOKEN, TOKENS_PER_TURN = 3, 4
"""The gateway has no tokenizer, so sizes are estimates. For English and code they err high."""
TOOL_RESULT_CHARACTERS, QUESTION_CHARACTERS = 600, 4000


class Question(NamedTuple):
    """What a conversation's latest turn of the user's asks, and what comes before that."""

    text: str
    opening: str  # a digest
    turn: int  # of the user's, counted from 0
    place: int  # among the messages


def question_in(messages: list[Json]) -> Question | None:
    if not (starts := turn_starts([message["role"] == "user" for message in messages])):
        return None
    asked = "\n".join(message_text(each) for each in messages[starts[-1] :] if each["role"] == "user")
    before = [(each["role"], message_text(each)) for each in messages[: starts[-1]] if _is_spoken(each)]
    opening = digest(orjson.dumps(before).decode())[:16]
    return Question(_shortened(asked.strip(), QUESTION_CHARACTERS), opening, len(starts) - 1, starts[-1])


def estimated_tokens(text: str) -> int:
    return -(-len(text.encode()) // BYTES_PER_TOKEN)


def size_of(turns: list[Json]) -> int:
    uses = (f"{each['function']}" for turn in turns for each in turn.get("tool_calls", []))
    return TOKENS_PER_TURN * len(turns) + estimated_tokens("".join([*map(message_text, turns), *uses]))


def examples_of(episode: Episode, settings: PolicySettings) -> Iterator[Example]:
    """None of an agent that was cut short, saw more than text, or had tools that its provider runs."""
    by_agent: dict[str, list[Call]] = {}
    for call in episode.calls:
        if call.delivered and not call.choice and not call.is_aside and settings.role(call.agent):
            by_agent.setdefault(call.agent or "", []).append(call)
    for agent, calls in by_agent.items():
        if (question := question_in(calls[0].messages)) and all(map(_is_whole_text, calls)):
            turns = _plain(_thread(calls, question.place))
            # A chat may open with a mere greeting. What a user corrected is known by the turn that it answered.
            is_users = episode.phase in (Phase.LIVE, Phase.IMPORTED)
            asked = (question_in(calls[-1].messages) if is_users and calls[-1].guided else None) or question
            if turns and turns[0]["role"] == "user" and turns[-1]["role"] == "assistant":
                yield Example(
                    episode_id=episode.id,
                    task_id=episode.task_id if asked == question else "",
                    agent=agent,
                    scope=episode.scope or ("" if episode.phase == Phase.LIVE else None),
                    question=asked.text,
                    opening=question.opening,
                    turns=turns,
                    is_users=is_users,
                )


def _is_whole_text(call: Call) -> bool:
    is_whole = call.finish_reason not in ("length", "content_filter") and not call.sampling.get("provider_tools")
    return is_whole and is_text({"messages": call.messages})


def _is_spoken(message: Json) -> bool:
    return message["role"] not in INSTRUCTING_ROLES


def _thread(calls: list[Call], start: int) -> list[Json]:
    """From the first call's question on, each call gives what it has after the last reply in it, and its own reply."""
    thread: list[Json] = []
    for call in calls:
        messages, reply = call.messages, call.response or {}
        if call.sampling.get("continue_final_message"):
            begun = "" if call.guided and not call.response_ids else message_text(messages[-1])
            messages, reply = messages[:-1], reply | {"content": begun + message_text(reply)}
        replies = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        first_new = start if not thread else replies[-1] + 1 if replies else 0
        thread += [*filter(_is_spoken, messages[first_new:]), reply]
    return thread


def _plain(thread: list[Json]) -> list[Json]:
    """What every provider takes: no empty turn, no reasoning, and after each tool call its result."""
    turns: list[Json] = []
    results = {each.get("tool_call_id"): message_text(each) for each in thread if each["role"] == "tool"}
    for message in (each for each in thread if each["role"] != "tool"):
        text, uses = message_text(message).strip(), message.get("tool_calls") or []
        if uses:
            functions = [each["function"] for each in uses]
            calls = [tool_call(None, each["name"], object_text(each.get("arguments"))) for each in functions]
            turns.append({"role": "assistant", "content": text or None, "tool_calls": calls})
            outputs = (_shortened(results.get(each.get("id")) or "Done.", TOOL_RESULT_CHARACTERS) for each in uses)
            turns += [{"role": "tool", "content": output} for output in outputs]
        elif text:
            turns.append({"role": message["role"], "content": text})
    # An agent may stop at a tool's result. The next turn is the user's, which some templates take only after a reply.
    if turns and turns[-1]["role"] == "tool":
        turns.append({"role": "assistant", "content": turns[-1]["content"]})
    return turns


def with_call_ids(turns: list[Json]) -> list[Json]:
    """The turns of several examples. Their tool calls get distinct ids of nine characters, the same each time."""
    numbered, unanswered = [], list[str]()
    for place, turn in enumerate(turns):
        if calls := turn.get("tool_calls"):
            unanswered = [f"ex{place:04}{index:03}" for index in range(len(calls))]
            turn = turn | {"tool_calls": [call | {"id": id} for call, id in zip(calls, unanswered, strict=True)]}
        numbered.append(turn | {"tool_call_id": unanswered.pop(0)} if turn["role"] == "tool" else turn)
    return numbered


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]} [...] {text[-(most // 2) :]}"
