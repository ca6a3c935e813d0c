"""Credit from branches: at each fork, a reply's value less the mean value of its siblings.

A leaf's value is its reward and a fork's the mean of its children's. Roots weigh equally, and a fork shares its weight
among its children, so branching more in one place does not make that place count for more.
"""

from collections import defaultdict
from statistics import fmean

from pydantic import Field

from lightning_rl import Advantages, Batch, Episode, hookimpl
from lightning_rl.config import Section
from lightning_rl_plugins.credit import against_the_others

AVERAGE = "token"
NEEDS_BRANCHES = True


class Settings(Section):
    """What the calls between forks get."""

    inherit: bool = Field(True, description="whether a call between forks shares the last fork's advantage, or has 0")


@hookimpl(specname="credit")
def branch(batch: Batch, settings: Settings) -> Advantages:
    advantages = {call.id: 0.0 for episode in batch.episodes for call in episode.calls}  # what diverged stays so
    for group in batch.groups:
        forks: dict[str, dict[int, list[Episode]]] = defaultdict(lambda: defaultdict(list))
        for episode in group:
            if episode.parent_id and episode.branch_point is not None and not episode.diverged:
                forks[episode.parent_id][episode.branch_point].append(episode)
        roots = [episode for episode in group if not episode.parent_id]
        values = [_value(root, forks[root.id], -1) for root in roots]
        for root, advantage in zip(roots, against_the_others(values), strict=True):
            advantages |= _along(root, forks.pop(root.id), advantage, settings.inherit)
        for siblings in (each for own in forks.values() for each in own.values()):  # their root has no score
            advantages |= _at_fork(siblings, against_the_others(Batch.returns(siblings)), 1.0, settings.inherit)
    return advantages


def _value(root: Episode, forks: dict[int, list[Episode]], after: int) -> float:
    """The value of the root's own way on from a point."""
    value = root.reward or 0.0
    for point in sorted(forks, reverse=True):
        # A fork chosen for its reply's surprise would replace unlikely replies only, and so bias what came before.
        if point > after and not forks[point][0].by_surprise:
            value = fmean([value, *Batch.returns(forks[point])])
    return value


def _along(root: Episode, forks: dict[int, list[Episode]], advantage: float, inherit: bool) -> Advantages:
    """The advantages of a root's calls and of its branches', each times its node's weight."""
    advantages: Advantages = {}
    weight, calls = 1.0, {call.index: call for call in root.calls}
    for index in sorted(calls.keys() | forks.keys()):  # a fork may be at a teammate's call, which is credited apart
        own = inherit or index == min(calls, default=0)
        if siblings := forks.get(index):
            original = [] if siblings[0].by_surprise else [_value(root, forks, index)]
            values = against_the_others(Batch.returns(siblings) + original)
            advantages |= _at_fork(siblings, values, weight, inherit)
            if original:
                weight, advantage, own = weight / len(values), values[-1], True
        if index in calls:
            advantages[calls[index].id] = weight * advantage * own
    return advantages


def _at_fork(siblings: list[Episode], values: list[float], weight: float, inherit: bool) -> Advantages:
    return {
        call.id: weight * value / len(values)
        for sibling, value in zip(siblings, values, strict=False)
        for call in sibling.calls
        if inherit or call.sibling_of
    }
