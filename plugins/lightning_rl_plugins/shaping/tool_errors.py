"""Automatic Intermediate Rewarding: each use of a tool rewards the call that asked for it, or penalises it on an error.

With n uses, each is worth +weight / n, or -weight / n if it failed, so more calls earn nothing. Most credit methods
ignore call rewards, so a training episode gets their sum too. An evaluation's score is left as it is.
"""

from collections import defaultdict
from collections.abc import Iterator

from pydantic import Field

from lightning_rl import Call, Episode, Reward, Span, hookimpl
from lightning_rl.config import Section
from lightning_rl.records import Phase

NAME = "tool-errors"
_CALL_ID = "gen_ai.tool.call.id"


class Settings(Section):
    """How much the uses of tools count, and where."""

    weight: float = Field(0.1, ge=0, description="the most that an episode can gain or lose")
    in_episode_reward: bool = Field(True, description="whether a training episode's reward gets their sum")


@hookimpl(specname="shape")
def tool_errors(episode: Episode, spans: list[Span], settings: Settings) -> list[Reward]:
    failed: defaultdict[tuple[str, str], bool] = defaultdict(bool)
    for span, leader in _reports(episode, spans):
        if call := _cause(episode, leader):
            failed[call.response_id, str(leader.attributes.get(_CALL_ID) or leader.span_id)] |= span.error is not None
    values: defaultdict[str, float] = defaultdict(float)
    for (response_id, _), has_failed in failed.items():
        values[response_id] += (-1 if has_failed else 1) * settings.weight / len(failed)
    rewards = [Reward(value, NAME, response_id) for response_id, value in values.items()]
    if rewards and settings.in_episode_reward and episode.phase == Phase.TRAIN:
        rewards.append(Reward(sum(values.values()), NAME))
    return rewards


def _reports(episode: Episode, spans: list[Span]) -> Iterator[tuple[Span, Span]]:
    """Each tool span, with the one that stands for its use: an adapter and its framework may each report the same."""
    by_id, nests = {span.span_id: span for span in spans}, defaultdict[str, list[Span]](list)
    for span in filter(_is_tool, spans):
        outermost = ancestor = span
        for _ in spans:  # bounded, since the agent's parents may form a circle
            ancestor = by_id.get(ancestor.parent_id or "", span)
            # A tool that calls the model, as a sub-agent does, goes on to uses of its own.
            if ancestor is span or any(ancestor.started < c.started and c.ended <= span.started for c in episode.calls):
                break
            outermost = ancestor if _is_tool(ancestor) else outermost
        nests[outermost.span_id].append(span)
    for outermost_id, nest in nests.items():
        identified = [span for span in nest if span.attributes.get(_CALL_ID)]
        leader = max(identified, key=lambda span: span.error is not None, default=by_id[outermost_id])
        yield from ((span, span if span in identified else leader) for span in nest)


def _is_tool(span: Span) -> bool:
    return span.attributes.get("gen_ai.operation.name") == "execute_tool"


def _cause(episode: Episode, span: Span) -> Call | None:
    """The call with the span's tool call id, else the latest before it that named the tool, else the latest before."""
    call_id, name = span.attributes.get(_CALL_ID), span.attributes.get("gen_ai.tool.name")
    answered = [(call, call.response.get("tool_calls", [])) for call in episode.calls if call.response]
    before = [(call, asked) for call, asked in answered if call.ended <= span.started]
    causes = (
        [call for call, asked in answered if any(tool["id"] == call_id for tool in asked)]
        or [call for call, asked in before if any(tool["function"]["name"] == name for tool in asked)]
        or [call for call, _ in before]
    )
    return causes[-1] if causes else None
