"""Credit: from rewards to an advantage per call."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from math import fsum, sqrt
from statistics import mean, stdev

from lightning_rl import Advantages, Batch, Call, Episode
from lightning_rl.text import message_text

Comparison = Callable[[list[float]], list[float]]


def centred(values: list[float]) -> list[float]:
    """x - mean. Equal values, and a lone value, give exactly 0."""
    centre = mean(values) if values else 0.0
    return [value - centre for value in values]


def standardised(values: list[float]) -> list[float]:
    """(x - mean) / (sample standard deviation + 1e-6)."""
    spread = stdev(values) if len(values) > 1 else 0.0
    return [value / (spread + 1e-6) for value in centred(values)]


def against_the_others(values: list[float]) -> list[float]:
    """x - the mean of the others."""
    return [value * len(values) / max(len(values) - 1, 1) for value in centred(values)]


def by_episode(batch: Batch, compare: Comparison) -> Advantages:
    """Compares the episodes of each group, and gives every call its episode's result."""
    pairs = (pair for group in batch.groups for pair in zip(group, compare(batch.returns(group)), strict=True))
    return {call.id: value for episode, value in pairs for call in episode.calls}


def by_call(entries: Iterable[tuple[Hashable, Call, float]], compare: Comparison) -> Advantages:
    """Compares the values of the calls that have the same key."""
    alike: dict[Hashable, dict[int, float]] = defaultdict(dict)
    for key, call, value in entries:
        alike[key][call.id] = value
    return {id: value for own in alike.values() for id, value in zip(own, compare(list(own.values())), strict=True)}


def over_tokens(calls: list[Call], advantages: Advantages) -> Advantages:
    """Standardises these calls' advantages, each counted once per sampled token."""
    values = [(advantages[call.id], len(call.response_ids)) for call in calls]
    if len({value for value, _ in values}) < 2:
        return {call.id: 0.0 for call in calls}
    tokens = sum(count for _, count in values)
    centre = fsum(value * count for value, count in values) / tokens
    spread = sqrt(fsum((value - centre) ** 2 * count for value, count in values) / (tokens - 1))
    return {call.id: (advantages[call.id] - centre) / (spread + 1e-6) for call in calls}


def step_rewards(episode: Episode, calls: list[Call]) -> list[float]:
    """Each call's own reward, with the episode's added to the last."""
    return [(call.reward or 0.0) + ((episode.reward or 0.0) if call is calls[-1] else 0.0) for call in calls]


def to_go(rewards: list[float], discount: float) -> list[float]:
    """g[k] = rewards[k] + discount * g[k + 1]."""
    sums = [0.0]
    for reward in reversed(rewards):
        sums.append(reward + discount * sums[-1])
    return sums[:0:-1]


def returns_to_go(episode: Episode, discount: float) -> Iterable[tuple[Call, float]]:
    return zip(episode.calls, to_go(step_rewards(episode, episode.calls), discount), strict=True)


def observation(call: Call) -> str:
    """What the agent was told since the model last spoke."""
    roles = [message["role"] for message in call.messages]
    start = len(roles) - roles[::-1].index("assistant") if "assistant" in roles else 0
    return "\n".join(map(message_text, call.messages[start:]))


def by_agent(episode: Episode) -> dict[str | None, list[Call]]:
    calls = defaultdict(list)
    for call in episode.calls:
        calls[call.agent].append(call)
    return calls
