"""Compares a candidate's rewards with another version's, so that neither crashes nor missing scores can flatter it."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from math import fsum, sqrt
from statistics import NormalDist, fmean
from typing import NamedTuple

from lightning_rl.config import GateSettings
from lightning_rl.store.state import Scores
from lightning_rl.versions import intervals

LOOKS = [32 * 2**doubling for doubling in range(7)]
"""A trial is judged when each side has this many rewarded episodes."""


@dataclass(frozen=True)
class Verdict:
    """How a candidate's mean reward differs from the other's, with bounds, and what follows from that."""

    reward: float  # the candidate's
    difference: float
    low: float
    high: float
    promote: bool
    behind: float  # how far below the best it may be; by the bound, since a passing estimate is a lucky one
    lost: int = 0  # its tasks or episodes that failed or have no score, where those are clearly more than the other's

    @property
    def is_worse(self) -> bool:
        return not self.promote and self.high < 0

    def __str__(self) -> str:
        lost = f", with {self.lost} failed or unscored" if self.lost else ""
        return f"{self.difference:+.3f} ({self.low:+.3f} to {self.high:+.3f}){lost}"


def _risk(settings: GateSettings, tries: int) -> float:
    """The j-th candidate since a promotion spends 1 / (j (j + 1)) of the risk, which sums to all of it."""
    return settings.risk / (tries * (tries + 1))


def _verdict(
    reward: float, bounds: tuple[float, float, float], margin: float, lost: int, behind: float = 0.0
) -> Verdict:
    """A lost episode only ties with the worst that finished. So a candidate that loses more has no margin."""
    difference, low, high = bounds
    promote = low - behind >= -margin and (not lost or low > 0)
    return Verdict(reward, difference, low, high, promote, max(0.0, behind - low), lost)


def paired(
    new: Scores, old: Scores, tasks: Iterable[str], failure_reward: float | None
) -> tuple[list[float], list[float]]:
    """Both sides' rewards on these tasks. One that failed or has no score never ranks above one that finished.

    A very low score of `new` lowers its own failures, and of those of `old` only that on the same task.
    """
    old_floor = min(0.0, failure_reward or 0.0, *(score for score in old.values() if score is not None))
    new_floor = min([old_floor, *(score for score in new.values() if score is not None)])
    ours = {task: new_floor if (score := new.get(task)) is None else score for task in tasks}
    theirs = [min(old_floor, ours[task]) if (score := old.get(task)) is None else score for task in ours]
    return list(ours.values()), theirs


def is_no_worse(new: Scores, old: Scores, tasks: Collection[str], failure_reward: float | None) -> bool:
    """By mean reward alone, and where that ties, by the number of tasks that were finished and scored."""
    ours, theirs = paired(new, old, tasks, failure_reward)
    finished = [sum(scores.get(task) is not None for task in tasks) for scores in (new, old)]
    return (fsum(ours), finished[0]) >= (fsum(theirs), finished[1])


def on_tasks(new: Scores, old: Scores, settings: GateSettings, tries: int, failure_reward: float | None) -> Verdict:
    """Task by task, on all that `old` has a result for.

    Where only the candidate has no score, the lower bound takes the worst. The upper bound leaves the task out, since
    an outage may be to blame.
    """
    risk, (ours, theirs) = _risk(settings, tries), paired(new, old, old, failure_reward)
    difference, low, high = intervals.of_difference(ours, theirs, risk, paired=True)
    if shared := new.keys() & old.keys():
        high = max(high, intervals.of_difference(*paired(new, old, shared, failure_reward), risk, paired=True)[2])
    new_lost, old_lost = ([float(scores.get(task) is None) for task in old] for scores in (new, old))
    loses_more = intervals.of_difference(new_lost, old_lost, settings.risk, paired=True)[1] > 0
    return _verdict(fmean(ours), (difference, low, high), settings.margin, round(sum(new_lost)) * loses_more)


class Shortfall(NamedTuple):
    """The rewards that a candidate's live episodes lack, against getting them as often as the other version's do."""

    rewards: int = 0
    error: float = 0.0  # its standard error. Where few episodes are rated at all, it is large


def shortfall(new: tuple[int, int], old: tuple[int, int]) -> Shortfall:
    """Each side gives its scored and its ended episodes."""
    (scored, ended), (others_scored, others_ended) = new, old
    if not (ended and others_ended):
        return Shortfall()
    share = (scored + others_scored) / (ended + others_ended)
    error = ended * sqrt(share * (1 - share) * (1 / ended + 1 / others_ended))
    return Shortfall(max(0, round(ended * others_scored / others_ended) - scored), error)


def on_traffic(
    new: list[float], old: list[float], missing: Shortfall, settings: GateSettings, tries: int, behind: float = 0.0
) -> Verdict:
    """One look at a live trial. A missing reward counts as the worst. `behind` is how far `old` is below the best."""
    worst, risk = min(0.0, *new, *old), _risk(settings, tries) / len(LOOKS)
    ours = new + [worst] * missing.rewards
    doubt = (fmean(new or old) - worst) * missing.error / len(ours)
    bounds = intervals.of_difference(ours, old, risk, paired=False, more_error=doubt)
    lost = missing.rewards if missing.rewards > -NormalDist().inv_cdf(settings.risk) * missing.error else 0
    return _verdict(fmean(ours), bounds, settings.margin, lost, behind)


def on_complaints(new: tuple[int, int], old: tuple[int, int], settings: GateSettings, tries: int) -> Verdict:
    """One look at a trial whose only feedback is complaints. Each side gives those, and its ended episodes.

    Few wrong replies may draw one, so a margin in their share would mean nothing: the candidate must draw fewer.
    """
    ours, theirs = ([0.0] * complaints + [1.0] * (ended - complaints) for complaints, ended in (new, old))
    bounds = intervals.of_difference(ours, theirs, _risk(settings, tries) / len(LOOKS), paired=False)
    return _verdict(fmean(ours), bounds, margin=-1e-9, lost=0)
