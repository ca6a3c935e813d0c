"""Does a little of each kind of work that a run does, with the run's own parts, and times it."""

import logging
import math
import time
from collections.abc import Awaitable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, replace
from itertools import count, cycle, islice
from random import Random
from statistics import fmean
from typing import TypeVar

from lightning_rl.commands import guidance
from lightning_rl.commands.planning.findings import Findings, Round, Update, replies
from lightning_rl.commands.run import Run
from lightning_rl.commands.train import Training
from lightning_rl.episodes.guidance import GuidanceSources
from lightning_rl.episodes.runner import Runner
from lightning_rl.episodes.successes import pass_mark
from lightning_rl.episodes.tasks import outer_names
from lightning_rl.errors import InputError
from lightning_rl.learning.improver import Groups, Improver
from lightning_rl.learning.learner.imitation import SMALLEST_BATCH
from lightning_rl.learning.weights import WeightsImprover
from lightning_rl.loop import figures
from lightning_rl.loop.loop import Loop
from lightning_rl.loop.task_source import TaskSource
from lightning_rl.records import Episode, Guidance, Phase, Task
from lightning_rl.store.history import Step
from lightning_rl.system.concurrency import gather_all
from lightning_rl.system.logs import log
from lightning_rl.versions.always import Always
from lightning_rl.versions.deployment import Deployment

T = TypeVar("T")

MOST_ROUNDS = 4
"""One of pairs, and then three steps' worth."""
FEWEST_GREEDY, MOST_GREEDY = 4, 32
PROBED_TASKS, MOST_FIELDS = 3, 8
NONSENSE = "Purple teapots hum."
WEAK_SIGNAL = 0.25
"""Where a smaller share of the groups has signal, guidance is worth looking for."""


@dataclass
class _PlayedBatch:
    """A source of one batch, whose episodes are already in the store."""

    groups: Groups
    record: Step | None = None

    @property
    def is_exhausted(self) -> bool:
        return self.record is not None

    async def next_batch(self, version: int) -> Groups:
        return self.groups

    async def extend_batch(self, version: int) -> Groups:
        return []

    def commit(self, step: int, groups: Groups) -> None:
        """It has no place to keep."""

    def note_step(self, record: Step, groups: Groups) -> None:
        self.record = record

    def note_failure(self, groups: Groups) -> None:
        """The trial ends."""


class Trial:
    """It plays training tasks only, so that nothing is chosen by the held-out ones."""

    def __init__(
        self, run: Run, training: Training, runner: Runner, improver: Improver, weights: WeightsImprover | None
    ) -> None:
        """`weights` is the improver, or the part of it that trains weights."""
        self._weights = weights
        self._run, self._training, self._runner, self._improver = run, training, runner, improver
        self._settings, self._random = run.settings, Random(f"plan {run.settings.seed}")
        self._order = cycle(self._shuffled(training.tasks))
        self._group_ids = (f"plan/{number}" for number in count())

    async def findings(self, began: float, seconds: float) -> Findings:
        """`began` is when the command did. The policy's attempts take about `seconds`, or else one round of pairs."""
        first = await self._first_episode()
        found = Findings(first.calls[0].started - began, first, self._settings.reward_weights)
        await self._attempt(found, deadline=first.calls[0].started + seconds)
        with self._runner.progress("Trying the reward", 2 * PROBED_TASKS), _without_warnings():
            await self._try_nonsense(found)
            if not self._training.length.guided and found.signal_share < WEAK_SIGNAL and found.pass_rate < 0.5:
                await self._look_for_reference(found)
        if self._weights and not found.has_signal and (chances := await self._weights.chances(found.by_reference)):
            found.chance = fmean(chances)
        await self._improve(found)
        return found

    def _shuffled(self, tasks: list[Task]) -> list[Task]:
        return self._random.sample(tasks, len(tasks))

    async def _timed(self, job: Awaitable[T]) -> tuple[T, float, float]:
        """The job's result, its seconds and its cost."""
        spent, began = (await self._run.gateways.load()).cost, time.monotonic()
        result = await job
        return result, time.monotonic() - began, (await self._run.gateways.load()).cost - spent

    async def _first_episode(self) -> Episode:
        store = self._run.store
        async with aclosing(TaskSource(self._settings, store, self._runner, self._training.tasks)) as source:
            await source.try_first_episode()
        return next(store.groups_with_details())[-1]

    async def _play(self, description: str, phase: Phase, tasks: int, size: int) -> Round:
        chosen = islice(self._order, tasks)
        groups = (self._runner.group(task, next(self._group_ids), phase, size) for task in chosen)
        with self._runner.progress(description, tasks * size):
            played = Round(*await self._timed(gather_all(groups)))
        self._runner.fail_answers_that_hung(played.groups)
        log.debug(f"{description}: {tasks} tasks by {size} episodes in {played.seconds:.1f} s")
        return played

    def _with_signal_counted(self, played: Round) -> Round:
        credited = self._training.credit.assign(played.groups, {})
        varied = [group for group in played.groups if len(group) == 1 or len(set(map(replies, group))) > 1]
        with_signal, trained = (
            figures.of_batch(groups, credited.advantages, credited.skips)["groups_with_signal"]
            for groups in (varied, played.groups)
        )
        return replace(played, with_signal=with_signal, trained=trained)

    async def _attempt(self, found: Findings, deadline: float) -> None:
        """Rounds of groups, which grow to the run's size if there is time, and go on until one has something."""
        settings, full_size = self._settings, self._settings.group_size or 1
        size = min(2, full_size)
        while True:
            played = await self._play("Sampling", Phase.TRAIN, settings.batch_size, size)
            found.sampled.append(self._with_signal_counted(played))
            found.mark = pass_mark(settings.success_above, max(map(found.score, found.samples)))
            affordable = (deadline - time.time()) * len(played.episodes) / played.seconds
            next_size = min(full_size, int(affordable * 0.8 / settings.batch_size))
            is_decided = found.has_signal if settings.improves_weights else found.pass_rate > 0
            if len(found.sampled) == MOST_ROUNDS or next_size < size + (is_decided or size < full_size):
                break
            size = next_size
        if (tasks := int(min(affordable / 2, MOST_GREEDY, len(self._training.held_out)))) >= FEWEST_GREEDY:
            found.greedy = await self._play("Decoding as evaluations do", Phase.EVAL, tasks, 1)

    async def _guided_by(self, task: Task, given: Guidance, call_limit: int | None = None) -> Episode:
        blank = Episode(task_id=task.id, phase=Phase.TRAIN, group_id=next(self._group_ids), call_limit=call_limit)
        blank.guide, blank.guidance = "reference", given
        return await self._runner.alone(task, blank)

    async def _try_nonsense(self, found: Findings) -> None:
        """Twice on each task, since a model may never repeat itself."""
        most_calls, tasks = max(len(each.calls) for each in found.attempts), list(islice(self._order, PROBED_TASKS))
        given = Guidance([{"role": "assistant", "content": NONSENSE}] * most_calls)
        episodes = await gather_all(self._guided_by(task, given, most_calls) for task in tasks * 2)
        found.nonsense, found.repeated = episodes[: len(tasks)], episodes[len(tasks) :]

    async def _look_for_reference(self, found: Findings) -> None:
        """Gives each field that the agent is not shown as the model's reply, until the reward accepts one."""
        settings, command, tasks = self._settings, self._training.command, self._shuffled(self._training.tasks)
        unused = outer_names("id", *command.fields)
        names = {name: None for task in tasks for name in task.fields if name not in unused}
        for name in sorted(names, key=lambda name: name != settings.expected_field)[:MOST_FIELDS]:
            filled = list(islice((task for task in tasks if task.fields.get(name) not in (None, "")), PROBED_TASKS))
            with_field = settings.model_copy(update={"reference": name, "guidance": ["reference"]})
            try:
                sources = GuidanceSources(with_field, filled, command.adapter)
            except InputError:  # it holds nothing that could be a reply
                continue
            offers = ((task, next(sources.offers(task, None))[1]) for task in sources.guided_from_outside)
            episodes = await gather_all(self._guided_by(*offer) for offer in offers)
            passed, was_alone = found.passed(episodes), all(call.guided for each in episodes for call in each.calls)
            # In further calls, the policy may by chance mend a reply that is no right one.
            if passed > (len(episodes) / 2 if was_alone else max(len(episodes) - 1, 0)):
                found.reference, found.by_reference = name, episodes
                return

    async def _improve(self, found: Findings) -> None:
        training = self._training
        found.update = await self._step([group for played in found.sampled for group in played.groups])
        if tasks := self._shuffled(training.sources.guided_from_outside)[:SMALLEST_BATCH]:
            guide = guidance.guide(self._run, training.sources, self._runner, training.command, training.tasks, 0)
            with self._runner.progress("Guiding", len(tasks)):
                solved, seconds, cost = await self._timed(guide.solve(tasks, from_outside=True))
            found.guided, found.guided_tasks = Round([[each] for each in solved], seconds, cost), len(tasks)
            if solved:  # a step needs an attempt of the policy's own, and one alone has no advantage
                found.imitation = await self._step([[found.first], *found.guided.groups])
        if self._run.versions.get(self._run.store.state.latest_version).prompt:
            count = len(found.greedy.groups) if found.greedy else FEWEST_GREEDY
            found.prompted = await self._play("Decoding with the new prompt", Phase.EVAL, math.ceil(count / 2), 1)

    async def _step(self, groups: Groups) -> Update:
        run, source, before = self._run, _PlayedBatch(groups), self._run.store.state.latest_version
        keep = self._settings.learner.keep_versions
        deployment = Deployment(run.fleet, run.store, run.versions, keep, self._runner.versions_in_use)
        chooser = Always(run.store.state, None)
        loop = Loop(source, self._improver, chooser, deployment, run.store, run.versions, lambda *_: None)
        _, seconds, cost = await self._timed(loop.run())
        assert source.record
        log.debug(f"A step on {len(groups)} groups: {seconds:.1f} s, {source.record['tokens_packed']:,} tokens")
        return Update(source.record, seconds, cost, run.store.state.latest_version != before)


@contextmanager
def _without_warnings() -> Iterator[None]:
    """An agent that crashes on a reply which we made up is no news."""
    level = log.level
    log.setLevel(level if level == logging.DEBUG else logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
