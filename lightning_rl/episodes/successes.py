"""What counts as a success, and the training tasks that have one."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from lightning_rl.config import RewardSettings
from lightning_rl.records import NOT_THE_POLICYS, Call, Episode, Phase, Status
from lightning_rl.store import Store


def pass_mark(success_above: float | None, highest_score: float) -> float:
    """A success scores more than this. By default half of full marks, which are 1 unless some episode has had more."""
    return max(1.0, highest_score) / 2 if success_above is None else success_above


def plain_score(episode: Episode, weights: dict[str, float]) -> float:
    """Without shaping, which says how an episode went and not whether it was right."""
    plain = replace(episode, rewards=[each for each in episode.rewards if not each.shaped])
    ran_elsewhere = episode.phase in (Phase.LIVE, Phase.IMPORTED)
    score = plain.score(weights, with_calls=ran_elsewhere) if episode.status == Status.COMPLETED else None
    return -math.inf if score is None else score


def own_calls(episode: Episode) -> list[Call]:
    """Those whose replies its learning agents got."""
    answered = (call for call in episode.calls if call.delivered and not call.choice)
    return [call for call in answered if call.skipped not in NOT_THE_POLICYS]


class Successes:
    """Each training task's latest success, whether it was guided or not. It takes no notice of held-out episodes."""

    def __init__(self, settings: RewardSettings, store: Store, texts: dict[str, str], since: float) -> None:
        """`texts` has what the agent is told of each task. Stored episodes that began before `since` do not count."""
        self._store, self._texts, self.since = store, texts, since
        self._weights, self._success_above = settings.reward_weights, settings.success_above
        self._highest_score = 0.0
        self._latest: dict[str, str] = {}  # episodes' ids, by task
        self._tasks_by_word: dict[str, set[str]] = defaultdict(set)  # the solved ones
        self._lengths: dict[str, int] = {}  # in distinct words
        stored = list(store.episodes_where("phase = ? AND started >= ?", Phase.TRAIN, since))
        self.note(replace(episode, rewards=store.rewards(episode.id)) for episode in stored)

    def _score(self, episode: Episode) -> float:
        return plain_score(episode, self._weights)

    @property
    def mark(self) -> float:
        return pass_mark(self._success_above, self._highest_score)

    def has_passed(self, episode: Episode) -> bool:
        return self._score(episode) > self.mark

    def note(self, episodes: Iterable[Episode]) -> None:
        episodes = [each for each in episodes if each.phase == Phase.TRAIN and each.task_id in self._texts]
        self._highest_score = max([self._highest_score, *map(self._score, episodes)])
        for episode in filter(self.has_passed, episodes):
            self._latest[episode.task_id] = episode.id
            self._lengths[episode.task_id] = len(words := _words(self._texts[episode.task_id]))
            for word in words:
                self._tasks_by_word[word].add(episode.task_id)

    def of(self, task_id: str) -> Episode | None:
        """With only the replies that its learning agents got."""
        if task_id not in self._latest or not (episode := self._store.episode(self._latest[task_id])):
            return None
        episode = self._store.with_details(episode, self._weights)
        return replace(episode, calls=own_calls(episode))

    def similar_to(self, task_id: str, count: int) -> list[Episode]:
        """Those of other tasks, the nearest first. A shared word counts for more the rarer it is."""
        nearness: dict[str, float] = defaultdict(float)
        for word in sorted(_words(self._texts[task_id])):
            others = self._tasks_by_word.get(word, set())
            for other in others - {task_id}:
                nearness[other] += math.log(1 + len(self._latest) / len(others)) / math.sqrt(self._lengths[other])
        nearest = sorted(nearness, key=lambda other: (-nearness[other], other))[:count]
        return [episode for episode in map(self.of, nearest) if episode]


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))
