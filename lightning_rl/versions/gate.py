"""The chooser of `serve --learn`: whether a new version goes into service, and whether the served one has collapsed."""

import math
import time
from statistics import fmean

from lightning_rl.config import LiveLearningSettings
from lightning_rl.errors import RunError
from lightning_rl.records import Release
from lightning_rl.store import Store, live
from lightning_rl.store.state import Progress, Scores
from lightning_rl.system.logs import log, once
from lightning_rl.versions import comparison, intervals, releases
from lightning_rl.versions.catalogue import Versions
from lightning_rl.versions.chooser import Choice
from lightning_rl.versions.comparison import LOOKS, Verdict
from lightning_rl.versions.evaluation import Evaluator
from lightning_rl.versions.tally import added_expense

COLLAPSE_WINDOW, COLLAPSE_RISK = 200, 1e-5


class Gate:
    """Promotes a candidate once held-out tasks, or else a trial on live episodes, show it to be within the margin."""

    def __init__(
        self, settings: LiveLearningSettings, store: Store, versions: Versions, evaluator: Evaluator | None
    ) -> None:
        self._settings, self._store, self._state = settings, store, store.state
        self._versions, self._evaluator = versions, evaluator
        self._cleared_promotion = 0.0  # the time of one whose live reward fell, but whose held-out reward held
        self._resting_until = 0.0  # the live rewards are not read again before then

    def choice(self) -> Choice:
        release = self._state.release
        return Choice(release.promoted[-1], release.head or 0, release.candidate)

    def offer(self, version: int, parent: int) -> None:
        release = self._state.release
        if release.head == parent:
            release.head = version
        else:  # its parent was rolled back during the step
            release.judged = version
        # Only the latest few promotions and the best can be returned to.
        latest = release.promoted[-self._settings.learner.keep_versions :]
        kept = {self._best(release.promoted), release.fallback, *latest}
        release.promoted = [each for each in release.promoted if each in kept]
        self._state.release = release

    async def consider(self) -> None:
        release, (served, head, _) = self._state.release, self.choice()
        # Further ahead than this, the learner cannot use the served version's episodes, so no step will come.
        is_stuck = self._versions.distance(served, head) > self._settings.staleness
        has_rested = time.monotonic() > self._resting_until
        if release.candidate is not None:
            if has_rested:
                self._look_at_trial(release, release.candidate, is_overtaken=is_stuck and head != release.candidate)
            if is_stuck and self._state.release.candidate is not None:
                waiting = f"Learning waits for enough rewards to judge version {release.candidate}. See --staleness."
                log.warning(waiting, extra=once(waiting))
        elif head != served and head - max(release.judged, served) >= (1 if is_stuck else self._settings.gate.every):
            if self._evaluator:
                await self._compare_on_tasks(self._evaluator, release, head)
            else:
                releases.begin_trial(self._store, head, f"it gets {self._settings.gate.share:.0%} of new episodes")
        elif is_stuck:
            reason = "the learner is as far ahead as `staleness` allows, and nothing was promoted"
            releases.pass_over(self._store, head, reason, abandon=True)
        if has_rested:
            await self._watch_served()

    def _decide(self, candidate: int, verdict: Verdict, reason: str, abandon: bool, behind: float = 0.0) -> None:
        """The one place where a verdict becomes a promotion."""
        if verdict.promote:
            releases.promote(self._store, candidate, "gate", reason, behind)
        else:
            releases.pass_over(self._store, candidate, reason, abandon)

    # On held-out tasks

    async def _compare_on_tasks(self, evaluator: Evaluator, before: Release, candidate: int) -> None:
        known = {version: await self._scores(evaluator, version) for version in before.promoted}
        best = self._best(before.promoted)
        new, old = await self._scores(evaluator, candidate), known[best]
        with self._store.transaction(durable=True):
            release = self._state.release
            if release.since != before.since:  # the user has acted meanwhile
                return
            release.judged, release.tries = candidate, release.tries + 1
            self._state.release = release
            if (shared := len(new.keys() & old.keys())) < 0.8 * len(evaluator.tasks):
                reason = (
                    f"only {shared} of {len(evaluator.tasks)} held-out tasks could be scored for it and version {best}"
                )
                return releases.pass_over(self._store, candidate, reason, abandon=False)
            verdict = comparison.on_tasks(new, old, self._settings.gate, release.tries, evaluator.failure_reward)
            reason = f"held-out reward {verdict.reward:.3f} on {len(old)} tasks, {verdict} against version {best}"
            reason += self._expense(evaluator, candidate, best)
            # Learning passes through dips, and no user meets this one, so only a deep one is thrown away.
            self._decide(candidate, verdict, reason, abandon=verdict.high < -self._settings.gate.margin)

    def _expense(self, evaluator: Evaluator, candidate: int, best: int) -> str:
        """For a version that adds to the prompt."""
        results = {entry["policy_version"]: entry for entry in evaluator.comparable_results()}
        if not (self._versions.recorded(candidate).prompt and results.keys() >= {best, candidate}):
            return ""
        return f". {added_expense(results[best], results[candidate])}".rstrip(". ")

    def _best(self, versions: list[int]) -> int:
        """Of those that have been measured. Without any, the latest."""
        known = self._evaluator.known_scores() if self._evaluator else {}
        measured = sorted(version for version in versions if known.get(version))
        best = measured[0] if measured else max(versions)
        for version in measured[1:]:
            if comparison.is_no_worse(known[version], known[best], known[best], self._settings.failure_reward):
                best = version
        return best

    async def _scores(self, evaluator: Evaluator, version: int, again: bool = False) -> Scores:
        if not again and len(known := evaluator.known_scores().get(version, {})) >= 0.9 * len(evaluator.tasks):
            return known
        step = (self._state.progress or Progress()).step if version else 0
        return await evaluator.measure(version, step)

    # On live episodes

    def _rewards(self, version: int, start: float, end: float, limit: int) -> list[float]:
        """Where few episodes have rewards this reads many, so the next look waits in proportion."""
        began = time.monotonic()
        found = live.outcomes(self._store, version, self._settings.reward_weights, start, end, limit)
        self._resting_until = max(self._resting_until, began) + 50 * (time.monotonic() - began)
        return found

    def _look_at_trial(self, release: Release, candidate: int, is_overtaken: bool) -> None:
        sides, since = (candidate, served := release.promoted[-1]), release.trial_since
        new, old = (self._rewards(each, since, math.inf, 4 * LOOKS[-1]) for each in sides)
        ours, theirs = (live.scored_and_ended(self._store, each, since) for each in sides)
        missing, gate = comparison.shortfall(ours, theirs), self._settings.gate
        by_complaints = len({*new, *old}) == 1 and live.has_only_complaints(self._store, since)
        compared = (ours[1], theirs[1]) if by_complaints else (len(new) + missing.rewards, len(old))
        looks = sum(min(compared) >= size for size in LOOKS)
        with self._store.transaction():
            if self._state.release != release:
                return
            if looks > release.looks:
                if by_complaints:
                    verdict = comparison.on_complaints(ours, theirs, gate, release.tries)
                else:
                    verdict = comparison.on_traffic(new, old, missing, gate, release.tries, release.behind)
                if verdict.promote or verdict.is_worse or looks == len(LOOKS):
                    what = "share without a complaint" if by_complaints else "live reward"
                    reason = f"{what} {verdict.reward:.3f} on {compared[0]} episodes, "
                    reason += f"{verdict} against version {served}"
                    return self._decide(candidate, verdict, reason, verdict.is_worse, verdict.behind)
                release.looks = looks
                self._state.release = release
            if is_overtaken and looks:
                releases.pass_over(self._store, candidate, "a later version is ready to be tried", abandon=False)

    async def _watch_served(self) -> None:
        """Compares its latest live rewards with the last that the version before it earned."""
        release = self._state.release
        served, fallback = release.promoted[-1], release.fallback
        if fallback is None or self._cleared_promotion == release.since:
            return
        new = self._rewards(served, release.since, math.inf, COLLAPSE_WINDOW)
        old = self._rewards(fallback, 0, release.since, COLLAPSE_WINDOW)
        if min(len(new), len(old)) < LOOKS[0]:
            return
        if intervals.of_difference(new, old, COLLAPSE_RISK, paired=False)[2] >= -self._settings.gate.collapse:
            return
        reason = f"live reward fell from {fmean(old):.3f} to {fmean(new):.3f} after version {served} was promoted"
        if self._evaluator and not await self._is_worse_on_tasks(self._evaluator, served, fallback):
            self._cleared_promotion = release.since
            return log.warning(f"The {reason}, but held-out reward holds, so it stays. Check the feedback.")
        with self._store.transaction():
            if self._state.release.since == release.since:
                releases.roll_back(self._store, fallback, "gate", reason)

    async def _is_worse_on_tasks(self, evaluator: Evaluator, served: int, fallback: int) -> bool:
        new, old = [await self._scores(evaluator, version, again=True) for version in (served, fallback)]
        if not old:
            raise RunError(f"Version {served} may have collapsed, but no held-out task can be scored just now.")
        verdict = comparison.on_tasks(new, old, self._settings.gate, 1, evaluator.failure_reward)
        return verdict.is_worse or (bool(verdict.lost) and not verdict.promote)
