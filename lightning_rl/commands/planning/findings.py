"""What a trial measured. The advice and the forecast are worked out from this alone."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import combinations
from statistics import fmean

from lightning_rl.episodes.successes import plain_score
from lightning_rl.learning.improver import Groups
from lightning_rl.records import Episode
from lightning_rl.store.history import Step
from lightning_rl.text import as_text


def replies(episode: Episode) -> tuple[str, ...]:
    """All that the model said in it. The ids of tool calls are made up afresh, and calls may end in any order."""
    said = []
    for reply in (call.response for call in episode.calls if call.response and not call.is_aside):
        tools = [each.get("function") for each in reply.get("tool_calls") or []]
        said.append(as_text([reply.get("reasoning"), reply.get("content"), tools]))
    return tuple(sorted(said))


@dataclass(frozen=True)
class Round:
    """Episodes that were started together."""

    groups: Groups
    seconds: float
    cost: float  # US dollars
    with_signal: int = 0  # groups in which different replies had different advantages
    trained: int = 0  # those, and the groups in which the same replies did

    @property
    def episodes(self) -> list[Episode]:
        return [episode for group in self.groups for episode in group]

    @property
    def group_size(self) -> int:
        return sum(not episode.parent_id for episode in self.groups[0])


@dataclass(frozen=True)
class Update:
    """One step of the loop, on episodes that had already been played."""

    record: Step
    seconds: float  # with putting its version into service
    cost: float
    has_changed: bool  # whether it made a version


@dataclass
class Findings:
    """A part that the trial had no need or no time for is None."""

    startup_seconds: float
    first: Episode  # it ran alone
    weights: dict[str, float]  # of the rewards
    mark: float = 0.5  # a success scores more
    sampled: list[Round] = field(default_factory=list)  # in groups, as training samples them
    greedy: Round | None = None  # one episode of each task, as an evaluation decodes it
    guided: Round | None = None  # only those that succeeded
    guided_tasks: int = 0  # that were tried
    nonsense: list[Episode] = field(default_factory=list)  # in which every reply was the same useless one
    repeated: list[Episode] = field(default_factory=list)  # the same again, to see whether the scores are
    reference: str | None = None  # a task field that the reward accepts as the model's reply
    by_reference: list[Episode] = field(default_factory=list)  # that show it
    chance: float | None = None  # that an attempt says such a reference word for word
    update: Update | None = None  # on the sampled episodes
    imitation: Update | None = None  # on the guided ones
    prompted: Round | None = None  # like `greedy`, with what those updates added to the prompt

    def score(self, episode: Episode) -> float:
        return plain_score(episode, self.weights)

    def passed(self, episodes: list[Episode]) -> int:
        return sum(self.score(episode) > self.mark for episode in episodes)

    @property
    def samples(self) -> list[Episode]:
        """Without branches, which begin where they were chosen to."""
        return [self.first, *(each for played in self.sampled for each in played.episodes if not each.parent_id)]

    @property
    def attempts(self) -> list[Episode]:
        """All of the untrained policy's own."""
        return self.samples + (self.greedy.episodes if self.greedy else [])

    @property
    def pass_rate(self) -> float:
        return self.passed(self.samples) / len(self.samples)

    @property
    def largest(self) -> list[Round]:
        """The rounds whose groups come nearest to the run's."""
        size = max(played.group_size for played in self.sampled)
        return [played for played in self.sampled if played.group_size == size]

    @property
    def signal_share(self) -> float:
        return sum(each.with_signal for each in self.largest) / sum(len(each.groups) for each in self.largest)

    @property
    def has_signal(self) -> bool:
        """Shaping alone tells episodes apart too, but teaches nothing of the task."""
        scores = {self.score(each) for each in self.samples if each.reward is not None and not each.fault}
        return any(each.with_signal for each in self.sampled) and (len(scores) > 1 or self.pass_rate > 0)

    def gaps(self, same_replies: bool) -> list[float]:
        """Between the scores of each two episodes of one task. Those that failed or have no score are left out."""
        by_task = defaultdict[str, list[tuple[tuple[str, ...], float]]](list)
        for episode in self.attempts + self.nonsense + self.repeated:
            if math.isfinite(score := self.score(episode)) and not episode.fault:
                by_task[episode.task_id].append((replies(episode), score))
        pairs = (pair for scored in by_task.values() for pair in combinations(scored, 2))
        return [
            0.0 if math.isclose(one, other) else abs(one - other)
            for (ours, one), (theirs, other) in pairs
            if (ours == theirs) == same_replies
        ]

    @property
    def is_mostly_noise(self) -> bool:
        """Whether the same replies score over half as far apart as different ones do, or as a reference gains."""
        if not any(noise := self.gaps(same_replies=True)):
            return False
        gain = self.passed(self.by_reference) / len(self.by_reference) - self.pass_rate if self.by_reference else 0
        return 2 * fmean(noise) > max(fmean(self.gaps(same_replies=False) or [0]), gain)
