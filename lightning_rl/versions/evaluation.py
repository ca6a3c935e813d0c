"""Runs a version on tasks for its scores, and keeps the result."""

import os
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, cast

from lightning_rl.episodes.runner import Runner
from lightning_rl.records import Episode, Phase, Task
from lightning_rl.store import Store
from lightning_rl.store.history import Evaluation
from lightning_rl.store.state import Conditions, Progress, RunState, Scores, Underway
from lightning_rl.system.concurrency import for_each
from lightning_rl.versions.deployment import Deployment
from lightning_rl.versions.tally import Tally

ReportProgress = Callable[[Literal["train", "eval"], Mapping[str, Any]], None]
"""Passes a step or an evaluation on to whoever observes the run."""


class EvaluationUnderway:
    """Keeps an evaluation's progress in the store while it runs, and then makes its entry."""

    def __init__(self, state: RunState, name: str, version: int, tasks: int, size: int) -> None:
        self._state, self._began = state, time.monotonic()
        state.evaluating = self._underway = Underway(name, str(os.getpid()), version, tasks, tasks * size)

    def note(self, group: list[Episode]) -> None:
        rewards, underway = [episode.reward for episode in group if episode.reward is not None], self._underway
        underway.ended += len(group)
        underway.scored += len(rewards)
        underway.reward_sum += sum(rewards)
        self._state.evaluating = underway

    def finish(self, tally: Tally, step: int, conditions: Conditions) -> Evaluation:
        """Call it in the transaction that keeps the entry."""
        self._state.evaluating, underway = None, self._underway
        entry = {
            "step": step,
            "policy_version": underway.policy_version,
            **tally.summary(),
            "conditions": conditions.name,
            "per_episode": tally.per_episode(),
            "name": underway.name,
            "tasks": tally.episodes * underway.tasks // max(underway.episodes, 1),
            "seconds": time.monotonic() - self._began,
            "setup": conditions.setup,
        }
        return cast(Evaluation, entry)


async def play_tasks(
    runner: Runner,
    tasks: list[Task],
    name: str,
    size: int,
    version: int,
    tally: Tally,
    note_group: Callable[[list[Episode]], None],
) -> None:
    """Adds `size` episodes of each task to the tally, holding only those that are running."""
    undecided: list[list[Episode]] = []

    async def play(task: Task) -> None:
        group = await runner.group(task, f"eval/{name}/{task.id}", Phase.EVAL, size, version)
        note_group(group)
        if any(episode.has_hung_reward for episode in group):
            undecided.append(group)
        else:
            tally.add(group)

    with runner.progress("Evaluating", len(tasks) * size):
        await for_each(tasks, play, runner.concurrency)
    runner.fail_answers_that_hung(undecided, any(score is not None for score in tally.scores.values()))
    tally.add([episode for group in undecided for episode in group])


@dataclass
class Evaluator:
    """Measures a run's versions on its held-out tasks, and keeps the results, for either chooser."""

    runner: Runner
    tasks: list[Task]
    conditions: str  # their name
    failure_reward: float | None
    store: Store
    deployment: Deployment
    report_progress: ReportProgress

    def comparable_results(self) -> list[Evaluation]:
        """Those from the present conditions."""
        return [entry for entry in self.store.state.evaluations.read() if entry.get("conditions") == self.conditions]

    def known_scores(self) -> dict[int, Scores]:
        """Those from the present conditions, of the versions that others may still be compared with."""
        return self.store.state.held_out_scores.get(self.conditions, {})

    async def measure(
        self,
        version: int,
        step: int,
        note: Callable[[Evaluation, Tally], None] = lambda *_: None,
        resumable: bool = False,
    ) -> Scores:
        """`note` is called inside the transaction that keeps the result.

        If it is `resumable`, episodes that this version has already played are not played again.
        """
        tally, name = Tally(), f"{self.conditions}-" + (f"v{version}" if resumable else secrets.token_hex(4))
        underway = EvaluationUnderway(state := self.store.state, name, version, len(self.tasks), 1)
        async with self.deployment.holding(version):
            await play_tasks(self.runner, self.tasks, name, 1, version, tally, underway.note)
        with self.store.transaction():
            entry = underway.finish(tally, step, Conditions(self.conditions, setup=state.conditions.setup))
            rivals = {*state.release.promoted, best["policy_version"] if (best := state.best_version) else None}
            kept = {number: scores for number, scores in self.known_scores().items() if number in rivals}
            state.held_out_scores = {self.conditions: kept | {version: tally.scores}}
            state.evaluations.append(entry)
            note(entry, tally)
            state.progress = state.progress or Progress()  # from here on, the run keeps its model and its tasks
        self.report_progress("eval", entry)
        return tally.scores
