"""What one evaluation found, task by task."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from statistics import fmean

from lightning_rl.store import Store, queries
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


def task_results(store: Store, entry: Evaluation) -> TaskResults:
    """The first release kept neither name nor conditions, so there they are those of the version's latest."""
    version = entry["policy_version"]
    name = entry["name"] if "name" in entry else queries.latest_evaluation(store, version, "")
    rows = queries.results(store, name, version) if name else []
    rewards, openings = defaultdict[str, list[float]](list), dict[str, str]()
    for row in (row for row in rows if row["reward"] is not None):
        rewards[task := row["task_id"]].append(row["reward"])
        if task not in openings and (episode := store.episode(row["id"])):
            calls = store.with_details(episode, {}).calls
            if first := next((call for call in calls if not call.is_aside), None):
                openings[task] = fingerprint(first.messages)
    unscored = len({row["task_id"] for row in rows}) - len(rewards)
    return TaskResults({task: fmean(own) for task, own in rewards.items()}, openings, unscored)
