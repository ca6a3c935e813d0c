"""Which tasks run when, and which finished groups make the next batch."""

import asyncio
import random
import time
from collections import deque
from dataclasses import dataclass, field
from statistics import median

from lightning_rl.config import TaskSettings
from lightning_rl.episodes.runner import Runner
from lightning_rl.errors import RunError
from lightning_rl.hooks import Method
from lightning_rl.records import Batch, Episode, Phase, Plan, Skip, Status, Task
from lightning_rl.store import Store
from lightning_rl.store.state import Progress
from lightning_rl.system.concurrency import cancel_all

PATIENCE = 4
"""A group at the staleness bound is waited for until it has taken this many times as long as the typical group."""


@dataclass
class _Group:
    """One that is under way, or finished and not yet in a batch."""

    id: str
    result: asyncio.Task[list[Episode]]
    began: float = field(default_factory=time.monotonic)


class Schedule:
    """Keeps up to `staleness + 1` batches of groups under way, so that episodes go on while the learner steps.

    A batch is the oldest groups that have finished, so a slow group is overtaken. Once it would become too stale it is
    waited for, briefly. After that the steps go on, and its task is run again and waited for however long it takes. So
    one slow episode holds up no step for long, and a task that is always slow is still trained.
    """

    def __init__(
        self, settings: TaskSettings, store: Store, runner: Runner, tasks: list[Task], progress: Progress
    ) -> None:
        self._settings, self._store, self._runner = settings, store, runner
        self._tasks, self._progress = tasks, progress
        self._groups: dict[int, _Group] = {}
        self._durations: deque[float] = deque(maxlen=64)
        self._epoch, self._order = -1, list[Task]()
        self._by_id = {task.id: task for task in tasks}
        self._plugins = [Method("schedule", name, settings.methods) for name in settings.schedule]

    def _task(self, position: int) -> Task:
        epoch, place = divmod(position, len(self._tasks))
        if epoch != self._epoch:
            seeded = random.Random(f"order {self._settings.seed} {epoch}")
            self._epoch, self._order = epoch, seeded.sample(self._tasks, len(self._tasks))
        return self._order[place]

    def _plan(self, position: int) -> tuple[Task, int | None]:
        """The task and its cap on calls. They are decided once, so that a resumed run keeps them."""
        settings, progress = self._settings, self._progress
        if position not in progress.plans:
            plan, seeded = Plan(self._task(position).id), random.Random(f"plan {settings.seed} {position}")
            for plugin in self._plugins:
                scores = {task.id: progress.scores.get(task.id, []) for task in self._tasks}
                plan = plugin(plan=plan, scores=scores, step=progress.step, random=seeded)
                if not (isinstance(plan, Plan) and plan.task_id in self._by_id):
                    raise RunError(f"The schedule plugin {plugin.name!r} must return a Plan with a training task's id.")
            progress.plans[position] = plan
        plan = progress.plans[position]
        limit = plan.call_limit and min(plan.call_limit, settings.max_calls or plan.call_limit)
        return self._by_id[plan.task_id], limit

    def _group_id(self, position: int) -> str:
        restarts = self._progress.open.get(position)
        return f"train/{position}" + (f"/{restarts}" if restarts else "")

    async def first_episode(self) -> Episode:
        """One episode of the next group, which that group then keeps."""
        position = min(self._progress.open, default=self._progress.next_position)
        task, limit = self._plan(position)
        blank = Episode(task_id=task.id, phase=Phase.TRAIN, group_id=self._group_id(position), call_limit=limit)
        return await self._runner.alone(task, blank)

    def _begin(self, position: int) -> None:
        async def run() -> list[Episode]:
            episodes = await self._runner.group(
                task, group.id, Phase.TRAIN, self._settings.group_size or 1, None, limit
            )
            self._durations.append(time.monotonic() - group.began)
            return episodes

        self._progress.open.setdefault(position, 0)
        task, limit = self._plan(position)
        group = self._groups[position] = _Group(self._group_id(position), asyncio.create_task(run()))

    def _fill(self) -> None:
        settings, progress = self._settings, self._progress
        wanted = settings.batch_size * min(settings.staleness + 1, settings.steps - progress.step)
        for position in sorted(progress.open.keys() - self._groups.keys()):
            self._begin(position)
        while len(self._groups) < wanted:
            self._begin(progress.next_position)
            progress.next_position += 1

    def _lag(self, group: _Group, version: int) -> int:
        """How many versions behind the group's oldest usable episode is."""
        episodes = self._store.group(group.id)
        last_attempts = {
            episode.member: episode for episode in episodes if episode.status not in (Status.INTERRUPTED, Status.OUTAGE)
        }
        return max((version - episode.policy_version for episode in last_attempts.values()), default=0)

    async def _restart(self, position: int) -> None:
        group = self._groups.pop(position)
        await cancel_all([group.result])
        with self._store.transaction():
            for episode in self._store.group(group.id):
                self._store.skip_episode(episode.id, Skip.STALE)
        self._progress.open[position] += 1
        self._begin(position)

    def _may_overtake(self, position: int) -> bool:
        """Only once for each group, and only when it is slow."""
        slow = time.monotonic() - self._groups[position].began > PATIENCE * median(self._durations)
        return bool(self._settings.staleness) and slow and not self._progress.open[position]

    async def next_batch(self, version: int) -> list[list[Episode]]:
        """Groups whose episodes are all at most `staleness` versions behind `version`."""
        self._fill()
        bound, size = self._settings.staleness, self._settings.batch_size
        lags = {position: self._lag(group, version) for position, group in self._groups.items()}
        for position, lag in lags.items():
            if lag > bound:  # the bound was lowered for a resume
                await self._restart(position)
        at_bound = {position for position, lag in lags.items() if lag == bound}
        while True:
            finished = sorted(position for position, group in self._groups.items() if group.result.done())
            for position in finished:
                self._groups[position].result.result()
            late = at_bound - set(finished)
            if len(finished) >= size and all(map(self._may_overtake, late)):
                break
            running = [group.result for group in self._groups.values() if not group.result.done()]
            await asyncio.wait(running, timeout=0.25, return_when=asyncio.FIRST_COMPLETED)
        for position in late:
            await self._restart(position)
        finished.sort(key=lambda position: position not in at_bound)
        chosen = sorted(finished[: max(size, len(at_bound - late))])
        for position in chosen:
            del self._progress.open[position], self._progress.plans[position]
        groups = [self._groups.pop(position).result.result() for position in chosen]
        if self._plugins:
            self._note_scores(groups)
        return groups

    def _note_scores(self, groups: list[list[Episode]]) -> None:
        """The latest of each task, for the schedule plugins."""
        for group in groups:
            rewards = Batch.returns([episode for episode in group if not episode.parent_id])
            known = self._progress.scores.get(group[0].task_id, [])
            self._progress.scores[group[0].task_id] = (known + rewards)[-2 * (self._settings.group_size or 1) :]

    async def close(self) -> None:
        await cancel_all(group.result for group in self._groups.values())
