"""Runs the agent on tasks and scores it, learning nothing."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from lightning_rl import intervals
from lightning_rl.concurrency import gather_all
from lightning_rl.config import Settings
from lightning_rl.errors import InputError
from lightning_rl.records import Episode, Json, Phase, Status, Task
from lightning_rl.runner.command import Command
from lightning_rl.runner.episodes import Runner
from lightning_rl.runner.scoring import Scorer
from lightning_rl.runner.tasks import read_tasks
from lightning_rl.trainer.report import Report, score, spread, what_happened
from lightning_rl.trainer.schedule import split
from lightning_rl.trainer.supervisor import directory, run

NO_CALLS = """The likely causes:
  - The agent does not read OPENAI_BASE_URL or ANTHROPIC_BASE_URL, and so it called a hosted provider, at your cost.
  - It caches replies on disk, and answered from that cache.
  - It failed, or finished, before it needed the model."""


@dataclass
class Tally:
    """What became of some episodes."""

    by_task: dict[str, list[float]] = field(default_factory=dict)  # the rewards
    episodes: int = 0
    completed: int = 0
    failed: int = 0
    timed_out: int = 0
    outages: int = 0
    without_calls: int = 0

    def add(self, episodes: list[Episode]) -> "Tally":
        for episode in episodes:
            if episode.reward is not None:
                self.by_task.setdefault(episode.task_id, []).append(episode.reward)
            self.episodes += 1
            self.completed += episode.status == Status.COMPLETED
            self.failed += episode.status == Status.FAILED
            self.timed_out += episode.status == Status.TIMED_OUT
            self.outages += episode.status == Status.OUTAGE
            self.without_calls += not episode.calls
        return self

    @property
    def rewards(self) -> list[float]:
        return [reward for own in self.by_task.values() for reward in own]

    @property
    def scores(self) -> dict[str, float]:
        return {task: fmean(rewards) for task, rewards in self.by_task.items()}

    def summary(self) -> Json:
        counts = {
            name: getattr(self, name)
            for name in ("episodes", "completed", "failed", "timed_out", "outages", "without_calls")
        }
        rewards, interval = self.rewards, intervals.of_mean(list(self.scores.values()), self.rewards)
        return {"reward": fmean(rewards) if rewards else None, "interval": interval, "scored": len(rewards), **counts}

    def troubles(self) -> str:
        counts = {
            "failed": self.failed,
            "timed out": self.timed_out,
            "lost to outages": self.outages,
            "unscored": self.episodes - len(self.rewards),
            "made no model call": self.without_calls,
        }
        return "".join(f", {count} {what}" for what, count in counts.items() if count)


def load_tasks(path: Path | None, command: Command, scorer: Scorer) -> list[Task]:
    if path is None:
        raise InputError("Name the task file with --tasks. `lightning-rl init` writes an example.")
    tasks = read_tasks(path, command.fields, scorer.fields)
    command.check(tasks)
    scorer.check(tasks)
    return tasks


def both_sides(settings: Settings, command: Command, scorer: Scorer) -> tuple[list[Task], list[Task]]:
    """A training run's tasks, and its held-out tasks."""
    tasks = load_tasks(settings.tasks, command, scorer)
    return (tasks, load_tasks(settings.eval_tasks, command, scorer)) if settings.eval_tasks else split(tasks, settings)


def _chosen_tasks(settings: Settings, command: Command, scorer: Scorer, report: Report) -> list[Task]:
    assert settings.run_dir
    if settings.tasks or settings.eval_tasks or not directory.stored_value(settings.run_dir, "training"):
        return load_tasks(settings.tasks or settings.eval_tasks, command, scorer)
    report.say("Using the tasks that this run held out. --tasks names others.")
    return both_sides(Settings.model_validate(directory.stored_value(settings.run_dir, "settings")), command, scorer)[1]


def note_episode(report: Report, episode: Episode) -> None:
    """Shows the first episode that goes wrong in each way. The rest are counted, and are in the store."""
    report.advance()
    if episode.error:
        report.warn(what_happened(episode), once=f"{episode.status} {episode.fault}")
    elif not episode.calls:
        report.warn(f"An episode made no model call. {NO_CALLS}", once="no calls")


async def measure(
    runner: Runner, settings: Settings, tasks: list[Task], name: str, size: int, version: int, tally: Tally
) -> None:
    """Adds `size` episodes of each task to the tally, holding only those that are running."""

    async def work(remaining: Iterator[Task]) -> None:
        for task in remaining:
            tally.add(await runner.group(task, f"eval/{name}/{task.id}", Phase.EVAL, size, version))

    remaining = iter(tasks)
    await gather_all(work(remaining) for _ in range(settings.concurrency))


async def evaluate(settings: Settings, report: Report) -> Json:
    command, scorer = Command(settings), Scorer(settings)
    tasks = _chosen_tasks(settings, command, scorer, report)
    size, tally, stopped = settings.group_size or 1, Tally(), False
    async with scorer.started(), run.opened(settings, report, runs_agents=True) as current:
        version = directory.chosen_version(current.store, current.dir, settings.version)
        runner = await current.runner(command, scorer, tasks)
        runner.on_finished = lambda episode: note_episode(report, episode)
        await current.fleet.start(version)
        report.say(f"Evaluating {current.fleet.description}")
        report.say(f"The dashboard: {current.dashboard}")
        before, name, file = current.store.tallies(), secrets.token_hex(4), settings.tasks or settings.eval_tasks
        current.store.put(f"tasks of {name}", file and str(file))  # for `replay`, since ids repeat from file to file
        try:
            with report.bar("Evaluating", len(tasks) * size):
                await current.supervised(measure(runner, settings, tasks, name, size, version.number, tally))
        except run.CostReached as reached:
            report.warn(str(reached))
            stopped = True
        after = current.store.tallies()
        usage = {name: value - before["usage"][name] for name, value in after["usage"].items()}
        result = tally.summary() | usage | {"policy_version": version.number, "stopped_at_max_cost": stopped}
        if current.store.get("progress") is None:
            current.store.append("eval", result | {"step": 0})
    for reason, count in after["calls"]["skipped"].items():
        if count := count - before["calls"]["skipped"].get(reason, 0):
            report.say(f"{count} calls are recorded but could not be trained on: {reason}")
    cost = f", ${usage['cost']:.4f}" if usage["cost"] else ""
    report.say(
        f"Reward {score(result['reward'])} on {tally.episodes} episodes{spread(result)}{tally.troubles()}; "
        f"{usage['input_tokens']:,} + {usage['output_tokens']:,} tokens{cost}. The record is in {settings.run_dir}",
        "bold",
    )
    return result | {"run_dir": str(settings.run_dir)}
