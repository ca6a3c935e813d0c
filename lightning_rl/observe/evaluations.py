"""A run's evaluations, which of them may be compared, and what each found task by task."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from statistics import fmean

from lightning_rl.store import Store, queries
from lightning_rl.store.history import Evaluation
from lightning_rl.versions.conditions import fingerprint


def are_alike(one: Evaluation, other: Evaluation) -> bool:
    """Whether they had the same tasks, agent, reward and caps, and went through all the tasks."""
    is_known = "conditions" in one and one["conditions"] == other.get("conditions")
    return one is other or (is_known and not (one.get("stopped_at_max_cost") or other.get("stopped_at_max_cost")))


def comparable(evals: list[Evaluation]) -> list[Evaluation]:
    """Those that were made under the conditions of the latest."""
    return [each for each in evals if are_alike(each, evals[-1])]


def named(store: Store, entry: Evaluation) -> Evaluation:
    """Earlier releases did not keep the name. If they kept the conditions, its episodes tell it."""
    if "name" not in entry and "conditions" in entry:
        entry["name"] = queries.latest_evaluation(store, entry["policy_version"], entry["conditions"]) or ""
    return entry


def everything(store: Store) -> list[Evaluation]:
    """Those that `eval` added, and then the run's own."""
    return [named(store, each) for each in store.state.other_evaluations.read() + store.state.evaluations.read()]


def main_result(evals: list[Evaluation], served: int) -> Evaluation | None:
    """That of the version in service, under the latest conditions. If it has none, the latest."""
    alike = comparable(evals)[::-1]
    return next((each for each in alike if each["policy_version"] == served), alike[0] if alike else None)


def baseline(evals: list[Evaluation], result: Evaluation) -> Evaluation | None:
    """What it gained on: the earliest version that was evaluated like it, if that is not its own."""
    earlier = [each for each in evals if are_alike(each, result) and each["policy_version"] < result["policy_version"]]
    return min(reversed(earlier), key=lambda each: each["step"], default=None)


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
