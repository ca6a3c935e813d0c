"""What a trial measured. The advice and the forecast are worked out from this alone."""

from dataclasses import dataclass, field

from lightning_rl.episodes.successes import plain_score
from lightning_rl.learning.improver import Groups
from lightning_rl.records import Episode
from lightning_rl.store.history import Step


@dataclass(frozen=True)
class Round:
    """Episodes that were started together."""

    groups: Groups
    seconds: float
    cost: float  # US dollars
    with_signal: int = 0  # of the groups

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
