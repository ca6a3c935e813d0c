"""Runs episodes to a verdict: scored, the policy's failure, or an outage that is tried again."""

import asyncio
import contextlib
import hashlib
import time
from collections.abc import Callable
from typing import Protocol

from lightning_rl import keys
from lightning_rl.concurrency import gather_all
from lightning_rl.config import Settings
from lightning_rl.records import Episode, Fault, Json, Phase, Reward, Skip, Status, Task
from lightning_rl.runner.agent import Agent, Outcome
from lightning_rl.runner.reward_worker import Unscorable
from lightning_rl.runner.scoring import Scorer
from lightning_rl.store import Store, StoreError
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
        self.reusable_since = 0.0
        self.running: dict[str, Episode] = {}
        self.on_finished: Callable[[Episode], None] = lambda _: None

    async def group(
        self, task: Task, group_id: str, phase: Phase, size: int, version: int | None = None
    ) -> list[Episode]:
        """Whole episodes of one task. Those that an earlier process finished are not run again.

        Each uses `version`, or else whichever is being served when it starts.
        """
        earlier = self._store.group(group_id)
        finished = {each.member: each for each in earlier if self._is_verdict(each)}

        async def member(place: int) -> Episode:
            if place in finished:
                episode = self._store.whole(finished[place], self._settings.reward_weights)
            else:
                for superseded in (each for each in earlier if each.member == place):
                    self._store.skip_episode(superseded.id, Skip.NO_REWARD if superseded.error else Skip.STALE)
                first = sum(each.member == place for each in earlier)
                for attempt in range(first, first + ATTEMPTS):
                    await asyncio.sleep(0.5 * (attempt - first))
                    blank = Episode(task_id=task.id, phase=phase, group_id=group_id, member=place, attempt=attempt)
                    episode = await self._attempt(task, blank, version)
                    if episode.status != Status.OUTAGE:
                        break
            self.on_finished(episode)
            return episode

        episodes = await gather_all([member(place) for place in range(size)])
        self._reward_failures(episodes)
        for episode in episodes:
            if episode.fault and episode.member not in finished:  # only now does it have its reward
                self.exporter.export(episode_span(episode))
        return episodes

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
        weights, agents = self._settings.reward_weights, {each.agent for episode in group for each in episode.rewards}
        scores = [episode.total(weights, agent) for episode in group if not episode.fault for agent in agents]
        lowest = min([0.0, *(score for score in scores if score is not None)])
        value = lowest if self._settings.failure_reward is None else self._settings.failure_reward
        with self._store.transaction():
            for episode in failures:
                episode.rewards = [Reward(value, FAILURE)]
                episode.reward = episode.total(weights)
                self._store.put_rewards(episode.id, episode.rewards)

    async def _attempt(self, task: Task, episode: Episode, version: int | None) -> Episode:
        async with self._slots, self._agent.workspace() as folders:
            await self._services.ready()
            key = keys.episode_key(episode.id)
            place = f"{self._settings.seed}/{episode.group_id}/{episode.member}"
            episode.seed = int.from_bytes(hashlib.sha256(place.encode()).digest()[:6])
            episode.policy_version = self._store.serving().version if version is None else version
            episode.key_hash, episode.started = keys.digest(key), time.time()
            self._store.add_episode(episode)
            self.running[episode.id] = episode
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
                    try:
                        episode.rewards = await self._scorer.score(
                            task, episode, folders[1], self._store.spans(episode.trace_id)
                        )
                    except Unscorable as error:
                        episode.error = without_keys(str(error))
                return self._finish(episode)
            except BaseException:
                with contextlib.suppress(StoreError):  # the next start does it, if the store cannot now
                    self._store.end_episode(episode.id, Status.INTERRUPTED)
                raise
            finally:
                del self.running[episode.id]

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
        if episode.fault == Fault.TOO_MANY_CALLS:
            fault, error = episode.fault, f"tried to make more than {self._settings.max_calls} calls"
        elif overflow:
            fault, error = Fault.CONTEXT_OVERFLOW, f"outgrew the model's context: {overflow.error}"
        elif outcome.exit_code and not fault and not self._scorer.scores_crashes:
            fault = Fault.CRASH if answered else Fault.NO_START
            error = f"{error}, after the engine refused a call: {refusal}" if refusal else error
        episode.fault, episode.error = fault, error if fault else None
        episode.status = Status.TIMED_OUT if fault == Fault.TIMEOUT else Status.FAILED if fault else Status.COMPLETED

    def _finish(self, episode: Episode) -> Episode:
        results = {name: getattr(episode, name) for name in ("fault", "error", "answer", "exit_code", "stderr")}
        with self._store.transaction():
            if self._store.end_episode(episode.id, episode.status, **results):
                self._store.put_rewards(episode.id, episode.rewards)
        episode = self._store.whole(self._store.episode(episode.id) or episode, self._settings.reward_weights)
        if not episode.fault:
            self.exporter.export(episode_span(episode))
        return episode
