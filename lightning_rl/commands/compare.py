"""`compare`: runs against the first of them, on the tasks that both were evaluated on."""

import json
import math
import re
import shlex
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from lightning_rl.commands.compare_report import as_lines, shortened
from lightning_rl.commands.sweep_folders import runs_in
from lightning_rl.errors import InputError
from lightning_rl.observe.differences import differing_settings
from lightning_rl.observe.evaluations import are_alike, everything
from lightning_rl.observe.task_results import TaskResults, task_results
from lightning_rl.records import Json
from lightning_rl.store import Store, queries
from lightning_rl.store.history import Evaluation, RunStatus
from lightning_rl.text import as_text
from lightning_rl.versions import intervals

_OF_THE_REWARD = ("reward", "answer", "expected_field", "reward_weights", "failure_reward", "shaping")


class StoredRun(NamedTuple):
    """What is compared of one."""

    name: str
    folder: Path
    wanted_version: int
    evaluations: list[Evaluation]  # of one version, oldest first
    settings: Json
    deciding: Json | None  # those of them that decide a score, as an evaluation's setup has them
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
    named = {
        (folder.resolve(), version): (f"{folder}{'' if version is None else f'@{version}'}", folder, version)
        for given, version in map(_folder_and_version, arguments.run_dirs)
        for folder in runs_in(given)
    }
    runs = [read(*each) for each in named.values()]
    if len(runs) == 1 and runs[0].wanted_version:
        runs.insert(0, read(f"{runs[0].folder}@0", runs[0].folder, 0))
    if len(runs) == 1:
        raise InputError(f"{runs[0].name} has no trained version to compare with its start. Name a second run.")
    if lacking := next((run for run in runs if not run.evaluations), None):
        raise InputError(f"{lacking.name} has not been evaluated. Run: lightning-rl eval --run-dir {lacking.folder}")
    result = compared(runs)
    print(json.dumps(result) if arguments.json else as_lines(result))
    return 0


def _folder_and_version(name: str) -> tuple[Path, int | None]:
    found = re.fullmatch(r"(.+)@([0-9]{1,9})", name)
    return (Path(found[1]), int(found[2])) if found and not Path(name).exists() else (Path(name), None)


def _outlay(store: Store, status: RunStatus, version: int | None) -> Json:
    """The whole run's, or what it took to make that version."""
    steps, usage = status["steps"], status["usage"]
    if version is not None:
        made = (place for place, step in enumerate(steps, 1) if version and step["policy_version"] == version)
        steps = steps[: next(made, 0)]
        until_then = """SELECT sum(input_tokens), sum(output_tokens), sum(cost) FROM calls
            WHERE episode_id IN (SELECT id FROM episodes
                WHERE seq <= (SELECT max(seq) FROM episodes WHERE trained_step <= :step))"""
        ((inputs, outputs, cost),) = queries.select(store, until_then, step=steps[-1]["step"] if steps else 0)
        usage = {"input_tokens": int(inputs or 0), "output_tokens": int(outputs or 0), "cost": cost or 0.0}
    return {"steps": steps[-1]["step"] if steps else 0, "seconds": sum(step["seconds"] for step in steps), **usage}


def read(name: str, folder: Path, version: int | None = None) -> StoredRun:
    """By default the version in service, or if that was never evaluated, the latest that was."""
    with closing(Store(folder)) as store:
        entries, status, settings = everything(store), store.status(), store.state.settings
        outlay = _outlay(store, status, version)
        # A run that has not learnt has the settings of its latest `eval`.
        setup = store.state.conditions.setup or (status["evals"][-1].get("setup") if status["evals"] else None)
    wanted = status["served_version"] if version is None else version
    known = sorted({entry["policy_version"] for entry in entries})
    if version is not None and version not in known:
        raise InputError(
            f"Version {version} of {folder} has not been evaluated. These have: {as_text(known)[1:-1] or 'none'}. "
            f"Run: lightning-rl eval --run-dir {folder} --set version={version}"
        )
    chosen = wanted if wanted in known else max(known, default=None)
    of_version = [entry for entry in entries if entry["policy_version"] == chosen]
    of_version.sort(key=lambda entry: "stopped_at_max_cost" in entry)  # those of `eval`, which came after the run's
    return StoredRun(name, folder, wanted, of_version, settings, setup["settings"] if setup else None, outlay)


def _unlike_its_run(run: StoredRun, entry: Evaluation) -> list[str]:
    setup = entry.get("setup")
    return _differing(setup["settings"], run.deciding) if setup and run.deciding is not None else []


def _differing(one: Json, other: Json) -> list[str]:
    return sorted(key for key in one | other if one.get(key) != other.get(key))


def _chosen_evaluations(runs: list[StoredRun]) -> list[Evaluation]:
    """One of each run: on the latest tasks that the most runs have, and there under the conditions that most have."""
    entries = [entry for run in runs for entry in run.evaluations]
    checksums = {
        each.get("conditions"): setup["checksums"]["tasks"] for each in entries if (setup := each.get("setup"))
    }

    def tasks(entry: Evaluation) -> str | None:
        return checksums.get(entry.get("conditions"), entry.get("conditions"))

    def best(run: StoredRun, like: Evaluation, alike_first: bool) -> Evaluation:
        def rank(entry: Evaluation) -> tuple[bool, bool, int, bool, bool]:
            sharing = sum(any(are_alike(entry, each) for each in other.evaluations) for other in runs)
            is_whole, is_own = not entry.get("stopped_at_max_cost"), not _unlike_its_run(run, entry)
            return tasks(entry) == tasks(like), alike_first and are_alike(entry, like), sharing, is_whole, is_own

        return max(reversed(run.evaluations), key=rank)

    candidates = [entry for entry in runs[0].evaluations if best(runs[0], entry, alike_first=False) is entry]
    base = max(reversed(candidates), key=lambda it: sum(tasks(it) in map(tasks, run.evaluations) for run in runs))
    return [best(run, base, alike_first=True) for run in runs]


def _sides(runs: list[StoredRun]) -> Iterator[_Side]:
    for run, entry in zip(runs, _chosen_evaluations(runs), strict=True):
        with closing(Store(run.folder)) as store:
            yield _Side(run, entry, task_results(store, entry))


def _have_same_conditions(side: _Side, base: _Side) -> bool:
    return "conditions" in base.entry and side.entry.get("conditions") == base.entry["conditions"]


def _have_same_tasks(side: _Side, base: _Side) -> bool:
    ours, theirs = side.checksum("tasks"), base.checksum("tasks")
    return _have_same_conditions(side, base) or (ours is not None and ours == theirs)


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


def _warnings_about(side: _Side) -> Iterator[str]:
    name, version = side.run.name, side.entry["policy_version"]
    if version != side.run.wanted_version:
        yield f"Version {side.run.wanted_version} of {name} has not been evaluated, so version {version} is shown."
    if side.entry.get("stopped_at_max_cost"):
        yield f"The evaluation of {name} stopped at --max-cost, before its last task."
    if failed := side.entry.get("failed", 0) + side.entry.get("timed_out", 0):
        yield (
            f"In the evaluation of {name}, {failed} of {side.entry['episodes']} episodes failed or timed out. "
            f"To see why: lightning-rl ui {shlex.quote(str(side.run.folder))}"
        )
    if unlike := _unlike_its_run(side.run, side.entry):
        used, own = (
            {key: shortened(of.get(key, "the default")) for key in unlike}
            for of in (side.deciding, side.run.deciding or {})
        )
        values = (f"{key} was {used[key]}, not {own[key]}" for key in unlike)
        yield f"{name} was not evaluated with its own settings: {'; '.join(values)}."
    if side.tasks.unscored:
        yield f"{name} has no score for {side.tasks.unscored} of its tasks, which are left out."
    if not (side.tasks.rewards or side.tasks.unscored):
        yield f"The episodes of the evaluation of {name} have been deleted."


def _warnings_about_pair(side: _Side, base: _Side) -> Iterator[str]:
    if side is base or _have_same_conditions(side, base):
        return
    both = f"{side.run.name} and {base.run.name}"
    if not (side.entry.get("setup") and base.entry.get("setup")):
        yield f"An earlier release did not record whether {both} have the same tasks and reward. Evaluate them again."
        return
    if not _have_same_tasks(side, base):
        yield (
            f"{both} were evaluated on different tasks, so only those that open with the same messages are paired. "
            "For all of them, `eval` each run with the same --tasks."
        )
    changed = set(_differing(side.deciding, base.deciding))
    rewards_own = {
        Path(each).stem
        for key in ("reward", "shaping")
        for each in side.deciding.get(key, []) + base.deciding.get(key, [])
    }
    causes = sorted(changed & {*_OF_THE_REWARD, *rewards_own})
    if causes := causes or ["the reward's file"] * (side.checksum("reward") != base.checksum("reward")):
        yield f"{both} have different rewards, so their scores may not mean the same. See: {', '.join(causes)}."
    if others := sorted(changed - {*causes}) + ["the agent"] * (side.checksum("agent") != base.checksum("agent")):
        yield f"The evaluations of {both} also differ in: {', '.join(others)}."


def compared(runs: list[StoredRun]) -> Json:
    evaluated = [run for run in runs if run.evaluations]
    sides = list(_sides(evaluated)) if evaluated else []
    warnings = [f"{run.name} has not been evaluated, and is left out." for run in runs if not run.evaluations]
    for side in sides:
        warnings += [*_warnings_about(side), *_warnings_about_pair(side, sides[0])]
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
        "warnings": warnings,
    }
