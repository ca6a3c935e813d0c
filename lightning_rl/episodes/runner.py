"""Runs episodes to a verdict: scored, the policy's failure, or an outage that is tried again."""

import asyncio
import contextlib
import hashlib
import json
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from operator import attrgetter
from random import Random

from msgspec.structs import replace

from lightning_rl.config import EpisodeSettings
from lightning_rl.episodes import branching, expected
from lightning_rl.episodes.environments import Environment
from lightning_rl.episodes.narration import NO_CALLS, CallerReport, what_happened
from lightning_rl.episodes.play import Played
from lightning_rl.episodes.reward_worker import Unscorable
from lightning_rl.episodes.scoring import FAILURE, RewardCache, RewardNames, Scorer
from lightning_rl.gateway.tracing.exporter import Exporter
from lightning_rl.gateway.tracing.spans import episode_span
from lightning_rl.records import Episode, Phase, Reward, Skip, Status, Task
from lightning_rl.store import Store, StoreError
from lightning_rl.store.redaction import Redactor
from lightning_rl.system.concurrency import gather_all
from lightning_rl.system.logs import log, once
from lightning_rl.system.machine import affordable
from lightning_rl.system.progress import ProgressBar

ATTEMPTS = 3


class Runner:
    """Runs groups of episodes in an environment, a limited number at once, and stores what became of each."""

    def __init__(
        self,
        settings: EpisodeSettings,
        store: Store,
        environment: Environment,
        scorer: Scorer,
        ready: Callable[[], Awaitable[None]],
        checks: Sequence[Callable[[Episode], None]] = (),
        reusable_since: float = 0.0,
    ) -> None:
        """`ready` waits until calls can be answered. `checks` see each finished episode, and may end the run.

        Stored episodes that began before `reusable_since` were scored under other conditions, and are run again.
        """
        self._settings, self._store, self._environment, self._scorer = settings, store, environment, scorer
        self._ready, self._checks, self._reusable_since = ready, checks, reusable_since
        self.concurrency = settings.concurrency if settings.runner.remote else affordable(settings.concurrency)
        self._slots = asyncio.Semaphore(self.concurrency)
        self._exporter, self._redact, self.reward_names = Exporter(), Redactor(settings), RewardNames(settings)
        self._callers = CallerReport()
        self._bar = ProgressBar("episodes")
        self._pins: dict[str, set[int]] = {}  # by group
        self._interrupted: list[str] = []
        self._has_negative_scores = self._has_unranked_failures = False

    def close(self) -> None:
        self._exporter.close()

    def versions_in_use(self) -> set[int]:
        """Those that groups under way have used, and may use again for branches."""
        return set().union(*self._pins.values())

    @contextlib.contextmanager
    def progress(self, description: str, episodes: int) -> Iterator[None]:
        """Shows a bar while so many episodes run, and afterwards any weight that their rewards had no use for."""
        with self._bar.shown(description, episodes):
            yield
        self.reward_names.warn_of_unused_weights()

    async def group(
        self,
        task: Task,
        group_id: str,
        phase: Phase,
        size: int,
        version: int | None = None,
        call_limit: int | None = None,
    ) -> list[Episode]:
        """Episodes of one task, then their branches. Each uses `version`, or else the one served as it starts."""
        with self._pinning(group_id):
            blank = partial(Episode, task_id=task.id, phase=phase, group_id=group_id, call_limit=call_limit)
            episodes = await gather_all(self._member(task, blank(member=place), version) for place in range(size))
            if phase == Phase.TRAIN:
                serving = self._store.state.serving  # after a resume, an older root's version is no longer loaded
                roots = [each for each in episodes if each.policy_version in (serving.version, *serving.adapters)]
                chosen = branching.branches(roots, self._settings, Random(f"{self._settings.seed} {group_id}"))
                episodes += await gather_all(
                    self._member(task, replace(branch, member=place), branch.policy_version)
                    for place, branch in enumerate(chosen, size)
                )
                await self._rank([each for each in episodes if each.status == Status.COMPLETED and not each.error])
        self._reward_failures(episodes)
        self.reward_names.note(episodes)
        return episodes

    async def alone(self, task: Task, blank: Episode, version: int | None = None) -> Episode:
        """One episode, without the rest of its group."""
        with self._pinning(blank.group_id):
            self._reward_failures([episode := await self._member(task, blank, version)])
            return episode

    @contextlib.contextmanager
    def _pinning(self, group_id: str) -> Iterator[None]:
        self._pins[group_id] = set()
        try:
            yield
        finally:
            del self._pins[group_id]

    async def _member(self, task: Task, blank: Episode, version: int | None) -> Episode:
        """One that an earlier process finished is not run again."""
        earlier = self._store.group(blank.group_id, blank.member)
        same = attrgetter("task_id", "call_limit", "parent_id", "branch_point")
        if finished := [each for each in earlier if self._is_verdict(each) and same(each) == same(blank)]:
            episode = self._store.with_details(finished[-1], self._settings.reward_weights)
        else:
            for superseded in earlier:
                self._store.skip_episode(superseded.id, Skip.NO_REWARD if superseded.error else Skip.STALE)
            for attempt in range(ATTEMPTS):
                await asyncio.sleep(0.5 * attempt)
                ids = {"id": secrets.token_hex(8), "trace_id": secrets.token_hex(16), "attempt": len(earlier) + attempt}
                episode = await self._attempt(task, replace(blank, **ids), version)
                if episode.status != Status.OUTAGE:
                    break
        self._note(episode)
        return episode

    def _note(self, episode: Episode) -> None:
        """Shows the first episode that goes wrong in each way. The rest are counted, and are in the store."""
        self._bar.advance()
        log.debug(f"Episode {episode.id}, task {episode.task_id}: {episode.status}, reward {episode.reward}")
        if episode.error:
            log.warning(what_happened(episode), extra=once(f"{episode.status} {episode.fault}"))
        elif not episode.calls:
            log.warning(f"An episode made no model call. {NO_CALLS}", extra=once("no calls"))
        self._callers.report(episode)
        for check in self._checks:
            check(episode)

    async def _rank(self, group: list[Episode]) -> None:
        try:
            rankings = await self._scorer.rank(group, RewardCache(self._store, group, self._redact)) if group else []
        except Unscorable as error:
            return log.warning(f"A group of task {group[0].task_id!r} could not be ranked: {error}", extra=once("rank"))
        if any(rankings) and self._settings.guides:
            ranks = "The reward ranks each group, so its best episode counts as a success, and it is not guided."
            log.warning(f"{ranks} For guidance, use a reward that scores each episode by itself.", extra=once(ranks))
        for episode in group:
            if rewards := [ranking[episode.id] for ranking in rankings if episode.id in ranking]:
                self._put_rewards(episode, rewards)
                episode.rewards = self._store.rewards(episode.id)
                episode.reward = episode.score(self._settings.reward_weights)

    def _put_rewards(self, episode: Episode, rewards: list[Reward]) -> None:
        self._store.put_rewards(episode.id, map(self._redact.reward, rewards))

    def _is_verdict(self, episode: Episode) -> bool:
        """Whether the episode says something about the policy. Others may go better now that the user has acted."""
        if episode.started < self._reusable_since or not episode.turns:
            return False
        is_scored = episode.status == Status.COMPLETED and not episode.error
        return is_scored or episode.status in (Status.FAILED, Status.TIMED_OUT)

    def _warn_if_failing_pays(self, group: list[Episode]) -> None:
        """A failure is ranked within its group only. In a mean over groups its 0 would beat negative scores."""
        self._has_negative_scores |= any((each.reward or 0) < 0 and not each.fault for each in group)
        self._has_unranked_failures |= all(each.has_failed for each in group)
        if self._has_negative_scores and self._has_unranked_failures and self._settings.failure_reward is None:
            message = "Some scores are below the 0 that a failed episode gets, so failures raise the mean reward."
            log.warning(f"{message} Set failure_reward to the lowest score that is possible.", extra=once(message))

    def fail_answers_that_hung(self, groups: list[list[Episode]], were_others_scored: bool = False) -> None:
        """An answer that makes the reward hang is a failure. If all of a batch do, the reward is to blame."""
        if not (were_others_scored or any(each.rewards and not each.fault for group in groups for each in group)):
            return
        for group in groups:
            for episode in (hung := [each for each in group if each.has_hung_reward]):
                episode.status, episode.error = Status.FAILED, f"left an answer on which {episode.error}"
                self._store.update_episode(episode.id, status=episode.status, error=episode.error)
            if hung:
                self._reward_failures(group)

    def _reward_failures(self, group: list[Episode]) -> None:
        """By default a failure never ranks above an episode that finished, even where scores are negative."""
        self._warn_if_failing_pays(group)
        failures = [episode for episode in group if episode.has_failed]
        if not failures or not self._scorer.gives_rewards:
            return
        unseen = [episode for episode in failures if not episode.rewards]
        weights, agents = self._settings.reward_weights, {each.agent for episode in group for each in episode.rewards}
        finished = [episode for episode in group if not episode.fault]
        scores = [each.reward for each in finished]
        scores += [each.total(weights, agent) for each in finished for agent in agents]
        lowest = min([0.0, *(score for score in scores if score is not None)])
        value = lowest if self._settings.failure_reward is None else self._settings.failure_reward
        with self._store.transaction():
            for episode in failures:
                episode.rewards = [Reward(value, FAILURE)]
                episode.reward = episode.score(weights)
                self._store.put_rewards(episode.id, episode.rewards)
        for episode in unseen:  # only now does it have its reward
            self._exporter.export(episode_span(episode))

    async def _attempt(self, task: Task, episode: Episode, version: int | None) -> Episode:
        async with self._slots:
            await self._ready()
            place = f"{self._settings.seed}/{episode.group_id}/{episode.member}"
            episode.seed, episode.started = int.from_bytes(hashlib.sha256(place.encode()).digest()[:6]), time.time()
            episode.policy_version = self._store.state.serving.version if version is None else version
            self._pins[episode.group_id].add(episode.policy_version)
            try:
                async with self._environment.play(task, episode) as played:
                    if played.result.status == Status.COMPLETED and not played.result.error:
                        await self._score(task, played)
                    return self._finish(task, played.episode)
            except BaseException:
                self._interrupted.append(episode.id)
                raise
            finally:
                self._end_interrupted()

    def _end_interrupted(self) -> None:
        """If the store cannot now, it is done after the next episode, or at the next start."""
        with contextlib.suppress(StoreError):
            while self._interrupted:
                self._store.end_episode(self._interrupted[-1], Status.INTERRUPTED)
                self._interrupted.pop()

    async def _score(self, task: Task, played: Played) -> None:
        episode = played.episode
        spans, cache = self._store.spans(episode.trace_id), RewardCache(self._store, [episode], self._redact)
        try:
            episode.rewards = await self._scorer.score(
                task, episode, played.workdir, spans, cache, played.result.rewards, played.result.verified
            )
        except Unscorable as error:
            episode.error, episode.fault = str(error), error.fault

    def _finish(self, task: Task, episode: Episode) -> Episode:
        results = {name: self._redact(getattr(episode, name)) for name in ("error", "answer", "stderr")}
        results |= {"fault": episode.fault, "exit_code": episode.exit_code}
        results["expected"] = self._redact(expected.expected_text(task, self._settings))[: expected.MAX_CHARACTERS]
        results["weights"] = json.dumps(self._settings.reward_weights)
        if episode.parent_id and (parent := self._store.episode(episode.parent_id)):
            results["diverged"] = branching.diverged(episode, self._store.with_details(parent, {}))
        with self._store.transaction():
            if self._store.end_episode(episode.id, episode.status, **results):
                self._put_rewards(episode, episode.rewards)
        episode = self._store.reread(episode, self._settings.reward_weights)
        if not episode.has_failed or not self._scorer.gives_rewards:
            self._exporter.export(episode_span(episode))
        return episode
