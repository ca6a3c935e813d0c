"""A run's stored evaluations, task by task, for comparing it with other runs."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from statistics import fmean

from msgspec.structs import replace

from lightning_rl.records import Episode, Phase, Status
from lightning_rl.store import Store
from lightning_rl.store.history import Evaluation
from lightning_rl.versions.conditions import fingerprint


@dataclass(frozen=True)
class TaskResults:
    """Of one evaluation, by task id."""

    rewards: dict[str, float]  # the mean of the task's scored episodes
    openings: dict[str, str]  # a checksum of the messages of its first call
    unscored: int

    def ids_by_opening(self) -> dict[str, str]:
        """What tells tasks apart where ids mean nothing, as between two files. Tasks that open alike are left out."""
        counts = Counter(self.openings.values())
        return {opening: task for task, opening in self.openings.items() if counts[opening] == 1}


def evaluations(store: Store) -> list[Evaluation]:
    """Those made while it learnt, and then those of `eval`."""
    return store.state.evaluations.read() + store.state.other_evaluations.read()


def _episodes(store: Store, entry: Evaluation) -> list[Episode]:
    """Each one's last attempt. An earlier release did not name its evaluations, so there it is the version's latest."""
    of_version = list(store.episodes_where("phase = ? AND policy_version = ?", Phase.EVAL, entry["policy_version"]))
    named = [(episode.group_id.removeprefix("eval/").partition("/")[0], episode) for episode in of_version]
    alike = [name for name, _ in named if name.startswith(entry.get("conditions") or "")]
    wanted = entry.get("name") or next(reversed(alike), None)
    played = (episode for name, episode in named if name == wanted and episode.status != Status.INTERRUPTED)
    return list({(episode.group_id, episode.member): episode for episode in played}.values())


def task_results(store: Store, entry: Evaluation) -> TaskResults:
    setup = entry.get("setup")
    weights = setup["settings"].get("reward_weights", {}) if setup else store.state.reward_weights
    rewards, openings, tasks = defaultdict[str, list[float]](list), dict[str, str](), set()
    for episode in (store.with_details(each, weights) for each in _episodes(store, entry)):
        tasks.add(episode.task_id)
        own = [reward for reward in episode.rewards if reward.name != "thumbs"]  # which came after the evaluation
        if (score := replace(episode, rewards=own).score(weights)) is not None:
            rewards[episode.task_id].append(score)
            if first := next((call for call in episode.calls if not call.is_aside), None):
                openings[episode.task_id] = fingerprint(first.messages)
    return TaskResults({task: fmean(own) for task, own in rewards.items()}, openings, len(tasks) - len(rewards))
