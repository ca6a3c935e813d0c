"""Examples to imitate, and pairs to prefer between, in the conversational forms that TRL loads."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from lightning_rl.engines.template import renderable
from lightning_rl.episodes.fields import Fields
from lightning_rl.episodes.row_files import is_arrow
from lightning_rl.episodes.tasks import read_rows
from lightning_rl.errors import InputError
from lightning_rl.gateway import requests
from lightning_rl.gateway.errors import ApiError
from lightning_rl.learning.chat_files import chat_of, without_padding
from lightning_rl.learning.chat_images import with_inline_images
from lightning_rl.learning.corrections import corrected_calls
from lightning_rl.learning.credit import calls_of, named_agents
from lightning_rl.records import Call, Episode, Json, Phase, Skip, Status
from lightning_rl.store import Store, exists
from lightning_rl.text import as_text


def _contests(store: Store, only_agent: str | None) -> Iterator[list[Episode]]:
    """Each task's episodes, with their replies and their reward without shaping: once per agent that is judged apart.

    A training run's held-out tasks stay held out.
    """
    trained, weights = store.state.progress is not None, store.state.reward_weights
    for group in store.groups_with_details():
        usable = [
            replace(episode, rewards=[each for each in episode.rewards if not each.shaped])
            for episode in group
            if episode.status not in (Status.OUTAGE, Status.INTERRUPTED)
            and not any(call.skipped == Skip.REJECTED for call in episode.calls)
            and not (trained and episode.phase == Phase.EVAL)
        ]
        callers = {call.agent for episode in usable for call in episode.calls}
        named = [agent for agent in named_agents(usable) if agent in callers]
        for agent in [None, *named]:
            yield [
                replace(
                    episode,
                    reward=episode.total(weights, agent)
                    if named
                    else episode.score(weights, episode.phase == Phase.IMPORTED),
                    calls=[call for call in calls_of(episode, agent, named) if _is_reply(call, only_agent)],
                )
                for episode in usable
            ]


def _is_reply(call: Call, agent: str | None) -> bool:
    """Whether it is text that the model wrote for this episode, and all of it reached the agent."""
    answered = call.delivered and not call.replay_of
    return answered and agent in (None, call.agent) and not requests.why_unreadable(call.messages)


def row(prompt: list[Json], tools: list[Json] | None, **replies: Json | None) -> Json:
    """An example, with its messages in the form that a template is given."""

    def rendered(messages: list[Json]) -> list[Json]:
        return list(map(renderable, requests.for_engine({"messages": messages}, "", {})["messages"]))

    # As text, since Arrow would pad every tool's schema with the others' keys.
    tools_text = as_text(tools or [])
    return {"prompt": rendered(prompt), **{k: rendered([v or {}]) for k, v in replies.items()}, "tools": tools_text}


def example_of(call: Call) -> Json:
    prefilled = {"prefilled": True} if call.sampling.get("continue_final_message") else {}
    return row(call.messages, call.tools, completion=call.response) | prefilled


def best_calls(store: Store, min_reward: float | None, agent: str | None = None) -> Iterator[Json]:
    """By default, the calls of episodes that are their task's best and scored above 0, or all if none was scored.

    A correction is always among them, in place of the reply that it corrects.
    """
    rated = min_reward is None and any(store.rewards(episode.id) for group in store.groups() for episode in group)
    for group in _contests(store, agent):
        best = max((episode.reward for episode in group if episode.reward is not None), default=None)
        for episode in group:
            if min_reward is not None:
                good = episode.reward is not None and episode.reward >= min_reward
            else:
                good = not rated or (best is not None and episode.reward == best > 0)
            corrections = {call.index: call for call in corrected_calls(episode)}
            own = [call for call in episode.calls if good and not episode.error and call.finish_reason != "length"]
            yield from map(example_of, ({call.index: call for call in own} | corrections).values())


def preferences(store: Store, agent: str | None = None) -> Iterator[Json]:
    """Each correction, and for each task the call at which its best and worst episode saw one prompt and parted."""
    for group in _contests(store, agent):
        for episode in group:
            replies = {call.index: call.response for call in episode.calls}
            for call in corrected_calls(episode):
                yield row(call.messages, call.tools, chosen=call.response, rejected=replies[call.index])
        scored = sorted((each for each in group if each.reward is not None), key=lambda each: each.reward or 0)
        if not scored or scored[0].reward == scored[-1].reward:
            continue
        for worse, better in zip(scored[0].calls, scored[-1].calls, strict=False):
            rejected, chosen = (row(call.messages, call.tools, reply=call.response) for call in (worse, better))
            if _spoken(rejected["prompt"]) != _spoken(chosen["prompt"]) or worse.tools != better.tools:
                break
            if _spoken(rejected["reply"]) != _spoken(chosen["reply"]):
                yield row(better.messages, better.tools, chosen=better.response, rejected=worse.response)
                break


def _spoken(messages: Iterable[Json]) -> list[object]:
    """Without the ids of tool calls, which differ in every episode."""
    return [
        (message["role"], message["content"], [call["function"] for call in message.get("tool_calls", [])])
        for message in messages
    ]


def read(source: Path, min_reward: float | None) -> list[Json]:
    """From a run directory, or from a file of conversations."""
    if exists(source):
        with closing(Store(source)) as store:
            rows = _sharing_parts(best_calls(store, min_reward))
    else:
        chats = map(without_padding, read_rows(source)) if is_arrow(source) else read_rows(source)
        rows = _sharing_parts(
            each
            for number, chat in enumerate(chats, 1)
            for each in _turns(f"{source}, example {number}", Fields(chat), min_reward, source.parent)
        )
    if not rows:
        raise InputError(
            f"{source} has no reply to imitate. A file needs assistant messages, and a run needs episodes "
            "that scored above 0. With --min-reward, either needs rewards that reach it."
        )
    return rows


def _sharing_parts(rows: Iterable[Json]) -> list[Json]:
    """Each turn of a conversation repeats the earlier ones. Here equal messages, and equal tools, become one object."""
    distinct: dict[str, Any] = {}

    def shared(part: Any) -> Any:
        return distinct.setdefault(repr(part), part)

    return [each | {"prompt": list(map(shared, each["prompt"])), "tools": shared(each["tools"])} for each in rows]


def _turns(where: str, fields: Fields, min_reward: float | None, folder: Path) -> list[Json]:
    """One example for each of the assistant's turns that the file marks, or none if the chat's reward is too low."""
    try:
        if min_reward is not None and not float(fields["reward"]) >= min_reward:
            return []
    except (KeyError, ValueError, TypeError, OverflowError):
        raise InputError(f"{where}: --min-reward needs a number in `reward`. Add it, or leave the flag out.") from None

    try:
        chat = chat_of(fields)
        chat.messages = with_inline_images(chat.messages, fields, folder)
        requests.check({"messages": chat.messages, "tools": chat.tools})
        whole = row(chat.messages, chat.tools)
        whole |= {"chat_template_kwargs": chat.variables} if chat.variables else {}
    except (ApiError, ValueError, TypeError) as error:
        raise InputError(f"{where}: give chat `messages`, or a `prompt` and a `completion`. {error}") from None
    return [
        whole
        | {"prompt": whole["prompt"][:place], "completion": [whole["prompt"][place]]}
        | ({"prefilled": True} if place == chat.continued else {})
        for place in chat.taught
    ]
