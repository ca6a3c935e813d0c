"""The improver that trains weights: credit gives each call an advantage, and the learner takes a step on them."""

import copy
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import cast

from msgspec.structs import replace

from lightning_rl.config import PolicySettings
from lightning_rl.errors import RunError, suggest
from lightning_rl.gateway.additions import Retriever
from lightning_rl.gateway.requests import why_unreadable
from lightning_rl.ids import NO_IDS, Ids, shared_prompt
from lightning_rl.images import images_in
from lightning_rl.learning.checkpoint_clock import CheckpointClock
from lightning_rl.learning.corrections import corrected_calls
from lightning_rl.learning.credit import Credit, Credited
from lightning_rl.learning.demonstrations import example_of
from lightning_rl.learning.improver import Groups, Improvement, made_from, own_attempts
from lightning_rl.learning.learner.calls import Description, LearnerCalls, Pace, StepFigures
from lightning_rl.learning.learner_process import LearnerProcess
from lightning_rl.learning.preflight import MISSING_IDS, Findings
from lightning_rl.records import SHARED_ROLE, Call, Episode, PolicyVersion, Sample, Skip
from lightning_rl.store import Store
from lightning_rl.store.history import ImproverFigures
from lightning_rl.store.state import Progress
from lightning_rl.system.logs import log, once


class WeightsImprover:
    """A policy-gradient step on a batch's own attempts, and imitation of its guided episodes and its corrections.

    A batch with neither signal nor guidance changes nothing, and costs nothing.
    """

    def __init__(
        self,
        settings: PolicySettings,
        store: Store,
        credit: Credit,
        learner: LearnerProcess,
        description: Description,
        engines: list[Findings],
        decay_steps: int | None = None,
        distils: bool = False,
        retriever: Retriever | None = None,
        checkpoints: CheckpointClock | None = None,
    ) -> None:
        """`engines` is what preflight found out about each. Over `decay_steps`, the rate falls in a line to 0."""
        self._store, self._credit, self._retriever, self._head = store, credit, retriever, learner.version
        self._named_agents = {"--train-agents": settings.train_agents, "--ignore-agents": settings.ignore_agents}
        self._learner, self._vocabulary, self._decay_steps = learner, description["vocabulary"], decay_steps
        self._context = settings.max_context or description["context"] or math.inf
        self._role, self._distillation_weight = settings.role, settings.learner.distill if distils else 0.0
        self._checkpoints = checkpoints
        self._variables = settings.chat_template_kwargs
        self._gap_alarm = max((each.alarm for each in engines), default=0.1)
        self._tools_problem = next((each.tools_problem for each in engines if each.tools_problem), None)
        self._images_problem = next((each.images_problem for each in engines if each.images_problem), None)

    def check_episode(self, episode: Episode) -> None:
        """Raises at the first sign that the engine gives nothing exact to train on."""
        if any(call.skipped == Skip.NO_TOKEN_IDS for call in episode.calls):
            raise RunError(MISSING_IDS)
        if self._tools_problem and any(call.tools and call.skipped != Skip.HOSTED for call in episode.calls):
            raise RunError(self._tools_problem)
        if self._images_problem and any(
            call.skipped in (None, Skip.REFUSED) and images_in(call.messages) for call in episode.calls
        ):
            raise RunError(self._images_problem)

    async def go_on_from(self, version: PolicyVersion) -> None:
        self._head = version
        await self._learner.hold(version)

    async def improve(self, groups: Groups, progress: Progress, more: Callable[[], Awaitable[Groups]]) -> Improvement:
        rounds, skips = 1, await self._check_calls(groups)
        while True:  # for as long as a selection plugin asks for more
            state = copy.deepcopy(progress.plugins)
            credited = self._credit.assign(own_attempts(groups), state, progress.step, rounds)
            if not (credited.wants_more and (extra := await more())):
                break
            groups, rounds, skips = groups + extra, rounds + 1, skips | await self._check_calls(extra)
        if credited.ignored_call_rewards:
            ignored = f"The credit method {self._credit.method.name!r} ignores rewards given to single calls."
            log.warning(f"{ignored} `discounted` uses them.", extra=once("call rewards"))
        guided = [episode for group in groups for episode in group if episode.guide]
        pace = Pace(1 - progress.step / self._decay_steps if self._decay_steps else 1.0, progress.imitation_pace)
        shown, before = await self._to_imitate(guided + await self._corrected(groups)), self._learner.version
        figures = await self._train(credited, guided, list(shown.values()), pace)
        if self._checkpoints:
            await self._checkpoints.after(progress.step + 1)
        await self._learner.note_longest_call()
        trained = [call for episode in credited.episodes for call in episode.calls if call.id in credited.advantages]
        skips |= self._too_long({call.id: call for call in trained} | shown)
        advantages = {call_id: value for call_id, value in credited.advantages.items() if call_id not in skips}
        version = self._head if self._learner.version is before else made_from(self._head, self._learner.version)
        return Improvement(version, groups, advantages, credited.skips | skips, state, figures)

    async def _corrected(self, groups: Groups) -> list[Episode]:
        """With only their corrected calls. A group's equal corrections of one prompt count once."""
        episodes, seen = [], set[str]()
        for episode in (episode for group in own_attempts(groups) for episode in group):
            calls = {
                repr([call.messages, call.response]): call
                for call in corrected_calls(episode)
                if self._role(call.agent) and not why_unreadable(call.messages)
            }
            episodes.append(replace(episode, calls=[call for key, call in calls.items() if key not in seen]))
            seen |= calls.keys()
        unusable = await self._unusable_images(call for episode in episodes for call in episode.calls)
        episodes = [replace(each, calls=[call for call in each.calls if call.id not in unusable]) for each in episodes]
        return [episode for episode in episodes if episode.calls]

    async def _as_prompted(self, episode: Episode, call: Call) -> Call:
        """With the additions that its episode would be given now, which are what the next weights will meet."""
        if not (self._retriever and self._retriever.adds_anything(self._head.number)):
            return call
        first = next(each for each in episode.calls if each.agent == call.agent)
        shown = await self._retriever.choose(self._head.number, episode, first)
        return replace(call, messages=self._retriever.insertion(shown).into_chat(call.messages))

    async def _to_imitate(self, episodes: list[Episode]) -> dict[int, Sample]:
        """Guidance and a prompt without its hint are encoded by the run's template. What was sampled keeps its ids."""
        calls = [
            (place, call)
            for place, episode in enumerate(episodes)
            for call in episode.calls
            if not (call.skipped or call.choice or call.finish_reason == "length")
        ]
        prompted = [await self._as_prompted(episodes[place], call) for place, call in calls if call.guided]
        examples = ((example_of(call), call.sampling.get("chat_template_kwargs", self._variables)) for call in prompted)
        encoded, samples = iter(await self._learner.encode(examples)), {}
        for place, call in calls:
            ids = next(encoded) if call.guided else call
            sample = Sample(
                prompt_ids=shared_prompt(ids),
                response_ids=call.response_ids or ids.response_ids,
                episode=place,
                role=self._role(call.agent) or SHARED_ROLE,
                images=images_in(call.messages),
            )
            if sample.length > self._context:
                self._store.skip_calls([call.id], Skip.CONTEXT_OVERFLOW)
                too_long = f"A guided call is longer than the context of {self._context:,} tokens"
                log.warning(f"{too_long}, so it is not imitated. `status` counts such calls.", extra=once(too_long))
            elif self._too_long({call.id: sample}):
                self._store.skip_calls([call.id], Skip.TOO_LONG)
            elif sample.response_ids:
                samples[call.id] = sample
        return samples

    async def chances(self, guided: list[Episode]) -> list[float]:
        """That the present weights, at temperature 1, would give each episode's replies word for word."""
        losses: dict[int, float] = {}
        for sample in (await self._to_imitate(guided)).values():
            per_token = await self._learner.call(LearnerCalls.imitation_loss, [sample])
            losses[sample.episode] = losses.get(sample.episode, 0.0) + per_token * len(sample.response_ids)
        return [math.exp(-loss) for loss in losses.values()]

    async def _distil(self, samples: list[Sample]) -> None:
        """Each token gains the amount by which the teacher finds it likelier than the policy did."""
        opinions = await self._learner.call(LearnerCalls.teachers_logprobs, samples) if samples else []
        for sample, teachers in zip(samples, opinions, strict=True):
            pairs = zip(teachers, sample.logprobs, strict=bool(teachers))
            sample.token_advantages = [self._distillation_weight * (theirs - own) for theirs, own in pairs]

    async def _train(
        self, credited: Credited, guided: list[Episode], shown: list[Sample], pace: Pace
    ) -> ImproverFigures:
        began, held = time.monotonic(), self._head.number
        measured: StepFigures = {"tokens_packed": 0, "logprob_gap": None, "drift": None}
        taught = {each.task_id for each in guided if self._distillation_weight and self._teacher_solved(each)}
        distilled = {place for place, episode in enumerate(credited.episodes) if episode.task_id in taught}
        samples, totals = self._credit.samples(credited, held, distilled)
        await self._distil([sample for sample in samples if sample.episode in distilled and not sample.constrained])
        if is_stale := not all(sample.fresh for sample in samples):
            # The gap needs calls from the learner's own weights. These are measured, and have no weight in the loss.
            recent = [] if any(sample.fresh for sample in samples) else self._store.latest_calls(held, 2)
            unusable = await self._unusable_images(recent)
            usable = (
                call for call in recent if self._is_in_vocabulary(call) and self._fits(call) and call.id not in unusable
            )
            samples += [self._credit.sample(call, held) for call in usable]
        if samples := samples + shown:
            number = self._store.state.latest_version + 1
            self._learner.version, measured = await self._learner.call(LearnerCalls.step, samples, totals, number, pace)
        if is_stale and measured["logprob_gap"] is None and measured["drift"] is None:
            log.warning("Every call is under a grammar, so none is corrected for its staleness.", extra=once("grammar"))
        own = {
            "tokens_flat": _length(shown) + sum(_length(episode.calls) for episode in credited.episodes),
            "tokens_sent": _length(samples),
            "distilled": len(distilled),
            "gap_alarm": self._gap_alarm,
            "learner_seconds": time.monotonic() - began,
        }
        return cast(ImproverFigures, {**measured, **own})

    def _teacher_solved(self, guided: Episode) -> bool:
        """Its task, now or before. A teacher is listened to only on such tasks."""
        imitated = "task_id = ? AND guide = 'teacher' AND trained_step IS NOT NULL"
        return guided.guide == "teacher" or any(self._store.episodes_where(imitated, guided.task_id))

    def _is_in_vocabulary(self, call: Call) -> bool:
        return max(shared_prompt(call).largest, Ids.of(call.response_ids).largest) < self._vocabulary

    def _fits(self, call: Call | Sample) -> bool:
        return _length([call]) <= self._learner.longest_call

    def _too_long(self, calls: Mapping[int, Call | Sample]) -> dict[int, Skip]:
        if skips := {call_id: Skip.TOO_LONG for call_id, call in calls.items() if not self._fits(call)}:
            message = f"Some calls {self._learner.too_long}, so they are not trained. `status` counts them."
            log.warning(message, extra=once(message))
        return skips

    async def _unusable_images(self, calls: Iterable[Call]) -> dict[int, Skip]:
        """A guided call is encoded afresh, so only its images count, and not the ids that it may have."""
        asked = {
            call.id: Sample(prompt_ids=NO_IDS if call.guided else shared_prompt(call), response_ids=[], images=images)
            for call in calls
            if (images := images_in(call.messages))
        }
        answers = await self._learner.call(LearnerCalls.image_problems, list(asked.values())) if asked else []
        problems = {call_id: problem for call_id, problem in zip(asked, answers, strict=True) if problem}
        for problem in problems.values():
            log.warning(f"Some calls with images are not trained. {problem.detail}", extra=once(problem.reason))
        return {call_id: problem.reason for call_id, problem in problems.items()}

    async def _check_calls(self, groups: Groups) -> dict[int, Skip]:
        """Warns of named agents that never called. Skips the calls that the learner cannot take, and returns those."""
        calls = [call for group in groups for episode in group for call in episode.calls]
        seen = {call.agent for call in calls if call.agent}
        for flag, name in ((flag, name) for flag, names in self._named_agents.items() for name in set(names) - seen):
            hint = suggest(name, seen) if seen else "No call names its agent: send the header x-lightning-agent."
            absent = f"{flag} names {name!r}, but no such agent called in this batch."
            log.warning(f"{absent} {hint}", extra=once(f"agent {name}"))
        open_calls = {call.id: call for call in calls if call.skipped is None}
        skips = self._too_long(open_calls)
        skips |= {call.id: Skip.OUT_OF_VOCABULARY for call in open_calls.values() if not self._is_in_vocabulary(call)}
        skips |= await self._unusable_images(open_calls.values())
        for call_id, reason in skips.items():
            open_calls[call_id].skipped = reason
        return skips


def _length(calls: Iterable[Call | Sample]) -> int:
    return sum(len(shared_prompt(call)) + len(call.response_ids) for call in calls)
