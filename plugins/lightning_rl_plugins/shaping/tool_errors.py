"""Automatic Intermediate Rewarding: each use of a tool rewards the call that asked for it, or penalises it on an error.

With n uses, each is worth +weight / n, or -weight / n if it failed, so more calls earn nothing. Most credit methods
ignore call rewards, so a training episode gets their sum too. An evaluation's score is left as it is.
"""

from collections import defaultdict

from pydantic import Field

from lightning_rl import Call, Episode, Reward, Span, hookimpl
from lightning_rl.config import Section
from lightning_rl.records import Phase

NAME = "tool-errors"


class Settings(Section):
    weight: float = Field(0.1, ge=0, description="the most that an episode can gain or lose")
    in_episode_reward: bool = Field(True, description="false for a credit method that adds up call rewards itself")


@hookimpl(specname="shape")
def tool_errors(episode: Episode, spans: list[Span], settings: Settings) -> list[Reward]:
    # An adapter and its framework may each report the same use.
    failed: defaultdict[tuple[str, str], bool] = defaultdict(bool)
    for span in spans:
        if span.attributes.get("gen_ai.operation.name") == "execute_tool" and (call := _cause(episode, span)):
            use = str(span.attributes.get("gen_ai.tool.call.id") or span.span_id)
            failed[call.response_id, use] |= span.error is not None
    values: defaultdict[str, float] = defaultdict(float)
    for (response_id, _), has_failed in failed.items():
        values[response_id] += (-1 if has_failed else 1) * settings.weight / len(failed)
    rewards = [Reward(value, NAME, response_id) for response_id, value in values.items()]
    if rewards and settings.in_episode_reward and episode.phase == Phase.TRAIN:
        rewards.append(Reward(sum(values.values()), NAME))
    return rewards


def _cause(episode: Episode, span: Span) -> Call | None:
    """The call with the span's tool call id, else the latest before it that named the tool, else the latest before."""
    call_id, name = span.attributes.get("gen_ai.tool.call.id"), span.attributes.get("gen_ai.tool.name")
    answered = [(call, call.response.get("tool_calls", [])) for call in episode.calls if call.response]
    before = [(call, asked) for call, asked in answered if call.ended <= span.started]
    causes = (
        [call for call, asked in answered if any(tool["id"] == call_id for tool in asked)]
        or [call for call, asked in before if any(tool["function"]["name"] == name for tool in asked)]
        or [call for call, _ in before]
    )
    return causes[-1] if causes else None
