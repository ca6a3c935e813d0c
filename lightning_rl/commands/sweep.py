"""A `[sweep]` table: a run of `train` for each combination of its lists, and then their comparison."""

import itertools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_rl.commands import compare, sweep_folders, train
from lightning_rl.commands.settings import resolve, usual_run_dir
from lightning_rl.commands.settings_files import SWEEP, dotted, fixed_by, merged, nested
from lightning_rl.config import Settings
from lightning_rl.engines import template
from lightning_rl.errors import InputError, RunError
from lightning_rl.records import Json
from lightning_rl.system.logs import BOLD, log
from lightning_rl.text import as_text
from lightning_rl.versions.conditions import fingerprint

LONGEST_LABEL, LONGEST_NAME = 40, 200


def _lists(table: Any) -> dict[str, list[Any]]:
    if not isinstance(table, dict):
        raise InputError('[sweep] must be a table of lists, such as credit = ["grpo", "rloo"].')
    for name, values in (lists := dict(dotted(table))).items():
        if not (isinstance(values, list) and values):
            raise InputError(f"sweep.{name} must be a list of the values to try, such as [1, 2]. It is {values!r}.")
        if name == "run_dir":
            raise InputError("A sweep names its runs itself, inside --run-dir. Leave out sweep.run_dir.")
        if twice := [value for place, value in enumerate(values) if value in values[:place]]:
            raise InputError(f"sweep.{name} has {twice[0]!r} twice. To repeat a run, sweep over seed.")
    return lists


def _label(value: Any, home: Path) -> str:
    """Part of a folder's name. It depends neither on the other values nor on where the project is."""

    def portable(each: Any) -> str:
        return os.path.relpath(each, home) if isinstance(each, str) and os.path.isabs(each) else as_text(each)

    parts = list(map(portable, value if isinstance(value, list) else [value])) or ["none"]
    label = re.sub(r"[^\w.+-]+", "_", "+".join(part.rpartition("/")[2] for part in parts))[-LONGEST_LABEL:]
    return label if label == "+".join(parts) else f"{label}-{fingerprint(parts)[:6]}"


@contextmanager
def _naming(run: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"In the sweep's run {run}: {error}") from None


def swept(file: Json, given: Json) -> dict[str, list[Any]]:
    """The values to try, by dotted name. A flag wins over the file, and takes its setting out of the sweep."""
    fixed = fixed_by(given)
    lists = {name: values for name, values in _lists(file.get(SWEEP, {})).items() if name not in fixed}
    return lists | _lists(given.get(SWEEP, {}))


def runs(file: Json, given: Json) -> dict[str, Settings]:
    """By name. Empty if nothing is swept."""
    flags, lists = {name: value for name, value in given.items() if name != SWEEP}, swept(file, given)
    home = Path(str(merged(file, flags).get("run_dir") or usual_run_dir("train")))
    found = {}
    for values in itertools.product(*lists.values()) if lists else []:
        chosen = dict(zip(lists, values, strict=True))
        name = ",".join(f"{setting}={_label(chosen[setting], home)}" for setting in sorted(chosen)).replace("/", "_")
        if len(name.encode()) > LONGEST_NAME:
            name = f"{name.encode()[:LONGEST_NAME].decode(errors='ignore')}-{fingerprint(name)}"
        if name in found:
            raise InputError(f"Two of the sweep's runs would both be {name}. Remove the value that is there twice.")
        with _naming(name):
            own = merged(flags, *itertools.starmap(nested, chosen.items()), {"run_dir": str(home / name)})
            found[name] = resolve("train", file, own)
    stores = [settings.store for settings in found.values() if settings.store]
    if len(set(stores)) < len(stores):
        raise InputError("A database holds one run, so a sweep's runs cannot share `store`. Leave it out, for SQLite.")
    return found


async def _check(runs: dict[str, Settings]) -> None:
    held_out = set()
    for name, settings in runs.items():
        with _naming(name):
            training = train.prepared(settings)
            if settings.model and settings.improves_weights:
                template.run_template(settings.model, settings.chat_template)
            async with training.scorer.started():  # which imports the reward functions
                held_out.add(frozenset(task.content for task in training.held_out))
    if len(held_out) > 1:
        log.warning("The runs hold out different tasks, so few can be paired. For the same ones, give --eval-tasks.")


async def train_all(runs: dict[str, Settings], swept_names: list[str]) -> Json:
    """One after the other. A run that fails does not stop the rest."""
    await _check(runs)
    finished, failed = dict[str, Path](), dict[str, str]()
    for place, (name, settings) in enumerate(runs.items(), 1):
        log.info(f"Run {place} of {len(runs)}: {name}", extra=BOLD)
        assert settings.run_dir
        try:
            sweep_folders.mark(settings.run_dir, sweep_folders.Membership(place, swept_names))
            finished[name] = Path((await train.train(settings))["run_dir"])
        except (InputError, RunError) as error:
            log.warning(f"The run {name} failed: {error}")
            failed[name] = str(error)
    result = compare.compared([compare.read(name, folder) for name, folder in finished.items()])
    result["warnings"] += [f"{name} failed, and is left out: {error}" for name, error in failed.items()]
    return result | {"failed": failed}
