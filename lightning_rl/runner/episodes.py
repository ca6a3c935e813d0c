"""Runs episodes to a verdict: scored, the policy's failure, or an outage that is tried again."""

import asyncio
import contextlib
import hashlib
import secrets
import time
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from random import Random
from typing import Protocol

from msgspec.structs import replace

from lightning_rl import keys
from lightning_rl.concurrency import gather_all
from lightning_rl.config import Settings
from lightning_rl.records import Episode, Fault, Json, Phase, Reward, Skip, Status, Task
from lightning_rl.runner import branching
from lightning_rl.runner.agent import Agent, Outcome
from lightning_rl.runner.reward_worker import Unscorable
from lightning_rl.runner.scoring import Scorer, Verdicts
from lightning_rl.store import Store, StoreError
from lightning_rl.store.redaction import Redactor
from lightning_rl.text import message_text, without_keys
from lightning_rl.tracing.exporter import Exporter
from lightning_rl.tracing.spans import episode_span

ATTEMPTS = 3
FAILURE = "failure"
"""The name of the failure reward."""


class Services(Protocol):
    """What the runner needs from the processes around it."""

    async def control(self, method: str, path: str) -> Json:
        """Calls one of the gateway's routes for the trainer."""

    async def ready(self) -> None:
        """Waits until calls can be answered."""


class Runner:
    def __init__(self, settings: Settings, store: Store, agent: Agent, scorer: Scorer, services: Services) -> None:
        self._settings, self._store, self._services = settings, store, services
        self._agent, self._scorer = agent, scorer
        self._slots = asyncio.Semaphore(settings.concurrency)
        self.exporter = Exporter()
        self._redact = Redactor(settings)
        self._pins: dict[str, set[int]] = {}  # by group
        self.reusable_since = 0.0
        self.on_finished: Callable[[Episode], None] = lambda _: None
        self.warn: Callable[[str], None] = lambda _: None

    @property
    def versions(self) -> set[int]:
        """Those that groups under way have used, and may use again for branches."""
        return set().union(*self._pins.values())

    async def group(
        self,
        task: Task,
        group_id: str,
        phase: Phase,
        size: int,
        version: int | None = None,
        call_limit: int | None = None,
    ) -> list[Episode]:
        """Whole episodes of one task, then their branches. Each uses `version`, or else the one served as it starts."""
        with self._pinning(group_id):
            blank = partial(Episode, task_id=task.id, phase=phase, group_id=group_id, call_limit=call_limit)
            episodes = await gather_all(self._member(task, blank(member=place), version) for place in range(size))
            if phase == Phase.TRAIN:
                serving = self._store.serving()  # after a resume, an older root's version is no longer loaded
                roots = [each for each in episodes if each.policy_version in (serving.version, *serving.adapters)]
                chosen = branching.branches(roots, self._settings, Random(f"{self._settings.seed} {group_id}"))
                episodes += await gather_all(
                    self._member(task, replace(branch, member=place), branch.policy_version)
                    for place, branch in enumerate(chosen, size)
                )
                await self._rank([each for each in episodes if each.status == Status.COMPLETED and not each.error])
        self._reward_failures(episodes)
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
            episode = self._store.whole(finished[-1], self._settings.reward_weights)
        else:
            for superseded in earlier:
                self._store.skip_episode(superseded.id, Skip.NO_REWARD if superseded.error else Skip.STALE)
            for attempt in range(ATTEMPTS):
                await asyncio.sleep(0.5 * attempt)
                ids = {"id": secrets.token_hex(8), "trace_id": secrets.token_hex(16), "attempt": len(earlier) + attempt}
                episode = await self._attempt(task, replace(blank, **ids), version)
                if episode.status != Status.OUTAGE:
                    break
        self.on_finished(episode)
        return episode

    async def _rank(self, group: list[Episode]) -> None:
        try:
            rankings = await self._scorer.rank(group, Verdicts(self._store, group, self._redact)) if group else []
        except Unscorable as error:
            return self.warn(f"A group of task {group[0].task_id!r} could not be ranked: {error}")
        for episode in group:
            if rewards := [ranking[episode.id] for ranking in rankings if episode.id in ranking]:
                self._put_rewards(episode, rewards)
                episode.rewards = self._store.rewards(episode.id)
                episode.reward = episode.total(self._settings.reward_weights)

    def _put_rewards(self, episode: Episode, rewards: list[Reward]) -> None:
        """A judge is shown the agent's answer as it is, and may quote it."""
        self._store.put_rewards(episode.id, [replace(each, reason=self._redact(each.reason)) for each in rewards])

    def _is_verdict(self, episode: Episode) -> bool:
        """Whether the episode says something about the policy. Others may go better now that the user has acted."""
        failed = episode.status in (Status.FAILED, Status.TIMED_OUT)
        current = episode.started >= self.reusable_since
        return (
            current and bool(episode.turns) and (failed or (episode.status == Status.COMPLETED and not episode.error))
        )

    def _reward_failures(self, group: list[Episode]) -> None:
        """By default a failure never ranks above an episode that finished, even where scores are negative."""
        failures = [episode for episode in group if episode.fault not in (None, Fault.NO_START)]
        if not failures or not self._settings.reward:
            return
        unseen = [episode for episode in failures if not episode.rewards]
        weights, agents = self._settings.reward_weights, {each.agent for episode in group for each in episode.rewards}
        scores = [episode.total(weights, agent) for episode in group if not episode.fault for agent in agents]
        lowest = min([0.0, *(score for score in scores if score is not None)])
        value = lowest if self._settings.failure_reward is None else self._settings.failure_reward
        with self._store.transaction():
            for episode in failures:
                episode.rewards = [Reward(value, FAILURE)]
                episode.reward = episode.total(weights)
                self._store.put_rewards(episode.id, episode.rewards)
        for episode in unseen:  # only now does it have its reward
            self.exporter.export(episode_span(episode))

    async def _attempt(self, task: Task, episode: Episode, version: int | None) -> Episode:
        async with self._slots, self._agent.workspace() as folders:
            await self._services.ready()
            key = keys.episode_key(episode.id)
            place = f"{self._settings.seed}/{episode.group_id}/{episode.member}"
            episode.seed = int.from_bytes(hashlib.sha256(place.encode()).digest()[:6])
            episode.policy_version = self._store.serving().version if version is None else version
            episode.key_hash, episode.started = keys.digest(key), time.time()
            self._store.add_episode(episode)
            self._pins[episode.group_id].add(episode.policy_version)
            route = f"/control/episodes/{episode.id}"

            async def waited() -> float:
                return (await self._services.control("GET", f"{route}/waited"))["seconds"]

            try:
                outcome = await self._agent.run(task, episode, key, folders, waited)
                # If the gateway has died this raises, so what the agent did without it is never scored.
                recorded = (await self._services.control("POST", f"{route}/close"))["recorded"]
                episode = self._store.whole(self._store.episode(episode.id) or episode, {})
                self._judge(episode, outcome, recorded)
                episode.stderr = without_keys(outcome.stderr.replace(key, "[key]"))
                episode.answer = outcome.answer.replace(key, "[key]")
                if episode.status == Status.COMPLETED:
                    spans, cache = self._store.spans(episode.trace_id), Verdicts(self._store, [episode], self._redact)
                    try:
                        episode.rewards = await self._scorer.score(task, episode, folders[1], spans, cache)
                    except Unscorable as error:
                        episode.error = str(error)
                return self._finish(episode)
            except BaseException:
                with contextlib.suppress(StoreError):  # the next start does it, if the store cannot now
                    self._store.end_episode(episode.id, Status.INTERRUPTED)
                raise

    def _judge(self, episode: Episode, outcome: Outcome, recorded: bool) -> None:
        """Sets the episode's status, and says whose doing a failure was."""
        answered = [call for call in episode.calls if call.response is not None]
        # An error that the client's own retry got past did no harm.
        unmet = [
            call.error
            for call in episode.calls
            if call.skipped == Skip.ENGINE_ERROR
            and not any(later.index > call.index and later.messages == call.messages for later in answered)
        ]
        overflow = next((call for call in episode.calls if call.skipped == Skip.CONTEXT_OVERFLOW), None)
        refusal = next((call.error for call in episode.calls if call.skipped == Skip.REFUSED), None)
        episode.exit_code = outcome.exit_code
        if self._settings.answer == "last-reply":
            outcome.answer = message_text(answered[-1].response or {}) if answered else ""

        fault, error = outcome.fault, outcome.error
        if unmet or not recorded or outcome.exit_code is None:
            episode.status, episode.fault = Status.OUTAGE, None
            episode.error = (
                unmet[0] if unmet else "its keeper process was killed" if recorded else "the store could not be written"
            )
            return
        if episode.fault == Fault.TOO_MANY_CALLS and episode.call_limit and not fault:
            error = None  # cut off by the schedule, and scored as it stands
        elif episode.fault == Fault.TOO_MANY_CALLS:
            fault, error = episode.fault, f"tried to make more than {self._settings.max_calls} calls"
        elif overflow:
            fault, error = Fault.CONTEXT_OVERFLOW, f"outgrew the model's context: {overflow.error}"
        elif outcome.exit_code and not fault and not self._scorer.scores_crashes:
            fault = Fault.CRASH if answered else Fault.NO_START
            error = f"{error}, after the engine refused a call: {refusal}" if refusal else error
        episode.fault, episode.error = fault, error if fault else None
        episode.status = Status.TIMED_OUT if fault == Fault.TIMEOUT else Status.FAILED if fault else Status.COMPLETED

    def _finish(self, episode: Episode) -> Episode:
        results = {name: self._redact(getattr(episode, name)) for name in ("error", "answer", "stderr")}
        results |= {"fault": episode.fault, "exit_code": episode.exit_code}
        if parent := self._store.episode(episode.parent_id or ""):
            results["diverged"] = branching.diverged(episode, self._store.whole(parent, {}))
        with self._store.transaction():
            if self._store.end_episode(episode.id, episode.status, **results):
                self._put_rewards(episode, episode.rewards)
        episode = self._store.whole(self._store.episode(episode.id) or episode, self._settings.reward_weights)
        if episode.fault in (None, Fault.NO_START) or not self._settings.reward:
            self.exporter.export(episode_span(episode))
        return episode
