"""The source of `serve --learn`: the episodes of agents that run elsewhere, as their rewards come."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable

from lightning_rl.config import LiveLearningSettings
from lightning_rl.episodes.judging import judge_episodes
from lightning_rl.episodes.scoring import RewardNames, Scorer
from lightning_rl.errors import RunError
from lightning_rl.gateway.requests import is_fair_draw
from lightning_rl.learning.improver import Groups
from lightning_rl.loop.figures import prompt_changes
from lightning_rl.records import Episode, Skip
from lightning_rl.store import Store, live
from lightning_rl.store.history import Step
from lightning_rl.system.logs import duration, figure, log, once
from lightning_rl.versions.catalogue import Versions

MOST_TRIES = 3
"""A batch on which the step has failed this often is given up."""
MOST_DROPPED = 50
"""So many unusable episodes in a row are a finding."""
MOST_FOR_A_PROMPT = 1000
"""Episodes in a step that changes no weights. It takes all that wait, since the gate's look at it is what costs."""


class LiveSource:
    """Batches of ended, rewarded episodes from the store. Those that a judge is to score, it has scored first."""

    is_exhausted = False

    def __init__(
        self,
        settings: LiveLearningSettings,
        store: Store,
        versions: Versions,
        judge: Scorer,
        reward_names: RewardNames,
        diagnose: Callable[[], None],
    ) -> None:
        """`diagnose` is called when so many episodes are unusable that no step may come to show it."""
        self._settings, self._store, self._versions = settings, store, versions
        self._judge, self._diagnose, self._reward_names = judge, diagnose, reward_names
        self._failed_steps = 0
        self._dropped = Counter(store.state.dropping)  # since the last usable episode, by reason
        self._waiting: set[str] = set()  # found usable since the last step; each is looked at again until the next

    async def next_batch(self, version: int) -> Groups:
        await self._judge_episodes()
        release, dropped_before = self._store.state.release, self._dropped.total()
        is_in_reach = self._versions.distance(version, release.promoted[-1]) <= self._settings.staleness
        may_learn = self._settings.improves_weights or self._settings.prompt.live_examples  # or they go on waiting
        groups = self._batch(version) if release.head == version and is_in_reach and may_learn else []
        if dropped_before < MOST_DROPPED <= self._dropped.total():
            self._diagnose()
        await asyncio.sleep(0 if groups else 0.5)
        return groups

    async def extend_batch(self, version: int) -> Groups:
        return []

    def commit(self, step: int, groups: Groups) -> None:
        store = self._store
        store.state.learnt_live |= bool(groups)
        for episode in (episode for group in groups for episode in group):
            if store.episode(episode.id) and not live.is_unchanged(store, episode):  # a call came during the step
                live.skip_later_calls(store, episode)
                store.put_rewards(episode.id, [each for each in episode.rewards if each.judge is not None])
            if late := [each for each in store.rewards(episode.id) if each.correction and each not in episode.rewards]:
                store.put_rewards(episode.id, late)  # it came during the step, so the episode is due again

    def note_step(self, record: Step, groups: Groups) -> None:
        self._failed_steps = 0
        self._waiting.clear()
        log.info(
            f"Step {record['step']}: reward {figure(record['reward'])} on {record['episodes']} live episodes, "
            f"version {record['policy_version']}{prompt_changes(record)}, {duration(record['seconds'])}"
        )
        self._reward_names.note(episode for group in groups for episode in group)
        if not self._settings.eval_tasks:  # or the gate's runner does, once it has seen their rewards too
            self._reward_names.warn_of_unused_weights()

    def note_failure(self, groups: Groups) -> None:
        self._failed_steps = (self._failed_steps + 1) % MOST_TRIES
        if not self._failed_steps:
            for episode in (episode for group in groups for episode in group):
                self._store.skip_episode(episode.id, Skip.LEARNER_FAILED)

    async def _judge_episodes(self) -> None:
        store = self._store
        # More than a batch, so that one which the judge cannot score is tried beside some that it can.
        limit = 4 * self._settings.live.batch_episodes
        pending = live.awaiting_step(store, limit, time.time(), judged=False) if self._judge.plugins else []
        if not pending:
            return
        failures = await judge_episodes(store, self._judge, pending, self._settings)
        if len(failures) == len(pending):  # the judge is at fault and not these episodes, so they wait
            raise RunError(f"The judge scored no episode: {failures[0][1]}")
        for episode, error in failures:  # its other rewards alone would count as a verdict of 0
            log.warning(f"Episode {episode.id} could not be judged: {error}", extra=once("judge"))
            with store.transaction():
                if live.is_unchanged(self._store, episode):
                    store.update_episode(episode.id, error=error, due=None)
                    store.skip_episode(episode.id, Skip.NO_REWARD)

    def _batch(self, version: int) -> Groups:
        size, settled = self._settings.live.batch_episodes, time.time() - self._settings.live.settle_seconds
        usable: dict[str, Episode] = {}
        most = size if self._settings.improves_weights else max(size, MOST_FOR_A_PROMPT)
        for _ in range(20):  # a long queue of useless episodes is cleared over several turns of the loop
            queued = live.awaiting_step(self._store, most, settled, judged=True if self._judge.plugins else None)
            if len(queued) < size:
                break
            weights = self._settings.reward_weights
            read = [self._store.with_details(each, weights) for each in queued if each.id not in usable]
            with self._store.transaction():  # what has changed since it was read is read again in the next round
                for episode in read:
                    if self._has_changed(episode):
                        continue
                    episode.reward = episode.score(weights, with_calls=True)
                    if not episode.rewards:  # a later reward puts it back
                        self._store.update_episode(episode.id, due=None)
                    elif self._is_usable(episode, version):
                        usable[episode.id] = episode
            if all(episode.id in usable for episode in queued):
                return _grouped([usable[episode.id] for episode in queued])
        return []

    def _has_changed(self, episode: Episode) -> bool:
        """Since it was read."""
        return not live.is_unchanged(self._store, episode) or self._store.rewards(episode.id) != episode.rewards

    def _is_usable(self, episode: Episode, version: int) -> bool:
        """Skips the calls that cannot teach, and takes an episode without others off the queue."""
        if episode.trained_step is not None:  # it is back for a late correction alone
            for call in episode.calls:
                call.skipped = call.skipped or Skip.REOPENED
            return True
        if not self._settings.improves_weights:
            return True
        for call in (call for call in episode.calls if call.skipped is None):
            if not is_fair_draw(call.sampling):
                call.skipped = Skip.NOT_SAMPLED
            elif self._versions.distance(call.policy_version or 0, version) > self._settings.staleness:
                call.skipped = Skip.STALE
            if call.skipped:
                self._store.skip_calls([call.id], Skip(call.skipped))
        has_other_use = self._settings.improves_prompt or any(each.correction for each in episode.rewards)
        if not (usable := has_other_use or any(call.skipped is None for call in episode.calls)):
            self._store.update_episode(episode.id, due=None)
            self._dropped.update(str(call.skipped) for call in episode.calls[:1])
        elif episode.id in self._waiting:  # it is no news that learning goes on
            return True
        if self._dropped.total() >= MOST_DROPPED:
            self._store.state.dropping = None if usable else self._dropped
        if usable:
            self._dropped.clear()
            self._waiting.add(episode.id)
        return usable


def _grouped(episodes: list[Episode]) -> Groups:
    """Episodes of one task are a group, and all the lone ones are one more, so that its mean is their baseline."""
    by_task = defaultdict(list)
    for episode in episodes:
        by_task[episode.group_id].append(episode)
    lone = [group[0] for group in by_task.values() if len(group) == 1]
    return [group for group in by_task.values() if len(group) > 1] + ([lone] if lone else [])
