"""What the pages lay side by side: a group, a task under two versions, and two evaluations task by task."""

from collections import defaultdict
from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

from lightning_rl.episodes.successes import pass_mark
from lightning_rl.errors import InputError
from lightning_rl.observe import evaluations
from lightning_rl.observe.dashboard import asking, summaries
from lightning_rl.observe.dashboard.asking import Missing, Query, known_episode
from lightning_rl.observe.dashboard.transcripts import transcript
from lightning_rl.records import Episode, Json, Phase
from lightning_rl.store import Store, queries
from lightning_rl.store.connection import Row
from lightning_rl.store.history import Evaluation

CALLS, CELLS, EPISODES, PER_SIDE, TASKS = 12, 100, 64, 8, 100
"""The most that one page shows."""


class Change(NamedTuple):
    """A task's mean reward in two evaluations."""

    task_id: str
    before: float | None
    after: float | None
    episode_id: str  # the one of the later evaluation that scored lowest

    @property
    def gain(self) -> float | None:
        return None if self.before is None or self.after is None else round(self.after - self.before, 12)


def compare(store: Store, query: Query) -> Json:
    if "episode" in query:
        members, size = queries.nearest_in_group(store, known_episode(store, query["episode"]), EPISODES)
        return {"episodes": [_column(store, each) for each in members], "size": size}
    return _task(store, query) if "task" in query else _evaluations(store, query)


def _column(store: Store, episode: Episode) -> Json:
    shown = transcript(store, episode, range((episode.branch_point or 0) + CALLS))
    return shown | {"advantages": queries.advantages(store, episode.id, CELLS)}


def _mean(attempts: list[Row]) -> float | None:
    rewards = [each["reward"] for each in attempts if each["reward"] is not None]
    return fmean(rewards) if rewards else None


def _pair(store: Store, evals: list[Evaluation], query: Query) -> tuple[Evaluation | None, Evaluation | None]:
    """The evaluations that are named as `before` and `after`. By default, those that the overview compares."""
    by_name = {each["name"]: each for each in evals if each.get("name")}
    main = evaluations.main_result(evals, store.state.promoted[-1])
    after = by_name.get(query["after"]) if "after" in query else main
    if not (after and after.get("name")):
        return None, None
    if "before" not in query:
        before = evaluations.baseline(evals, after)
    elif (before := by_name.get(query["before"])) and not evaluations.are_alike(before, after):
        raise InputError("Those two evaluations had other tasks, rewards or settings, so they cannot be compared.")
    return before if before and before.get("name") not in ("", after["name"]) else None, after


def _task(store: Store, query: Query) -> Json:
    """Ids repeat from file to file, so a task is known by its phase, and an evaluated one by its evaluation too."""
    task, phase = query["task"], query.get("phase", Phase.EVAL)
    if phase == Phase.EVAL:
        pair = _pair(store, evaluations.everything(store), query)
        names = [each["name"] for each in pair if each] or [query.get("after", "")]  # one under way has no entry
        sides = [queries.task_results(store, name, task) for name in names]
    else:
        since = store.state.conditions.since if phase == Phase.TRAIN else 0.0
        sides = queries.first_and_latest(store, task, phase, since) or queries.first_and_latest(store, task, phase, 0)
    if not any(sides):
        raise Missing(f"This run has no finished {phase} episode of the task {task!r}.")
    return {
        "sides": [
            {
                "reward": _mean(attempts),
                "size": len(attempts),
                "episodes": [_column(store, known_episode(store, each["id"])) for each in attempts[-PER_SIDE:]],
            }
            for attempts in sides
            if attempts
        ]
    }


def _by_task(store: Store, entry: Evaluation | None) -> dict[str, list[Row]]:
    attempts = defaultdict(list)
    for row in queries.results(store, entry["name"], entry["policy_version"]) if entry else []:
        attempts[row["task_id"]].append(row)
    return attempts


def _evaluations(store: Store, query: Query) -> Json:
    """A page of the tasks of one `kind`, with those that got worse first, and how many there are of each kind."""
    before, after = _pair(store, evals := evaluations.everything(store), query)
    if not after:
        return {"tasks": [], "after": None}
    earlier, changes = _by_task(store, before), list[Change]()
    for task, attempts in _by_task(store, after).items():
        lowest = min(attempts, key=lambda each: (each["reward"] is not None, each["reward"]))
        changes.append(Change(task, _mean(earlier.get(task, [])), _mean(attempts), lowest["id"]))
    changes.sort(key=lambda each: (not each.gain, each.gain or 0, each.after is not None, each.after or 0))
    highest = max((reward for each in changes for reward in (each.before, each.after) if reward is not None), default=0)
    mark = pass_mark(store.state.settings.get("success_above"), highest)
    kinds: dict[str, Callable[[Change], bool]] = {
        "all": lambda each: True,
        "failing": lambda each: each.after is None or each.after <= mark,
        "worse": lambda each: (each.gain or 0) < 0,
        "better": lambda each: (each.gain or 0) > 0,
        "same": lambda each: each.gain == 0,
    }
    kind, first = asking.choice(query, "kind", list(kinds)) or "all", asking.place(query, "first")
    page = list(filter(kinds[kind], changes))[first : first + TASKS]
    rows = summaries.rows(store, [known_episode(store, each.episode_id) for each in page])
    choices = {each["name"]: each for each in evals if each.get("name")}
    return {
        "before": before,
        "after": after,
        "choices": [
            {name: each.get(name) for name in ("name", "policy_version", "step", "reward", "task_file", "model")}
            | {"is_alike": evaluations.are_alike(each, after)}
            for each in choices.values()
        ],
        "served": store.state.promoted[-1],
        "pass_mark": mark,
        "counts": {name: sum(map(is_of_kind, changes)) for name, is_of_kind in kinds.items()},
        "tasks": [
            row | {"before": each.before, "after": each.after, "gain": each.gain}
            for row, each in zip(rows, page, strict=True)
        ],
        "page": TASKS,
    }
