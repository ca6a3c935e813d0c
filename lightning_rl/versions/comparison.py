"""Compares a candidate's rewards with another version's, so that neither crashes nor missing scores can flatter it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import sqrt
from statistics import fmean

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
    new: list[float], old: list[float], margin: float, risk: float, paired: bool, lost: int, behind: float = 0.0
) -> Verdict:
    """A lost episode only ties with the worst that finished. So a candidate that loses more has no margin."""
    difference, low, high = intervals.of_difference(new, old, risk, paired)
    promote = low - behind >= -margin and (not lost or low > 0)
    return Verdict(fmean(new), difference, low, high, promote, max(0.0, behind - low), lost)


def floor(failure_reward: float | None, *versions: Scores) -> float:
    """What a failed or unscored task counts as: never more than any task that one of the versions finished."""
    finished = (score for scores in versions for score in scores.values() if score is not None)
    return min(0.0, failure_reward or 0.0, *finished)


def filled(scores: Scores, tasks: Iterable[str], floor: float) -> list[float]:
    return [floor if (score := scores.get(task)) is None else score for task in tasks]


def standing(scores: Scores, tasks: list[str], floor: float) -> tuple[float, int]:
    """A key to rank versions by: the mean reward, and then the number of tasks that were finished and scored."""
    return fmean(filled(scores, tasks, floor)), sum(scores.get(task) is not None for task in tasks)


def on_tasks(new: Scores, old: Scores, settings: GateSettings, tries: int, failure_reward: float | None) -> Verdict:
    """Task by task, on all that `old` has a result for. The two must share at least one.

    Where only the candidate has no score, the lower bound takes the worst. The upper bound leaves the task out, since
    an outage may be to blame.
    """
    risk, worst = _risk(settings, tries), floor(failure_reward, new, old)
    new_lost, old_lost = ([float(scores.get(task) is None) for task in old] for scores in (new, old))
    loses_more = intervals.of_difference(new_lost, old_lost, settings.risk, paired=True)[1] > 0
    lost = round(sum(new_lost)) if loses_more else 0
    verdict = _verdict(filled(new, old, worst), filled(old, old, worst), settings.margin, risk, True, lost)
    shared = [task for task in old if task in new]
    high = intervals.of_difference(filled(new, shared, worst), filled(old, shared, worst), risk, paired=True)[2]
    return replace(verdict, high=max(high, verdict.high))


def shortfall(new: tuple[int, int], old: tuple[int, int]) -> int:
    """How many more of a candidate's live episodes would have a reward, if it got them as often as the other does.

    Each side gives its scored and its ended episodes. It is 0 where chance explains the difference.
    """
    (scored, ended), (others_scored, others_ended) = new, old
    if not (ended and others_ended):
        return 0
    share, missing = (scored + others_scored) / (ended + others_ended), others_scored / others_ended - scored / ended
    return round(missing * ended) if missing > 1.645 * sqrt(share * (1 - share) * (1 / ended + 1 / others_ended)) else 0


def on_traffic(
    new: list[float], old: list[float], lost: int, settings: GateSettings, tries: int, behind: float = 0.0
) -> Verdict:
    """One look at a live trial. `lost` is the candidate's `shortfall`, and `behind` how far `old` is below the best."""
    new = new + [min(0.0, *new, *old)] * lost
    return _verdict(new, old, settings.margin, _risk(settings, tries) / len(LOOKS), False, lost, behind)
