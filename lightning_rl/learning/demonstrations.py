"""Examples to imitate, and pairs to prefer between, in the conversational forms that TRL loads."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

from lightning_rl.engines.template import renderable
from lightning_rl.episodes.tasks import read_tasks
from lightning_rl.errors import InputError
from lightning_rl.gateway import requests
from lightning_rl.gateway.errors import ApiError
from lightning_rl.records import Call, Episode, Json, Phase, Status
from lightning_rl.store import Store, exists
from lightning_rl.store.directory import whole_groups
from lightning_rl.text import as_text, parse_json


def _groups(store: Store) -> Iterator[list[Episode]]:
    """The episodes that say something about the policy. A training run's held-out tasks stay held out."""
    trained = store.state.progress is not None
    for group in whole_groups(store):
        usable = [each for each in group if each.status not in (Status.OUTAGE, Status.INTERRUPTED)]
        yield [each for each in usable if not (trained and each.phase == Phase.EVAL)]


def _replies(episode: Episode, agent: str | None) -> list[Call]:
    """The calls whose whole reply reached the agent."""
    answered = (call for call in episode.calls if call.delivered and not call.replay_of)
    return [call for call in answered if agent in (None, call.agent) and requests.is_text({"messages": call.messages})]


def _row(prompt: list[Json], tools: list[Json] | None, **replies: Json | None) -> Json:
    def rendered(messages: list[Json]) -> list[Json]:
        return list(map(renderable, requests.for_engine({"messages": messages}, "", {})["messages"]))

    # As text, since Arrow would pad every tool's schema with the others' keys.
    tools_text = as_text(tools or [])
    return {"prompt": rendered(prompt), **{k: rendered([v or {}]) for k, v in replies.items()}, "tools": tools_text}


def best_calls(store: Store, min_reward: float | None, agent: str | None = None) -> Iterator[Json]:
    """By default, the calls of episodes that are their task's best and scored above 0, or all if none was scored."""
    rated = min_reward is None and any(store.rewards(episode.id) for group in store.groups() for episode in group)
    for group in _groups(store):
        best = max((episode.reward for episode in group if episode.reward is not None), default=None)
        for episode in group:
            if min_reward is not None:
                good = episode.reward is not None and episode.reward >= min_reward
            else:
                good = not rated or (best is not None and episode.reward == best > 0)
            if good and not episode.error:
                whole = (call for call in _replies(episode, agent) if call.finish_reason != "length")
                yield from (_row(call.messages, call.tools, completion=call.response) for call in whole)


def preferences(store: Store, agent: str | None = None) -> Iterator[Json]:
    """For each task, the call at which its best and its worst episode saw the same prompt and parted."""
    for group in _groups(store):
        scored = sorted((each for each in group if each.reward is not None), key=lambda each: each.reward or 0)
        if not scored or scored[0].reward == scored[-1].reward:
            continue
        for worse, better in zip(_replies(scored[0], agent), _replies(scored[-1], agent), strict=False):
            rejected, chosen = (_row(call.messages, call.tools, reply=call.response) for call in (worse, better))
            if _spoken(rejected["prompt"]) != _spoken(chosen["prompt"]) or worse.tools != better.tools:
                break
            if _spoken(rejected["reply"]) != _spoken(chosen["reply"]):
                yield _row(better.messages, better.tools, chosen=better.response, rejected=worse.response)
                break


def _spoken(messages: Iterable[Json]) -> list[object]:
    """Without the ids of tool calls, which differ in every episode."""
    return [
        (message["role"], message["content"], [call["function"] for call in message.get("tool_calls", [])])
        for message in messages
    ]


def read(source: Path, min_reward: float | None) -> list[Json]:
    """From a run directory, or from a file whose rows have `messages`, or `prompt` and `completion`."""
    if exists(source):
        with closing(Store(source)) as store:
            rows = list(best_calls(store, min_reward))
    else:
        rows = [row for number, task in enumerate(read_tasks(source), 1) for row in _turns(source, number, task.fields)]
    if not rows:
        raise InputError(
            f"{source} has no reply to imitate. A file needs assistant messages, and a run needs episodes "
            "that scored above 0, or at least --min-reward."
        )
    return rows


def _turns(source: Path, number: int, fields: Json) -> list[Json]:
    """One example for each of the assistant's turns."""

    def listed(name: str, role: str) -> list[Json]:
        value = fields.get(name) or []
        return [{"role": role, "content": value}] if isinstance(value, str) else value

    try:
        prompt, tools = listed("prompt", "user"), fields.get("tools")
        messages = [*prompt, *listed("completion", "assistant")] if prompt else listed("messages", "user")
        tools = parse_json(tools) if tools and isinstance(tools, str) else tools or None
        requests.check({"messages": messages, "tools": tools})
        return [
            _row(messages[:place], tools, completion=message)
            for place, message in enumerate(messages)
            if message["role"] == "assistant" and place >= max(1, len(prompt))
        ]
    except (ApiError, ValueError, TypeError) as error:
        raise InputError(
            f"{source}, example {number}: give chat `messages`, or a `prompt` and a `completion`. {error}"
        ) from None
