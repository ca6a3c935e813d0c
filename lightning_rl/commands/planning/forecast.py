"""Scales what a trial timed to a whole run."""

import math
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from lightning_rl.commands.planning.advice import verdict
from lightning_rl.commands.planning.findings import Findings, Round, Update
from lightning_rl.config import Settings
from lightning_rl.loop.guided_source import BEGIN_BELOW
from lightning_rl.loop.run_length import RunLength
from lightning_rl.records import Episode
from lightning_rl.text import as_text

LEFT_TO_LEARN = 0.25
"""After imitation, the share of episodes that is taken to give the learner new work, and of tasks to need guidance."""


class Outlay(NamedTuple):
    """Time, and US dollars."""

    seconds: float = 0.0
    cost: float = 0.0

    def times(self, factor: float) -> "Outlay":
        return Outlay(self.seconds * factor, self.cost * factor)


def total(*parts: Outlay) -> Outlay:
    return Outlay(sum(part.seconds for part in parts), sum(part.cost for part in parts))


@dataclass(frozen=True)
class Rate:
    """Episodes that run together wait together for tokens and tools, and then each adds some work of its own."""

    wait: float
    work: float
    cost: float
    at_once: int

    def of(self, episodes: float) -> Outlay:
        waves = max(1.0, episodes / self.at_once) if episodes else 0.0
        return Outlay(self.wait * waves + self.work * episodes, self.cost * episodes)


def _output_tokens(episode: Episode) -> int:
    return sum(call.output_tokens for call in episode.calls)


def _reply_length(episodes: list[Episode]) -> float:
    """In characters, since a reference has no tokens until the learner encodes it."""
    replies = (call.response or {} for episode in episodes for call in episode.calls)
    said = (reply.get(part) for reply in replies for part in ("reasoning", "content", "tool_calls"))
    return sum(len(as_text(each)) for each in said if each) / len(episodes)


def rate_of(rounds: list[Round], alone: Episode, at_once: int, episodes: int = 0) -> Rate:
    """The wait is what the longest episode would take by itself, judged by the one that ran `alone`."""
    in_calls = sum(call.ended - call.started for call in alone.calls)
    own = max(0.0, (alone.ended or 0.0) - alone.calls[0].started - in_calls)
    longest = fmean(max(map(_output_tokens, played.episodes), default=0) for played in rounds)
    seconds, episodes = fmean(played.seconds for played in rounds), episodes or len(rounds[0].episodes)
    waves = max(1.0, episodes / at_once)
    wait = min(own + in_calls * longest / max(_output_tokens(alone), 1), seconds / waves)
    return Rate(wait, (seconds - wait * waves) / episodes, fmean(each.cost for each in rounds) / episodes, at_once)


def _learning(update: Update | None, factor: float) -> Outlay:
    """The same step on `factor` times the work. Putting a version into service takes no longer for that."""
    if not update:
        return Outlay()
    computing = update.record["learner_seconds"]
    return Outlay(update.seconds - computing + computing * factor, update.cost)


class Forecast:
    """A fresh run with these settings, if the policy goes on as it began, or as its guidance shows it."""

    def __init__(self, found: Findings, settings: Settings, length: RunLength, held_out: int, at_once: int) -> None:
        self._found, self._settings, self._length, self._held_out = found, settings, length, held_out
        self._sampled = rate_of(found.largest, found.first, at_once)
        # Pairs share nearly as little work as an evaluation's episodes do.
        self._greedy = rate_of([found.greedy or found.sampled[0]], found.first, at_once)
        self._guided = found.guided and rate_of([found.guided], found.first, at_once, found.guided_tasks)
        self._prompted = found.prompted and rate_of([found.prompted], found.first, at_once)
        self._step_episodes = settings.batch_size * ((settings.group_size or 1) + settings.branches)
        self._per_step = min(length.per_step, length.guided)

    @property
    def imitation_steps(self) -> int:
        """As `GuidedSource` takes them, unless nine attempts in ten succeed before the budget is spent."""
        steps, waits = self._settings.steps, self._length.waits_for_failure
        if not self._found.imitation or (waits and self._found.pass_rate >= BEGIN_BELOW):
            return 0
        return max(0, min(steps - waits, math.ceil(self._length.imitation_budget(steps, 0) / self._per_step)))

    @property
    def evaluations(self) -> int:
        """A version is evaluated only once, so a run that changes nothing has one."""
        steps, is_due, found = self._settings.steps, self._settings.evaluation.is_due, self._found
        has_changed = any(update and update.has_changed for update in (found.update, found.imitation))
        may_change = has_changed or verdict(found, self._settings).will_learn is not False
        later = sum(is_due(step, last_step=steps) for step in range(1, steps + 1)) if may_change else 0
        return 1 + later if self._held_out else 0

    def parts(self) -> dict[str, Outlay]:
        found, imitating = self._found, self.imitation_steps
        ordinary = self._settings.steps - imitating
        first = min(ordinary, 1) if self._length.waits_for_failure or not imitating else 0
        sampled, greedy = self._later(self._sampled, self._settings.group_size or 1), self._later(self._greedy, 1)
        evaluations = [self._greedy, *[greedy] * (self.evaluations - 1)]
        unsolved = fmean(not found.passed(group) for played in found.largest for group in played.groups)
        early_learning = total(self._learning_from_attempts(), self._imitating(unsolved * self._settings.batch_size))
        late_learning, left = early_learning, unsolved
        if imitating and self._settings.improves_weights:
            left = LEFT_TO_LEARN
            late_learning = self._imitating(left * (self._step_episodes + self._settings.batch_size))
        imitated = self._per_step * imitating
        guided = imitated + self._settings.batch_size * (unsolved * first + left * (ordinary - first))
        return {
            "start": Outlay(found.startup_seconds),
            "evaluations": total(*(rate.of(self._held_out) for rate in evaluations)),
            "attempts": total(
                self._sampled.of(self._step_episodes).times(first),
                sampled.of(self._step_episodes).times(ordinary - first),
                self._greedy.of(self._settings.batch_size).times(min(imitating, 1)),
                greedy.of(self._settings.batch_size).times(max(imitating - 1, 0)),
            ),
            "guidance": self._guided.of(min(guided, self._length.guided)) if self._guided else Outlay(),
            "learning": total(
                early_learning.times(first),
                late_learning.times(ordinary - first),
                self._imitating(self._per_step).times(imitating),
            ),
        }

    def _later(self, rate: Rate, sharing: int) -> Rate:
        """Once the policy replies as its guidance does, and its prompt has grown. `sharing` episodes read that once."""
        found = self._found
        if found.guided and self._guided and self.imitation_steps and self._settings.improves_weights:
            ratio = _reply_length(found.guided.episodes) / max(_reply_length(found.samples), 1)
            agents = 0.0 if self._settings.teacher else min(self._guided.work, rate.work)  # no model had a part in it
            wait = min(self._guided.wait, rate.wait)
            rate = replace(rate, wait=wait + (rate.wait - wait) * ratio, work=agents + (rate.work - agents) * ratio)
        if prompted := self._prompted:
            work = rate.work + (prompted.work - self._greedy.work) / sharing
            rate = replace(rate, wait=prompted.wait, work=max(work, 0.0), cost=prompted.cost)
        return rate

    def _learning_from_attempts(self) -> Outlay:
        """The work is in the groups with signal, and more of them have some where they are larger than the trial's."""
        found, size = self._found, self._found.largest[0].group_size
        trained = sum(played.trained * len(played.groups[0]) for played in found.sampled)
        if not (trained and self._settings.improves_weights):
            return _learning(found.update, 1)
        share = found.signal_share or trained / len(found.samples)
        share = 1 - (1 - share) ** max(1, ((self._settings.group_size or 1) - 1) / max(size - 1, 1))
        return _learning(found.update, share * self._step_episodes / trained)

    def _imitating(self, episodes: float) -> Outlay:
        found = self._found
        if not (episodes and found.guided and found.imitation):
            return Outlay()
        return _learning(found.imitation, episodes / found.guided_tasks)
