"""Runs a version on tasks for its scores, and counts what became of the episodes."""

import os
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import comb
from statistics import fmean
from typing import Any, Literal, cast

from lightning_rl.episodes.runner import Runner
from lightning_rl.episodes.successes import pass_mark
from lightning_rl.records import Call, Episode, Phase, Status, Task
from lightning_rl.store import Store
from lightning_rl.store.history import Evaluation, Expense, Outcomes
from lightning_rl.store.state import Conditions, Progress, RunState, Scores, Underway
from lightning_rl.system.concurrency import for_each
from lightning_rl.versions import intervals
from lightning_rl.versions.deployment import Deployment

ReportProgress = Callable[[Literal["train", "eval"], Mapping[str, Any]], None]
"""Passes a step or an evaluation on to whoever observes the run."""


@dataclass
class Tally:
    """What became of some episodes."""

    by_task: dict[str, list[float]] = field(default_factory=dict)  # the rewards
    scores: Scores = field(default_factory=dict)  # of each task's last episode
    statuses: Counter[Status] = field(default_factory=Counter)
    without_calls: int = 0
    spent: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, episodes: list[Episode]) -> "Tally":
        for episode in episodes:
            if episode.reward is not None:
                self.by_task.setdefault(episode.task_id, []).append(episode.reward)
                self.scores[episode.task_id] = None if episode.fault else episode.reward
            self.statuses[episode.status] += 1
            self.without_calls += not episode.calls
            self._add_expense(episode.calls)
        return self

    def _add_expense(self, calls: list[Call]) -> None:
        self.spent["first_prompt_tokens"] += next((call.input_tokens for call in calls if not call.is_aside), 0)
        self.spent["tokens"] += sum(call.input_tokens + call.output_tokens for call in calls)
        self.spent["cost"] += sum(call.cost or 0.0 for call in calls)
        self.spent["with_additions"] += any(
            each["examples"] or each["has_instructions"] for call in calls if (each := call.shown)
        )

    def per_episode(self) -> Expense:
        return cast(Expense, {name: self.spent[name] / max(self.episodes, 1) for name in Expense.__annotations__})

    @property
    def episodes(self) -> int:
        return self.statuses.total()

    def summary(self) -> Outcomes:
        rewards = [reward for own in self.by_task.values() for reward in own]
        return {
            "reward": fmean(rewards) if rewards else None,
            "interval": intervals.of_mean(list(map(fmean, self.by_task.values())), rewards),
            "scored": len(rewards),
            "episodes": self.episodes,
            "completed": self.statuses[Status.COMPLETED],
            "failed": self.statuses[Status.FAILED],
            "timed_out": self.statuses[Status.TIMED_OUT],
            "outages": self.statuses[Status.OUTAGE],
            "without_calls": self.without_calls,
        }

    def pass_at_k(self, success_above: float | None = None) -> dict[int, float]:
        """By k, the chance that k of a task's samples hold a success. Empty unless every scored task has several."""
        samples = min(map(len, self.by_task.values()), default=0)
        if samples < 2:
            return {}
        mark = pass_mark(success_above, max(map(max, self.by_task.values())))
        counts = [(len(own), sum(reward <= mark for reward in own)) for own in self.by_task.values()]
        sizes = sorted({samples, *(2**power for power in range(samples.bit_length()))})
        return {k: fmean(1 - comb(failed, k) / comb(tried, k) for tried, failed in counts) for k in sizes}

    def troubles(self) -> str:
        counts = {
            "failed": self.statuses[Status.FAILED],
            "timed out": self.statuses[Status.TIMED_OUT],
            "lost to outages": self.statuses[Status.OUTAGE],
            "unscored": self.episodes - sum(map(len, self.by_task.values())),
            "made no model call": self.without_calls,
        }
        return "".join(f", {count} {what}" for what, count in counts.items() if count)


def spread(interval: list[float] | None) -> str:
    return " (95% interval {:.3f} to {:.3f})".format(*interval) if interval else ""


def added_expense(before: Evaluation, after: Evaluation) -> str:
    """What a prompt's additions cost, as a sentence. Empty if one of the two was measured without counting that."""
    if not (old := before.get("per_episode")) or not (new := after.get("per_episode")):
        return ""
    money = f", and ${1000 * new['cost']:.2f} a thousand against ${1000 * old['cost']:.2f}" if new["cost"] else ""
    return (
        f"The first prompt changes by {round(new['first_prompt_tokens'] - old['first_prompt_tokens']):+,} tokens. "
        f"An episode takes {new['tokens']:,.0f} tokens against {old['tokens']:,.0f}{money}."
    )


class Record:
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
        return {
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


async def play_tasks(
    runner: Runner,
    tasks: list[Task],
    name: str,
    size: int,
    version: int,
    tally: Tally,
    note_group: Callable[[list[Episode]], None] = lambda _: None,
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
        record = Record(state := self.store.state, name, version, len(self.tasks), 1)
        async with self.deployment.holding(version):
            await play_tasks(self.runner, self.tasks, name, 1, version, tally, record.note)
        with self.store.transaction():
            entry = record.finish(tally, step, Conditions(self.conditions, setup=state.conditions.setup))
            rivals = {*state.release.promoted, best["policy_version"] if (best := state.best_version) else None}
            kept = {number: scores for number, scores in self.known_scores().items() if number in rivals}
            state.held_out_scores = {self.conditions: kept | {version: tally.scores}}
            state.evaluations.append(entry)
            note(entry, tally)
            state.progress = state.progress or Progress()  # from here on, the run keeps its model and its tasks
        self.report_progress("eval", entry)
        return tally.scores
