"""Learning from the episodes of `serve`, as their rewards come. Whatever fails here, the gateway goes on serving."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NoReturn

from msgspec.structs import replace

from lightning_rl.commands import run
from lightning_rl.episodes.reward_worker import Unscorable
from lightning_rl.episodes.scoring import Scorer, Verdicts
from lightning_rl.errors import InputError, RunError
from lightning_rl.gateway.requests import is_fair_draw
from lightning_rl.learning.learner.calls import LearnerCalls
from lightning_rl.loop.steps import Groups, Steps
from lightning_rl.records import Episode, Skip, Task
from lightning_rl.store import StoreError, directory, live
from lightning_rl.system.concurrency import gather_all
from lightning_rl.system.report import duration, score
from lightning_rl.versions.gate import Gate

TRIES = 3
"""A batch on which the step has failed this often is given up."""
DROPS = 50
"""So many unusable episodes in a row are a finding."""


class Daemon:
    def __init__(self, current: run.Run, steps: Steps, gate: Gate, judge: Scorer) -> None:
        self._run, self._steps, self._gate, self._judge = current, steps, gate, judge
        self._settings, self._store, self._report = current.settings, current.store, current.report
        self._failures = self._deaths = 0
        self._dropped: Counter[str] = Counter(self._store.get("dropping"))  # since the last usable episode, by reason
        self._waiting: set[str] = set()  # found usable since the last step; each is looked at again until the next

    async def learn(self) -> NoReturn:
        while True:
            try:
                await self._align_learner()
                await self._gate.consider(stuck=self._stuck())  # before the judge, which may fail
                await self._judge_episodes()
                if stepped := await self._step():
                    await self._tidy()
                self._failures = 0
                await asyncio.sleep(0 if stepped else 0.5)
            except run.CostReached:
                raise
            except Exception as error:
                await self._recover(error)

    async def _recover(self, error: Exception) -> None:
        cause = str(error) if isinstance(error, RunError | InputError) else f"{type(error).__name__}: {error}"
        wait, self._failures = min(300, 2**self._failures), self._failures + 1
        cause = cause.replace(" The same command resumes the run.", "")
        self._report.warn(f"Learning failed, and is tried again in {duration(wait)}. Serving goes on. {cause}")
        with suppress(StoreError):
            self._store.put("learning_failures", self._store.get("learning_failures", 0) + 1)
        await asyncio.sleep(wait)

    async def _align_learner(self) -> None:
        """Has a living learner hold the version that learning goes on from."""
        steps, head = self._steps, self._store.state.release.head
        dead = steps.learner.process.exit.done()
        if dead and not self._failures:
            raise steps.learner.failure()
        if dead or head != steps.version.number:
            version = directory.chosen_version(self._store, self._run.dir, head)
            if dead:
                steps.learner, _ = await self._run.learner(version)
            else:
                await steps.learner.call(self._settings.learner.timeout, LearnerCalls.restore, version=version)
            steps.version = version

    def _stuck(self) -> bool:
        return self._steps.distance(self._store.state.release.promoted[-1]) > self._settings.staleness

    async def _judge_episodes(self) -> None:
        async def work(remaining: Iterator[Episode]) -> None:
            for episode in (self._store.with_details(each, {}) for each in remaining):
                try:
                    cache = Verdicts(self._store, [episode])
                    rewards = await self._judge.score(Task(episode.task_id, {}), episode, None, [], cache)
                except Unscorable as error:
                    failed[episode.id] = str(error)
                    continue
                with self._store.transaction():
                    if self._store.episode(episode.id):  # unless it was deleted meanwhile
                        self._store.put_rewards(episode.id, [replace(each, judge=each.judge or "") for each in rewards])

        failed: dict[str, str] = {}
        # More than a batch, so that one which the judge cannot score is tried beside some that it can.
        limit = 4 * self._settings.live.batch_episodes
        pending = live.awaiting_step(self._store, limit, time.time(), judged=False) if self._judge.plugins else []
        remaining = iter(pending)
        await gather_all(work(remaining) for _ in range(min(len(pending), self._settings.concurrency)))
        if pending and len(failed) == len(pending):  # the judge is at fault and not these episodes, so they wait
            raise RunError(f"The judge scored no episode: {failed[pending[0].id]}")
        for episode_id, error in failed.items():  # its other rewards alone would count as a verdict of 0
            self._report.warn(f"Episode {episode_id} could not be judged: {error}", once="judge")
            with self._store.transaction():
                self._store.update_episode(episode_id, error=error, due=None)
                self._store.skip_episode(episode_id, Skip.NO_REWARD)

    def _usable(self, episode: Episode) -> bool:
        """Skips the calls that cannot teach, and takes an episode without others off the queue."""
        for call in (call for call in episode.calls if call.skipped is None):
            if not is_fair_draw(call.sampling):
                call.skipped = Skip.NOT_SAMPLED
            elif self._steps.distance(call.policy_version or 0) > self._settings.staleness:
                call.skipped = Skip.STALE
            if call.skipped:
                self._store.skip_calls([call.id], Skip(call.skipped))
        if not (usable := any(call.skipped is None for call in episode.calls)):
            self._store.update_episode(episode.id, due=None)
            self._dropped.update(str(call.skipped) for call in episode.calls[:1])
        elif episode.id in self._waiting:  # it is no news that learning goes on
            return True
        if self._dropped.total() >= DROPS:
            self._store.put("dropping", None if usable else self._dropped)
        if usable:
            self._dropped.clear()
            self._waiting.add(episode.id)
        return usable

    def _batch(self) -> Groups | None:
        """Episodes of one task are a group, and all the lone ones are one more, so that its mean is their baseline."""
        size, settled = self._settings.live.batch_episodes, time.time() - self._settings.live.settle_seconds
        wholes: dict[str, Episode] = {}
        for _ in range(20):  # a long queue of useless episodes is cleared over several turns of the loop
            due = live.awaiting_step(self._store, size, settled, judged=True if self._judge.plugins else None)
            if len(due) < size:
                return None
            with self._store.transaction():
                for episode in (
                    self._store.with_details(e, self._settings.reward_weights) for e in due if e.id not in wholes
                ):
                    if not episode.rewards:  # a later reward puts it back
                        self._store.update_episode(episode.id, due=None)
                    elif self._usable(episode):
                        wholes[episode.id] = episode
            if all(episode.id in wholes for episode in due):
                by_task = defaultdict(list)
                for episode in due:
                    by_task[episode.group_id].append(wholes[episode.id])
                lone = [group[0] for group in by_task.values() if len(group) == 1]
                return [group for group in by_task.values() if len(group) > 1] + ([lone] if lone else [])
        return None

    async def _step(self) -> bool:
        steps, began = self._steps, time.monotonic()
        release, dropped = self._store.state.release, self._dropped.total()
        if self._stuck() and release.candidate is not None:
            waiting = f"Learning waits for enough rewards to judge version {release.candidate}. See --staleness."
            self._report.warn(waiting, once=waiting)
        if release.head != steps.version.number or self._stuck():
            return False
        batch = self._batch()
        if dropped < DROPS <= self._dropped.total():
            steps.diagnose()
        if not batch:
            return False

        async def gather() -> Groups:
            return batch

        episodes = [episode for group in batch for episode in group]
        try:
            groups, credited, state = await steps.credit(gather, rounds=False)
            for episode in episodes:  # for the record, feedback on single replies counts too
                weights = self._settings.reward_weights
                episode.reward = sum(each.value * weights.get(each.name, 1) for each in episode.rewards)
            version, record = await steps.learn(groups, credited, began)
            steps.commit(groups, credited, state, version, record)
        except Exception:
            self._deaths += 1
            if self._deaths == TRIES:
                self._deaths = 0
                for episode in episodes:
                    self._store.skip_episode(episode.id, Skip.LEARNER_FAILED)
            await steps.learner.process.stop()  # it may be half way through the step
            raise
        self._deaths = 0
        self._waiting.clear()
        self._report.say(
            f"Step {record['step']}: reward {score(record['reward'])} on {len(episodes)} live episodes, "
            f"version {version.number}, {duration(record['seconds'])}"
        )
        steps.tell("train", record)
        steps.checks.step(record, credited, episodes)
        return True

    async def _tidy(self) -> None:
        self._gate.forget_old_promotions()
        release = self._store.state.release
        await self._steps.prune({*release.promoted, release.head or 0, release.candidate or 0})
