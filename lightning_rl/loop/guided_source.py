"""The source of a guided `train`: the policy's own attempts, and guided successes where those fail."""

from random import Random
from statistics import fmean

from lightning_rl.config import TaskSettings
from lightning_rl.episodes.guidance import Guide
from lightning_rl.episodes.runner import Runner
from lightning_rl.learning.improver import Groups
from lightning_rl.loop.run_length import RunLength
from lightning_rl.loop.task_source import TaskSource
from lightning_rl.records import Episode, Phase, Task
from lightning_rl.store import Store
from lightning_rl.system.concurrency import gather_all
from lightning_rl.system.logs import log

BEGIN_BELOW, END_ABOVE, RECENT_ATTEMPTS = 0.5, 0.9, 24
"""Imitation begins, and ends early, by the share of the policy's recent attempts that succeeded."""
LEAST_PACE = 0.05


def spread_evenly(kinds: list[list[Task]], random: Random) -> list[Task]:
    """A shuffle in which every stretch has each kind of task in its due share, so that no class is long unseen."""
    places = []
    for kind in kinds:
        offset = random.random()
        places += [((rank + offset) / len(kind), task) for rank, task in enumerate(random.sample(kind, len(kind)))]
    return [task for _, task in sorted(places, key=lambda place: place[0])]


class GuidedSource(TaskSource):
    """In an ordinary step, each group without a success gains a guided episode.

    While most attempts fail, a step instead imitates many guided episodes, and makes only a few attempts, to see
    where the policy stands.
    """

    def __init__(
        self, settings: TaskSettings, store: Store, runner: Runner, tasks: list[Task], guide: Guide, length: RunLength
    ) -> None:
        super().__init__(settings, store, runner, length.worth_attempting(tasks, guide.sources.guided_from_outside))
        self._guide, self._length, self._tasks = guide, length, {task.id: task for task in tasks}
        self._imitable = {task.id: task for task in guide.sources.guided_from_outside}
        self._was_imitation = False  # the latest batch
        self._yields_nothing = False  # as a step of imitation has found. A resumed run tries again

    @property
    def _budget(self) -> int:
        return self._length.imitation_budget(self._settings.steps, len(self._guide.hopeless))

    @property
    def _is_imitating(self) -> bool:
        is_needed = self._progress.is_failing or not self._length.waits_for_failure
        has_tasks = len(self._imitable) > len(self._guide.hopeless) and not self._yields_nothing
        return is_needed and has_tasks and self._progress.imitated < self._budget

    async def next_batch(self, version: int) -> Groups:
        self._was_imitation = self._is_imitating
        groups, guided = await (self._imitation() if self._was_imitation else self._attempts(version))
        self._note_attempts([each for group in groups for each in group])
        return groups + [[episode] for episode in guided]

    async def extend_batch(self, version: int) -> Groups:
        """A step of imitation has no groups with signal, and needs none."""
        if self._was_imitation:
            return []
        groups, guided = await self._attempts(version)
        return groups + [[episode] for episode in guided]

    def _note_attempts(self, episodes: list[Episode]) -> None:
        successes, progress = self._guide.successes, self._progress
        solved = [successes.has_passed(each) for each in episodes if each.reward is not None and not each.parent_id]
        if solved and all(solved) and not progress.solved and not self._was_imitation:
            log.warning(
                f"Every attempt scored over {successes.mark:g}, which counts as a success, so none was guided. "
                "If that mark is too low, set success_above."
            )
        progress.solved = (progress.solved + solved)[-max(RECENT_ATTEMPTS, len(solved)) :]
        if progress.solved:
            progress.is_failing = fmean(progress.solved) < (END_ABOVE if progress.is_failing else BEGIN_BELOW)

    async def _attempts(self, version: int) -> tuple[Groups, list[Episode]]:
        groups, successes = await super().next_batch(version), self._guide.successes
        successes.note(episode for group in groups for episode in group)
        unsolved = {group[0].task_id: None for group in groups if not any(map(successes.has_passed, group))}
        return groups, await self._guide.solve([self._tasks[task_id] for task_id in unsolved])

    async def _imitation(self) -> tuple[Groups, list[Episode]]:
        """The next tasks of an endless order. The policy tries the first few of them once, before it imitates them."""
        settings, progress = self._settings, self._progress
        chosen: dict[str, Task] = {}
        count = min(self._length.per_step, len(self._imitable) - len(self._guide.hopeless))
        if not self._length.waits_for_failure:
            count = min(count, self._budget - progress.imitated)
        while len(chosen) < count:
            epoch, place = divmod(progress.imitation_position, len(self._imitable))
            order = spread_evenly(self._guide.sources.guided_alike, Random(f"guided {settings.seed} {epoch}"))
            following = order[place : place + count - len(chosen)]
            progress.imitation_position += len(following)
            chosen |= {task.id: task for task in following if task.id not in self._guide.hopeless}
        tasks = list(chosen.values())
        probes = [
            self._runner.alone(task, Episode(task_id=task.id, phase=Phase.TRAIN, group_id=f"probe/{progress.step}/{n}"))
            for n, task in enumerate(tasks[: settings.batch_size])
        ]
        with self._runner.progress(f"Step {progress.step + 1}/{settings.steps}", count + len(probes)):
            own, guided = await gather_all([gather_all(probes), self._guide.solve(tasks, from_outside=True)])
        self._yields_nothing = not guided
        progress.imitated += len(tasks) if guided else 0
        progress.imitation_pace = max(LEAST_PACE, 1 - progress.imitated / max(self._budget, 1))
        self._runner.fail_answers_that_hung([[episode] for episode in own], were_others_scored=bool(guided))
        self._guide.successes.note(own)
        return [[episode] for episode in own], guided
