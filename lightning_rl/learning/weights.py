"""The improver that trains weights: credit gives each call an advantage, and the learner takes a step on them."""

import copy
import time
from collections.abc import Awaitable, Callable
from typing import cast

from lightning_rl.config import PolicySettings
from lightning_rl.errors import RunError, suggest
from lightning_rl.learning.credit import Credit, Credited
from lightning_rl.learning.improver import Groups, Improvement
from lightning_rl.learning.learner.calls import LearnerCalls, StepFigures
from lightning_rl.learning.learner_process import LearnerProcess
from lightning_rl.learning.preflight import MISSING_IDS, Findings
from lightning_rl.records import Call, Episode, PolicyVersion, Skip
from lightning_rl.store import Store
from lightning_rl.store.history import ImproverFigures
from lightning_rl.store.state import Progress
from lightning_rl.system.logs import log, once


class WeightsImprover:
    """A policy-gradient step for each batch. A batch without signal changes nothing, and costs nothing."""

    def __init__(
        self,
        settings: PolicySettings,
        store: Store,
        credit: Credit,
        learner: LearnerProcess,
        vocabulary: int,
        engines: list[Findings],
    ) -> None:
        """`engines` is what preflight found out about each."""
        self._train_agents, self._store, self._credit = settings.train_agents, store, credit
        self._learner, self._vocabulary = learner, vocabulary
        self._gap_alarm = max((each.alarm for each in engines), default=0.1)
        self._tools_problem = next((each.tools_problem for each in engines if each.tools_problem), None)

    def check_episode(self, episode: Episode) -> None:
        """Raises at the first sign that the engine gives nothing exact to train on."""
        if any(call.skipped == Skip.NO_TOKEN_IDS for call in episode.calls):
            raise RunError(MISSING_IDS)
        if self._tools_problem and any(call.tools and call.skipped != Skip.HOSTED for call in episode.calls):
            raise RunError(self._tools_problem)

    async def go_on_from(self, version: PolicyVersion) -> None:
        await self._learner.hold(version)

    async def improve(self, groups: Groups, progress: Progress, more: Callable[[], Awaitable[Groups]]) -> Improvement:
        rounds, skips = 1, self._check_calls(groups)
        while True:  # for as long as a selection plugin asks for more
            state = copy.deepcopy(progress.plugins)
            credited = self._credit.assign(groups, state, progress.step, rounds)
            if not (credited.wants_more and (extra := await more())):
                break
            groups, rounds, skips = groups + extra, rounds + 1, skips | self._check_calls(extra)
        if credited.ignored_call_rewards:
            ignored = f"The credit method {self._credit.method.name!r} ignores rewards given to single calls."
            log.warning(f"{ignored} `discounted` uses them.", extra=once("call rewards"))
        figures = await self._train(credited)
        return Improvement(self._learner.version, groups, credited.advantages, credited.skips | skips, state, figures)

    async def _train(self, credited: Credited) -> ImproverFigures:
        began, held = time.monotonic(), self._learner.version.number
        measured: StepFigures = {"tokens_packed": 0, "logprob_gap": None, "drift": None}
        samples, totals = self._credit.samples(credited, held)
        if is_stale := not all(sample.fresh for sample in samples):
            # The gap needs calls from the learner's own weights. These are measured, and have no weight in the loss.
            recent = [] if any(sample.fresh for sample in samples) else self._store.latest_calls(held, 2)
            samples += [self._credit.sample(call, held) for call in recent if self._is_in_vocabulary(call)]
        if samples:
            number = self._store.state.latest_version + 1
            self._learner.version, measured = await self._learner.call(LearnerCalls.step, samples, totals, number)
        if is_stale and measured["logprob_gap"] is None and measured["drift"] is None:
            log.warning("Every call is under a grammar, so none is corrected for its staleness.", extra=once("grammar"))
        own = {
            "tokens_flat": sum(len(c.prompt_ids) + len(c.response_ids) for e in credited.episodes for c in e.calls),
            "tokens_sent": sum(len(sample.prompt_ids) + len(sample.response_ids) for sample in samples),
            "gap_alarm": self._gap_alarm,
            "learner_seconds": time.monotonic() - began,
        }
        return cast(ImproverFigures, {**measured, **own})

    def _is_in_vocabulary(self, call: Call) -> bool:
        ids = call.prompt_ids + call.response_ids
        return min(ids) >= 0 and max(ids) < self._vocabulary

    def _check_calls(self, groups: Groups) -> dict[int, Skip]:
        """Warns of learners that never called. Skips the calls with ids that the model lacks, and returns those."""
        calls = [call for group in groups for episode in group for call in episode.calls]
        seen = {call.agent for call in calls if call.agent}
        for name in set(self._train_agents) - seen:
            hint = suggest(name, seen) if seen else "No call names its agent: send the header x-lightning-agent."
            absent = f"--train-agents names {name!r}, but no such agent called in this batch."
            log.warning(f"{absent} {hint}", extra=once(f"agent {name}"))
        unknown = [call for call in calls if call.skipped is None and not self._is_in_vocabulary(call)]
        for call in unknown:
            call.skipped = Skip.OUT_OF_VOCABULARY
        return {call.id: Skip.OUT_OF_VOCABULARY for call in unknown}
