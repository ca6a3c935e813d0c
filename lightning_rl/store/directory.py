"""The run directory: its lock, and the settings that it remembers."""

import fcntl
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from lightning_rl.config import Settings
from lightning_rl.errors import InputError
from lightning_rl.records import Episode, Json, Phase, PolicyVersion, Serving, Status
from lightning_rl.store import Store, exists, leases
from lightning_rl.store.connection import point, pointer

_POLICY = (
    "model",
    "train_agents",
    "learner.weights",
    "learner.lora_rank",
    "learner.lora_alpha",
    "learner.adapter_per_agent",
)
"""What the saved weights mean nothing without."""


@contextmanager
def locked(run_dir: Path) -> Iterator[None]:
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        lock = (run_dir / "lock").open("a+")
    except OSError as error:
        raise InputError(f"Cannot use {run_dir} as the run directory: {error.strerror}.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            owner = (run_dir / "lock").read_text()
            raise InputError(f"{run_dir} is in use by process {owner}. Stop it, or choose another --run-dir.") from None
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
        if url:
            point(run_dir, url)
        with store.transaction():
            store.state.run_id = store.state.run_id or secrets.token_hex(8)
            store.state.directory_id = pointer(run_dir).get("id")
            store.state.serving = Serving()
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
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return lock.read()
    return None


def stored_value(run_dir: Path, key: str) -> Json:
    """One of the things that `remember` saved. Empty for a new directory."""
    if not exists(run_dir):
        return {}
    with closing(Store(run_dir)) as store:
        return store.get(key) or {}


def remember(store: Store, run_dir: Path, settings: Settings, training: Json | None) -> None:
    """Saves the settings, unless they contradict what the run has done.

    `training` holds whatever else a training run must keep the same. `eval` and `serve` leave such a run's settings be.
    """
    values = settings.model_dump(mode="json", exclude={"version", "run_dir", "store"})
    if training and store.state.learnt_live:
        raise InputError(f"{run_dir} has learnt from live traffic. Export its adapter, and train --start-from that.")
    if store.state.progress is not None:
        before, now = (
            _identity(store.state.settings) | (store.state.training or {}),
            _identity(values) | (training or {}),
        )
        if changed := next((name for name in now if now[name] != before.get(name)), None):
            raise InputError(
                f"{run_dir} was trained with {changed} = {before.get(changed)}, and now it is {now[changed]}. "
                "Put it back to resume, or choose another --run-dir."
            )
        if training is None:  # but what must not be stored is never forgotten
            kept = store.state.settings
            tables = {Path(name).stem for name in settings.redaction} & settings.methods.keys()
            methods = kept["methods"] | {name: values["methods"][name] for name in tables}
            return store.put("settings", kept | {"redaction": settings.redaction, "methods": methods})
    with store.transaction():
        store.state.settings = values
        store.state.training = training
    (run_dir / "settings.json").write_text(json.dumps(values, indent=2) + "\n")  # for people; the store's copy counts


def _identity(values: Json) -> Json:
    return {
        name: values["learner"][name.removeprefix("learner.")] if name.startswith("learner.") else values[name]
        for name in _POLICY
    }


def whole_groups(store: Store) -> Iterator[list[Episode]]:
    weights = store.state.reward_weights
    return ([store.with_details(episode, weights) for episode in group] for group in store.groups())


def chosen_version(store: Store, run_dir: Path, number: int | None) -> PolicyVersion:
    """Without a number, the promoted version, or else the latest."""
    versions = store.versions()
    number = store.state.promoted[-1] if number is None else number
    if not 0 <= number < len(versions):
        raise InputError(f"There is no version {number}: the latest in {run_dir} is {len(versions) - 1}.")
    version = versions[number]
    if missing := [
        path for path in (*version.adapters.values(), version.weights) if path and not (run_dir / path).is_dir()
    ]:
        raise InputError(f"Version {version.number} is no longer at {run_dir / missing[0]}. See learner.keep_versions.")
    return version


def prune(run_dir: Path, latest: int, kept: set[int], resumable: set[int]) -> None:
    """Removes the other old versions, and the optimiser's state of those merely kept. Version 0 always stays."""
    for folder in (run_dir / "versions").glob("[1-9]*"):
        if folder.name.isdigit() and int(folder.name) < latest and int(folder.name) not in resumable:
            if int(folder.name) in kept:
                (folder / "optimiser.safetensors").unlink(missing_ok=True)
            else:
                shutil.rmtree(folder)
