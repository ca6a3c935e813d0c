"""A run's evaluations, and which of them may be compared."""

from lightning_rl.store import Store, queries
from lightning_rl.store.history import Evaluation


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
