"""Credit: from rewards to an advantage per call."""

from statistics import mean, stdev

from lightning_rl import Advantages, Episode


def standardised(values: list[float]) -> list[float]:
    """(x - mean) / (sample standard deviation + 1e-6). Equal values, and a lone value, give exactly 0."""
    if len(set(values)) < 2:
        return [0.0] * len(values)
    centre, spread = mean(values), stdev(values)
    return [(value - centre) / (spread + 1e-6) for value in values]


def shared_by_calls(group: list[Episode], advantages: list[float]) -> Advantages:
    """Gives every call its episode's advantage."""
    return {call.id: value for episode, value in zip(group, advantages, strict=True) for call in episode.calls}
