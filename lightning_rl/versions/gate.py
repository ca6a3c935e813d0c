"""Decides whether a new version goes into service, and whether the one in service has collapsed."""

import math
import secrets
import time
from dataclasses import dataclass
from statistics import fmean

from lightning_rl.commands import run
from lightning_rl.config import GateSettings
from lightning_rl.episodes.runner import Runner
from lightning_rl.loop.steps import Steps
from lightning_rl.records import Json, Release, Task
from lightning_rl.store import directory, live
from lightning_rl.versions import intervals, releases
from lightning_rl.versions.evaluation import Tally, measure

LOOKS = [32 * 2**doubling for doubling in range(7)]
"""A trial is judged when each side has this many rewarded episodes."""
COLLAPSE_WINDOW, COLLAPSE_RISK = 200, 1e-5


@dataclass(frozen=True)
class Verdict:
    difference: float
    low: float
    high: float
    promote: bool
    worse: bool
    behind: float  # how far below the best it may be; by the bound, since a passing estimate is a lucky one

    def __str__(self) -> str:
        return f"{self.difference:+.3f} ({self.low:+.3f} to {self.high:+.3f})"


def verdict(
    new: list[float], old: list[float], settings: GateSettings, tries: int, paired: bool, behind: float = 0.0
) -> Verdict:
    """The j-th candidate since a promotion spends 1 / (j (j + 1)) of the risk, which sums to all of it.

    A live trial divides that among its looks. `behind` is how far `old` is already below the best.
    """
    risk = settings.risk / (tries * (tries + 1)) / (1 if paired else len(LOOKS))
    difference, low, high = intervals.of_difference(new, old, risk, paired)
    promote = low - behind >= -settings.margin
    return Verdict(difference, low, high, promote, not promote and high < 0, max(0.0, behind - low))


@dataclass
class HeldOut:
    runner: Runner
    tasks: list[Task]
    conditions: str


class Gate:
    def __init__(self, current: run.Run, steps: Steps, held_out: HeldOut | None) -> None:
        self._run, self._steps, self._held_out = current, steps, held_out
        self._settings, self._store = current.settings, current.store
        self.measuring: int | None = None
        self._doubted = self._resting_until = 0.0

    async def consider(self, stuck: bool) -> None:
        """`stuck` means that the learner is too far ahead of the served version to use its episodes."""
        release, head = self._store.state.release, self._steps.version.number
        served = release.promoted[-1]
        rested = time.monotonic() > self._resting_until
        if release.candidate is not None:
            if rested:
                self._look(release, overtaken=stuck and head != release.candidate)
        elif head != served and head - max(release.judged, served) >= (1 if stuck else self._settings.gate.every):
            await (self._compare(release, head) if self._held_out else self._try(head))
        elif stuck and head == release.head:
            reason = "the learner is as far ahead as `staleness` allows, and nothing was promoted"
            releases.pass_over(self._store, head, reason, abandon=True)
        if rested:
            await self._watch_served()

    # On held-out tasks

    async def _compare(self, before: Release, candidate: int) -> None:
        known = {version: await self._scores(version) for version in before.promoted}
        best = self._best(before.promoted)
        new, old = _paired(await self._scores(candidate), known[best])
        with self._store.transaction(durable=True):
            release = self._store.state.release
            if release.since != before.since:  # the user has acted meanwhile
                return
            release.judged, release.tries = candidate, release.tries + 1
            self._store.put("release", release)
            if len(new) < 0.8 * len(self._tasks):
                reason = (
                    f"only {len(new)} of {len(self._tasks)} held-out tasks could be scored for it and version {best}"
                )
                return releases.pass_over(self._store, candidate, reason, abandon=False)
            result = verdict(new, old, self._settings.gate, release.tries, paired=True)
            reason = f"held-out reward {fmean(new):.3f} on {len(new)} tasks, {result} against version {best}"
            if result.promote:
                releases.promote(self._store, candidate, "gate", reason)
            else:  # learning passes through dips, and no user meets this one, so only a deep one is thrown away
                releases.pass_over(self._store, candidate, reason, abandon=result.high < -self._settings.gate.margin)

    @property
    def _tasks(self) -> list[Task]:
        return self._held_out.tasks if self._held_out else []

    def _known(self) -> dict[str, dict[str, float]]:
        """Each task's score, for the versions that were measured under the present conditions."""
        return self._store.get("held_out_scores", {}).get(self._held_out and self._held_out.conditions, {})

    def _best(self, versions: list[int]) -> int:
        means = {int(name): fmean(scores.values()) for name, scores in self._known().items() if scores}
        return max(versions, key=lambda version: (means.get(version, -math.inf), version))

    async def _scores(self, version: int, again: bool = False) -> dict[str, float]:
        assert self._held_out
        if not again and len(known := self._known().get(str(version), {})) >= 0.9 * len(self._tasks):
            return known
        self.measuring, tally, name = version, Tally(), f"{self._held_out.conditions}-{secrets.token_hex(4)}"
        try:
            await self._run.fleet.load(directory.chosen_version(self._store, self._run.dir, version))
            await measure(self._held_out.runner, self._settings, self._tasks, name, 1, version, tally)
        finally:
            self.measuring = None
        entry: Json = {"step": self._steps.progress.step, "policy_version": version, **tally.summary()}
        if not version:
            entry["step"] = 0
        with self._store.transaction():
            standing = set(map(str, self._store.state.release.promoted))
            kept = {name: scores for name, scores in self._known().items() if name in standing}
            self._store.put("held_out_scores", {self._held_out.conditions: kept | {str(version): tally.scores}})
            self._store.state.evaluations.append(entry | {"conditions": self._held_out.conditions})
        self._steps.tell("eval", entry)
        return tally.scores

    def forget_old_promotions(self) -> None:
        """Only the latest few and the best can be returned to."""
        with self._store.transaction():
            release = self._store.state.release
            best = self._best(release.promoted)
            kept = {best, release.fallback, *release.promoted[-self._settings.learner.keep_versions :]}
            if not kept >= set(release.promoted):
                release.promoted = [version for version in release.promoted if version in kept]
                self._store.put("release", release)

    # On live episodes

    async def _try(self, candidate: int) -> None:
        reason = f"it gets {self._settings.gate.share:.0%} of new episodes"
        with releases.deciding(self._store, "candidate", candidate, "gate", reason) as release:
            release.candidate = release.judged = candidate
            release.trial_since, release.looks, release.tries = time.time(), 0, release.tries + 1

    def _outcomes(self, version: int, start: float, end: float, limit: int) -> list[float]:
        """Where few episodes have rewards this reads many, so the next look waits in proportion."""
        began = time.monotonic()
        found = live.outcomes(self._store, version, self._settings.reward_weights, start, end, limit)
        self._resting_until = max(self._resting_until, began) + 50 * (time.monotonic() - began)
        return found

    def _look(self, release: Release, overtaken: bool) -> None:
        assert release.candidate is not None
        candidate, served = release.candidate, release.promoted[-1]
        new, old = (self._outcomes(each, release.trial_since, math.inf, 4 * LOOKS[-1]) for each in (candidate, served))
        looks = sum(min(len(new), len(old)) >= size for size in LOOKS)
        with self._store.transaction():
            if self._store.state.release != release:
                return
            if looks > release.looks:
                result = verdict(new, old, self._settings.gate, release.tries, False, release.behind)
                reason = f"live reward {fmean(new):.3f} on {len(new)} episodes, {result} against version {served}"
                if result.promote:
                    return releases.promote(self._store, candidate, "gate", reason, result.behind)
                if result.worse or looks == len(LOOKS):
                    return releases.pass_over(self._store, candidate, reason, abandon=result.worse)
                release.looks = looks
                self._store.put("release", release)
            if overtaken and looks:
                releases.pass_over(self._store, candidate, "a later version is ready to be tried", abandon=False)

    async def _watch_served(self) -> None:
        """Compares its latest live rewards with the last that the version before it earned."""
        release = self._store.state.release
        served, fallback = release.promoted[-1], release.fallback
        if fallback is None or self._doubted == release.since:
            return
        new = self._outcomes(served, release.since, math.inf, COLLAPSE_WINDOW)
        old = self._outcomes(fallback, 0, release.since, COLLAPSE_WINDOW)
        if min(len(new), len(old)) < LOOKS[0]:
            return
        if intervals.of_difference(new, old, COLLAPSE_RISK, paired=False)[2] >= -self._settings.gate.collapse:
            return
        reason = f"live reward fell from {fmean(old):.3f} to {fmean(new):.3f} after version {served} was promoted"
        if self._held_out:  # the feedback may be what broke
            new, old = _paired(await self._scores(served, again=True), await self._scores(fallback, again=True))
            if not new or not verdict(new, old, self._settings.gate, 1, paired=True).worse:
                self._doubted = release.since
                return self._run.report.warn(
                    f"The {reason}, but held-out reward holds, so it stays. Check the feedback."
                )
        with self._store.transaction():
            if self._store.state.release.since == release.since:
                releases.roll_back(self._store, fallback, "gate", reason)


def _paired(new: dict[str, float], old: dict[str, float]) -> tuple[list[float], list[float]]:
    both = [task for task in new if task in old]
    return [new[task] for task in both], [old[task] for task in both]
