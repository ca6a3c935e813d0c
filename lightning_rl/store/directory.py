"""The run directory: its lock, and the settings that it remembers."""

import fcntl
import json
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TextIO

from lightning_rl.config import Settings
from lightning_rl.errors import InputError
from lightning_rl.records import Json, Phase, Serving, Status
from lightning_rl.store import Store, exists, leases
from lightning_rl.store.connection import lost_store, newest_saved_version, point, pointer
from lightning_rl.system.tensor_files import checksum, mapped

_POLICY = (
    "model",
    "train_agents",
    "learner.weights",
    "learner.lora_rank",
    "learner.lora_alpha",
    "learner.adapter_per_agent",
)
"""What the saved weights mean nothing without."""
TASKS_CHECKSUM = "the tasks' checksum"
"""Its name in a run's stored `training`."""


def _is_held(lock: TextIO, kind: int) -> bool:
    """If no other process has it, this one now does."""
    try:
        fcntl.flock(lock, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


@contextmanager
def locked(run_dir: Path, flag: str = "--run-dir") -> Iterator[None]:
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        lock = (run_dir / "lock").open("a+")
    except OSError as error:
        raise InputError(f"Cannot use {run_dir} as the run directory: {error.strerror}.") from None
    with lock:
        if _is_held(lock, fcntl.LOCK_EX):
            time.sleep(0.2)  # it may be a dashboard, which holds it for a moment to ask who the owner is
        if _is_held(lock, fcntl.LOCK_EX):
            owner = (run_dir / "lock").read_text()
            raise InputError(f"{run_dir} is in use by process {owner}. Stop it, or choose another {flag}.")
        lock.truncate(0)
        os.write(lock.fileno(), str(os.getpid()).encode())
        yield


@contextmanager
def opened(run_dir: Path, url: str | None = None) -> Iterator[Store]:
    """The store of a run directory that this process now has to itself, cleared of what a crash left."""
    with locked(run_dir), closing(Store(run_dir, True, url)) as store:
        if _belongs_elsewhere(store, run_dir) or not store.db.claim():
            raise InputError(
                f"The store belongs to a run in another directory than {run_dir}. "
                "For a new run in the same database, end the URL with ?schema=NAME."
            )
        # A crash can leave one version that was saved and not yet committed.
        if newest_saved_version(run_dir) > (store.state.latest_version + 1 if store.state.run_id else 0):
            raise lost_store(run_dir, f"The store of {run_dir} is empty or out of date")
        if url:
            point(run_dir, url)
        with store.transaction():
            store.state.run_id = store.state.run_id or secrets.token_hex(8)
            store.state.directory_id = pointer(run_dir).get("id")
            store.state.serving = store.state.teacher = Serving()
            store.state.work = None
            leases.clear(store)
            for episode in store.running(Phase.TRAIN) + store.running(Phase.EVAL):
                store.end_episode(episode.id, Status.INTERRUPTED)
        yield store


def taken(run_dir: Path, url: str | None) -> bool:
    """Whether a run in another directory has the database that this one names."""
    if not (url or pointer(run_dir)):
        return False
    with closing(Store(run_dir, True, url)) as store:
        return _belongs_elsewhere(store, run_dir)


def _belongs_elsewhere(store: Store, run_dir: Path) -> bool:
    return store.state.directory_id not in (None, pointer(run_dir).get("id"))


def owner(run_dir: Path) -> str | None:
    """The id of the process that has the run directory now."""
    with suppress(FileNotFoundError), (run_dir / "lock").open() as lock:
        if _is_held(lock, fcntl.LOCK_SH):
            return lock.read()
    return None


def names_beside(run_dir: Path) -> list[str]:
    """Of the run directories in the same folder."""
    return [lock.parent.name for lock in run_dir.parent.glob("*/lock") if lock.parent != run_dir]


class Remembered(NamedTuple):
    """What `remember` saved."""

    settings: Json
    training: Json | None


def remembered(run_dir: Path) -> Remembered:
    if not exists(run_dir):
        return Remembered({}, None)
    with closing(Store(run_dir)) as store:
        return Remembered(store.state.settings, store.state.training)


def has_begun(run_dir: Path) -> bool:
    if not exists(run_dir):
        return False
    with closing(Store(run_dir)) as store:
        return store.state.progress is not None


def recognise_model(store: Store, run_dir: Path, model: str, folder: Path | None) -> None:
    """A run knows its model by the weights in `folder`, so it follows one that moves and refuses one that changes."""
    before, now, named = store.state.model_files, {}, store.state.settings.get("model")
    for file in sorted(folder.glob("*.safetensors")) if folder else []:
        stat, known = file.stat(), before.get(file.name)
        same_file = known and known[:2] == (stat.st_size, stat.st_mtime_ns) and model == named
        with suppress(ValueError), mapped(file) as content:
            now[file.name] = (stat.st_size, stat.st_mtime_ns, known[2] if known and same_file else checksum([content]))
    if store.state.progress is not None and before and now:
        if any(name not in now or now[name][2] != crc32 for name, (_, _, crc32) in before.items()):
            raise InputError(
                f"{run_dir} was trained with model = {named}, and {model} now has other weights than that had. "
                "Put them back to resume, or choose another --run-dir."
            )
        store.state.settings = store.state.settings | {"model": (named := model)}
    if store.state.progress is None or (now and model == named):
        store.state.model_files = now


def keep_template(store: Store, file: Path, written: Callable[[], str]) -> None:
    """A run that has begun keeps the chat template that it began with."""
    if store.state.progress is None or not file.exists():
        file.write_text(written())
        store.state.template_checksum = checksum([file.read_bytes()])
    elif store.state.template_checksum not in (None, checksum([file.read_bytes()])):
        raise InputError(f"{file} is damaged or was edited. Restore it, or delete it to have it written again.")


def remember(store: Store, run_dir: Path, settings: Settings, training: Json | None) -> None:
    """Saves the settings, unless they contradict what the run has done.

    `training` holds whatever else a training run must keep the same. `eval` and `serve` leave such a run's settings be,
    and so does a `train` that has no step left to take.
    """
    values = settings.model_dump(mode="json", exclude={"version", "run_dir", "store"})
    if training and store.state.learnt_live:
        advice = (
            "Export its adapter, and train --start-from that."
            if settings.improves_weights
            else "Choose another --run-dir."
        )
        raise InputError(f"{run_dir} has learnt from live traffic. {advice}")
    if (progress := store.state.progress) is not None:
        before, now = (
            _identity(store.state.settings) | {"improve": "weights"} | (store.state.training or {}),
            _identity(values) | (training or {}),
        )
        changed = next((name for name in now if now[name] != before.get(name)), None)
        if changed == TASKS_CHECKSUM:
            raise InputError(
                f"The tasks have changed since {run_dir} began. Put them back to resume, or choose another --run-dir."
            )
        if changed:
            raise InputError(
                f"{run_dir} was trained with {changed} = {before.get(changed)}, and now it is {now[changed]}. "
                "Put it back to resume, or choose another --run-dir."
            )
        is_finished = bool(training and progress.step) and progress.step >= settings.steps
        if training is None or is_finished:  # but what must not be stored is never forgotten
            kept = store.state.settings
            tables = {Path(name).stem for name in settings.redaction} & settings.methods.keys()
            methods = kept["methods"] | {name: values["methods"][name] for name in tables}
            if settings.learn and settings.improves_prompt:  # nor what its new versions are served with
                kept |= {name: values[name] for name in ("improve", "prompt", "route")}
            store.state.settings = kept | {"redaction": settings.redaction, "methods": methods}
            return
    with store.transaction():
        store.state.settings = values
        store.state.training = training
    (run_dir / "settings.json").write_text(json.dumps(values, indent=2) + "\n")  # for people; the store's copy counts


def _identity(values: Json) -> Json:
    return {
        name: values["learner"][name.removeprefix("learner.")] if name.startswith("learner.") else values[name]
        for name in _POLICY
    }
