"""Runs episodes for their scores, and counts what became of them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean

from lightning_rl.config import Settings
from lightning_rl.episodes.runner import Runner
from lightning_rl.records import Episode, Json, Phase, Status, Task
from lightning_rl.system.concurrency import gather_all
from lightning_rl.system.report import Report, what_happened
from lightning_rl.versions import intervals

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
