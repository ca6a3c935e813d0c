"""Counts what became of some episodes, and puts that into words."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from math import comb
from statistics import fmean
from typing import cast

from lightning_rl.episodes.successes import pass_mark
from lightning_rl.records import Call, Episode, Status
from lightning_rl.store.history import Evaluation, Expense, Outcomes
from lightning_rl.store.state import Scores
from lightning_rl.versions import intervals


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


def interval_text(interval: list[float] | None) -> str:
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
