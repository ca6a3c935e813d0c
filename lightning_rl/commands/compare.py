"""`compare`: runs against the first of them, on the tasks that both were evaluated on."""

import json
import math
import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from lightning_rl.errors import InputError
from lightning_rl.observe.differences import differing_settings
from lightning_rl.observe.evaluated import TaskResults, evaluations, task_results
from lightning_rl.records import Json
from lightning_rl.store import Store
from lightning_rl.store.history import Evaluation
from lightning_rl.system.logs import brief, duration, figure
from lightning_rl.text import as_text, printable
from lightning_rl.versions import intervals

LISTED_TASKS, WIDEST_SETTING = 8, 40
_OF_THE_REWARD = ("reward", "answer", "expected_field", "reward_weights", "failure_reward", "shaping")


class StoredRun(NamedTuple):
    """What is compared of one."""

    name: str
    folder: Path
    wanted_version: int
    evaluations: list[Evaluation]  # of one version, oldest first
    settings: Json
    outlay: Json


class _Side(NamedTuple):
    """A run, by one of its evaluations."""

    run: StoredRun
    entry: Evaluation
    tasks: TaskResults

    def checksum(self, of: str) -> str | None:
        return setup["checksums"][of] if (setup := self.entry.get("setup")) else None

    @property
    def deciding(self) -> Json:
        return setup["settings"] if (setup := self.entry.get("setup")) else {}


def compare(arguments: Namespace) -> int:
    names = list(dict.fromkeys(arguments.run_dirs))
    runs = [read(name, *_folder_and_version(name)) for name in names]
    if len(runs) == 1 and runs[0].wanted_version:
        runs.insert(0, read(f"{runs[0].folder}@0", runs[0].folder, 0))
    if len(runs) == 1:
        raise InputError(f"{names[0]} has no trained version to compare with its start. Name a second run.")
    if lacking := next((run for run in runs if not run.evaluations), None):
        raise InputError(f"{lacking.name} has not been evaluated. Run: lightning-rl eval --run-dir {lacking.folder}")
    result = compared(runs)
    print(json.dumps(result) if arguments.json else as_lines(result))
    return 0


def _folder_and_version(name: str) -> tuple[Path, int | None]:
    found = re.fullmatch(r"(.+)@([0-9]{1,9})", name)
    return (Path(found[1]), int(found[2])) if found and not Path(name).exists() else (Path(name), None)


def read(name: str, folder: Path, version: int | None = None) -> StoredRun:
    """By default the version in service, or if that was never evaluated, the latest that was."""
    with closing(Store(folder)) as store:
        entries, status, settings = evaluations(store), store.status(), store.state.settings
    wanted = status["served_version"] if version is None else version
    known = sorted({entry["policy_version"] for entry in entries})
    if version is not None and version not in known:
        raise InputError(
            f"Version {version} of {folder} has not been evaluated. These have: {as_text(known)[1:-1] or 'none'}. "
            f"Run: lightning-rl eval --run-dir {folder} --set version={version}"
        )
    chosen = wanted if wanted in known else max(known, default=None)
    outlay = {"steps": status["step"], "seconds": sum(step["seconds"] for step in status["steps"]), **status["usage"]}
    return StoredRun(name, folder, wanted, [e for e in entries if e["policy_version"] == chosen], settings, outlay)


def _tasks_checksum(entry: Evaluation) -> str | None:
    return setup["checksums"]["tasks"] if (setup := entry.get("setup")) else None


def _sides(runs: list[StoredRun]) -> Iterator[_Side]:
    """Each run's latest evaluation on the set of tasks that the most runs have."""

    def runs_that_share(entry: Evaluation) -> int:
        return sum(_tasks_checksum(entry) in map(_tasks_checksum, run.evaluations) for run in runs)

    favourite = _tasks_checksum(max(reversed(runs[0].evaluations), key=runs_that_share))
    for run in runs:
        entry = max(reversed(run.evaluations), key=lambda each: _tasks_checksum(each) == favourite)
        with closing(Store(run.folder)) as store:
            yield _Side(run, entry, task_results(store, entry))


def _have_same_tasks(side: _Side, base: _Side) -> bool:
    same_conditions = "conditions" in base.entry and side.entry.get("conditions") == base.entry["conditions"]
    return same_conditions or (side.checksum("tasks") is not None and side.checksum("tasks") == base.checksum("tasks"))


def _difference(side: _Side, base: _Side) -> Json | None:
    if _have_same_tasks(side, base):
        pairs = [(task, task) for task in side.tasks.rewards if task in base.tasks.rewards]
    else:
        theirs = base.tasks.ids_by_opening()
        pairs = [(task, theirs[opening]) for opening, task in side.tasks.ids_by_opening().items() if opening in theirs]
    if not pairs:
        return None
    rewards = {ours: (side.tasks.rewards[ours], base.tasks.rewards[other]) for ours, other in pairs}
    new, old = map(list, zip(*rewards.values(), strict=True))
    mean, low, high = intervals.of_difference(new, old, risk=0.025, paired=True)
    changes = {task: a - b for task, (a, b) in rewards.items() if not math.isclose(a, b)}
    by_size = sorted(changes, key=lambda task: (-abs(changes[task]), len(task), task))
    return {
        "tasks": len(pairs),
        "mean": mean,
        "interval": [low, high] if len(pairs) > 1 else None,
        "won": [task for task in by_size if changes[task] > 0],
        "lost": [task for task in by_size if changes[task] < 0],
    }


def _warnings(side: _Side, base: _Side) -> Iterator[str]:
    name, both, version = side.run.name, f"{side.run.name} and {base.run.name}", side.entry["policy_version"]
    if version != side.run.wanted_version:
        yield f"Version {side.run.wanted_version} of {name} has not been evaluated, so version {version} is shown."
    if side.entry.get("stopped_at_max_cost"):
        yield f"The evaluation of {name} stopped at --max-cost, before its last task."
    if side.tasks.unscored:
        yield f"{name} has no score for {side.tasks.unscored} of its tasks, which are left out."
    if not (side.tasks.rewards or side.tasks.unscored):
        yield f"The episodes of the evaluation of {name} have been deleted."
    if side is base or ("conditions" in base.entry and side.entry.get("conditions") == base.entry["conditions"]):
        return
    if not (side.entry.get("setup") and base.entry.get("setup")):
        yield f"An earlier release did not record whether {both} have the same tasks and reward. Evaluate them again."
        return
    if not _have_same_tasks(side, base):
        yield (
            f"{both} were evaluated on different tasks, so only those that open with the same messages are paired. "
            "For all of them, `eval` each run with the same --tasks."
        )
    changed = {key for key in side.deciding | base.deciding if side.deciding.get(key) != base.deciding.get(key)}
    rewards_own = {Path(each).stem for key in ("reward", "shaping") for each in side.deciding.get(key, [])}
    causes = sorted(changed & {*_OF_THE_REWARD, *rewards_own})
    if causes := causes or ["the reward's file"] * (side.checksum("reward") != base.checksum("reward")):
        yield f"{both} have different rewards, so their scores may not mean the same. See: {', '.join(causes)}."
    elif others := sorted(changed) + ["the agent"] * (side.checksum("agent") != base.checksum("agent")):
        yield f"The evaluations of {both} also differ in: {', '.join(others)}."


def compared(runs: list[StoredRun]) -> Json:
    evaluated = [run for run in runs if run.evaluations]
    sides = list(_sides(evaluated)) if evaluated else []
    warnings = [f"{run.name} has not been evaluated, and is left out." for run in runs if not run.evaluations]
    return {
        "runs": [
            {
                "name": side.run.name,
                "run_dir": str(side.run.folder),
                **{key: side.entry.get(key) for key in ("policy_version", "reward", "interval", "per_episode")},
                "difference": None if side is sides[0] else _difference(side, sides[0]),
                **side.run.outlay,
            }
            for side in sides
        ],
        "settings": differing_settings({run.name: run.settings for run in evaluated}),
        "warnings": warnings + [warning for side in sides for warning in _warnings(side, sides[0])],
    }


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _score_cells(run: Json, is_first: bool) -> list[str]:
    if not (paired := run["difference"]):
        return ["", "", "", "", ""] if is_first else ["0", "-", "-", "-", "-"]
    bounds = "{:+.3f} to {:+.3f}".format(*paired["interval"]) if paired["interval"] else "-"
    return [str(paired["tasks"]), f"{paired['mean']:+.3f}", bounds, str(len(paired["won"])), str(len(paired["lost"]))]


def _cost_cells(run: Json) -> list[str]:
    each = run["per_episode"]
    episode = [f"{each['tokens']:,.0f}", f"${1000 * each['cost']:.2f}" if each["cost"] else "-"] if each else ["-", "-"]
    return [str(run["steps"]), duration(run["seconds"]), f"${run['cost']:.4f}" if run["cost"] else "-", *episode]


def _conclusion(run: Json, first: str) -> str:
    if not (paired := run["difference"]):
        return f"{run['name']} shares no scored task with {first}."
    low, high = paired["interval"] or (0, 0)
    verdict = "is better than" if low > 0 else "is worse than" if high < 0 else "cannot be told apart from"
    lines = [f"{run['name']} {verdict} {first}."]
    for kind in (kind for kind in ("won", "lost") if paired[kind]):
        more = f", and {left:,} more" if (left := len(paired[kind]) - LISTED_TASKS) > 0 else ""
        lines.append(f"  Tasks {kind}: {', '.join(brief(task, 40) for task in paired[kind][:LISTED_TASKS])}{more}")
    return "\n".join(lines)


def as_lines(result: Json) -> str:
    runs, paragraphs = result["runs"], list[str]()
    if runs:
        scores = [["run", "version", "reward", "paired", "difference", "95% interval", "won", "lost"]] + [
            [run["name"], str(run["policy_version"]), figure(run["reward"]), *_score_cells(run, run is runs[0])]
            for run in runs
        ]
        costs = [["run", "steps", "their time", "spent", "tokens an episode", "1,000 episodes"]]
        paragraphs += [_table(scores), _table(costs + [[run["name"], *_cost_cells(run)] for run in runs])]
    if settings := result["settings"]:
        rows = [["", *(run["name"] for run in runs)]]
        rows += [[name, *map(_setting, by_run.values())] for name, by_run in settings.items()]
        paragraphs.append(_table(rows if len(settings) > len(runs) else list(map(list, zip(*rows, strict=True)))))
    paragraphs.append("\n".join(_conclusion(run, runs[0]["name"]) for run in runs[1:]))
    paragraphs.append("\n".join(f"Warning: {warning}" for warning in result["warnings"]))
    return printable("\n\n".join(filter(None, paragraphs)))


def _setting(value: Any) -> str:
    """A long path is told from another by its end."""
    if isinstance(value, str) and value.startswith("/") and len(value) > WIDEST_SETTING:
        return f"...{value[3 - WIDEST_SETTING :]}"
    return "-" if value is None else brief(as_text(value), WIDEST_SETTING)
