"""The source of imported logs. It stands before a run's other source, and gives all that awaits as one batch."""

import asyncio
from collections import defaultdict

from lightning_rl.config import LiveLearningSettings
from lightning_rl.episodes.judging import judge_episodes
from lightning_rl.episodes.scoring import Scorer
from lightning_rl.learning.improver import Groups
from lightning_rl.loop.figures import prompt_changes
from lightning_rl.loop.source import Source
from lightning_rl.records import Episode
from lightning_rl.store import Store, live
from lightning_rl.store.history import Step
from lightning_rl.system.logs import duration, figure, log

MOST_EPISODES = 100_000
"""In one step."""


class LogSource:
    """Each imported episode is used once. One without a score waits until it has one."""

    def __init__(self, settings: LiveLearningSettings, store: Store, judge: Scorer, other: Source | None) -> None:
        self._settings, self._store, self._judge, self._other = settings, store, judge, other
        self._tried: set[str] = set()  # by the judge, in this process
        self._was_logs = False  # the latest batch

    @property
    def is_exhausted(self) -> bool:
        if self._other:
            return self._other.is_exhausted
        return not (live.scored_imports(self._store, 1) or self._unjudged())

    def _unjudged(self) -> list[Episode]:
        unjudged = live.unjudged_imports(self._store) if self._judge.plugins else []
        return [each for each in unjudged if each.id not in self._tried]

    async def next_batch(self, version: int) -> Groups:
        if unjudged := self._unjudged():
            log.info(f"The judge is scoring {len(unjudged):,} imported episodes.")
            self._tried |= {each.id for each in unjudged}
            if failures := await judge_episodes(self._store, self._judge, unjudged, self._settings):
                log.warning(f"{len(failures):,} of them could not be judged. The first: {failures[0][1]}")
        by_task, weights = defaultdict(list), self._settings.reward_weights
        for place, listed in enumerate(live.scored_imports(self._store, MOST_EPISODES)):
            episode = self._store.with_details(listed, weights)
            episode.reward = episode.score(weights, with_calls=True)
            by_task[episode.group_id].append(episode)
            if not place % 100:
                await asyncio.sleep(0)
        self._was_logs = bool(by_task)
        if self._was_logs or not self._other:
            return list(by_task.values())
        return await self._other.next_batch(version)

    async def extend_batch(self, version: int) -> Groups:
        return [] if self._was_logs or not self._other else await self._other.extend_batch(version)

    def commit(self, step: int, groups: Groups) -> None:
        if self._other:
            self._other.commit(step, [] if self._was_logs else groups)

    def note_step(self, record: Step, groups: Groups) -> None:
        if self._was_logs:
            log.info(
                f"Step {record['step']}: reward {figure(record['reward'])} on {record['episodes']:,} imported episodes"
                f"{prompt_changes(record)}, {duration(record['seconds'])}"
            )
        elif self._other:
            self._other.note_step(record, groups)

    def note_failure(self, groups: Groups) -> None:
        if self._other and not self._was_logs:
            self._other.note_failure(groups)
