"""The source of `train`: it runs the agent on tasks, and stops a run that would go on while learning nothing."""

from collections import deque
from statistics import fmean

from lightning_rl.config import TaskSettings
from lightning_rl.episodes.narration import NO_CALLS, show_episode, what_happened
from lightning_rl.episodes.reward_worker import RAISED
from lightning_rl.episodes.runner import Runner
from lightning_rl.errors import RunError
from lightning_rl.learning.improver import Groups, own_attempts
from lightning_rl.loop.figures import prompt_changes
from lightning_rl.loop.schedule import Schedule
from lightning_rl.records import Episode, Fault, Skip, Status, Task
from lightning_rl.store import Store
from lightning_rl.store.history import Step
from lightning_rl.store.state import Progress
from lightning_rl.system.logs import duration, figure, log, once
from lightning_rl.versions.tally import Tally

BARREN_STEPS = 3
"""This many steps in a row without a trainable call end the run."""
BROKEN_REWARDS = 8


class TaskSource:
    """Batches of groups of episodes, each group on one task, for `steps` steps."""

    def __init__(self, settings: TaskSettings, store: Store, runner: Runner, tasks: list[Task]) -> None:
        self._settings, self._state, self._runner = settings, store.state, runner
        self._progress = store.state.progress or Progress()
        self._schedule = Schedule(settings, store, runner, tasks, self._progress)
        self._seconds: deque[float] = deque(maxlen=5)
        self._barren_steps = 0

    @property
    def is_exhausted(self) -> bool:
        return self._progress.step >= self._settings.steps

    async def try_first_episode(self) -> None:
        """Runs one alone and shows it, so that an agent which never reaches us is found before many have run."""
        episode = await self._schedule.first_episode()
        if not episode.calls:
            crashed = episode.fault == Fault.NO_START or episode.status == Status.OUTAGE
            causes = "" if crashed and "API" not in episode.stderr else f"\n{NO_CALLS}"
            raise RunError(
                f"The first episode made no model call that reached us, so the run stops here.\n"
                f"{what_happened(episode)}{causes}"
            )
        show_episode(episode, "A first episode", most_calls=6)

    async def next_batch(self, version: int) -> Groups:
        settings = self._settings
        episodes = settings.batch_size * ((settings.group_size or 1) + settings.branches)
        with self._runner.progress(f"Step {self._progress.step + 1}/{settings.steps}", episodes):
            groups = await self._schedule.next_batch(version)
        self._runner.fail_answers_that_hung(groups)
        if not any(episode.calls for group in groups for episode in group):
            raise RunError(f"No episode of this batch made a model call.\n{what_happened(groups[0][0])}\n{NO_CALLS}")
        return groups

    async def extend_batch(self, version: int) -> Groups:
        return await self.next_batch(version)

    def commit(self, step: int, groups: Groups) -> None:
        self._progress.step = step
        self._state.progress = self._progress

    def note_step(self, record: Step, groups: Groups) -> None:
        episodes, steps = [each for group in own_attempts(groups) for each in group], self._settings.steps
        calls, guided = record["calls"], f", {record['guided']} guided episodes" if record["guided"] else ""
        self._seconds.append(record["seconds"])
        left = fmean(self._seconds) * (steps - record["step"])
        trains_weights = not record.get("prompt", {}).get("is_alone")
        signal = f", {record['groups_with_signal']}/{record['groups']} groups with signal"
        if not trains_weights or (guided and record["groups"] == record["episodes"]):  # single attempts have none
            signal = ""
        log.info(
            f"Step {record['step']}/{steps}: reward {figure(record['reward'])}{signal}{guided}{prompt_changes(record)}"
            f"{Tally().add(episodes).troubles()}, "
            f"{duration(record['seconds'])}" + (f", about {duration(left)} left" if left else "")
        )
        if self._settings.branches and not record["branches"]:
            log.warning("  No episode had a trainable call after its first, so none branched.", extra=once("branches"))
        could_teach = (
            calls["trainable"] or Skip.NOT_SELECTED in calls["skipped"] if trains_weights else record["scored"]
        )
        self._barren_steps = 0 if guided or could_teach else self._barren_steps + 1
        if self._barren_steps >= min(BARREN_STEPS, steps):
            reasons = ", ".join(f"{count} {reason}" for reason, count in calls["skipped"].items())
            example = next((f"\n{what_happened(episode)}" for episode in episodes if episode.error), "")
            raise RunError(
                f"No call could be trained on for {self._barren_steps} steps. In the last, skipped: {reasons}.{example}"
            )

    def note_failure(self, groups: Groups) -> None:
        """The run ends, and a resumed one finds these episodes in the store."""

    async def aclose(self) -> None:
        await self._schedule.close()


class BrokenRewardCheck:
    """Ends a run whose reward function raises on each of its first episodes."""

    def __init__(self) -> None:
        self._seen = self._raised = 0

    def __call__(self, episode: Episode) -> None:
        self._seen += 1
        self._raised += (episode.error or "").startswith(RAISED)
        if self._seen == self._raised == BROKEN_REWARDS:
            raise RunError(f"In each of the first {BROKEN_REWARDS} episodes, {episode.error}")
