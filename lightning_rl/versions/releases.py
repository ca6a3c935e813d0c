"""Changes to which version is in service. Each is one transaction, which `serve` notices and carries out."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from lightning_rl.records import Release
from lightning_rl.store import Store
from lightning_rl.store.history import Action, Decider, Decision


@contextmanager
def _deciding(store: Store, action: Action, version: int, by: Decider, reason: str) -> Iterator[Release]:
    """Saves what the block does to the release, with a line in the history."""
    with store.transaction(durable=True):
        release = store.state.release
        release.promoted = store.state.promoted
        release.candidate = None
        yield release
        store.state.release = release
        served = release.promoted[-1]
        entry = Decision(time=time.time(), action=action, version=version, served=served, by=by, reason=reason)
        store.state.decisions.append(entry)


def _serve(release: Release, version: int) -> None:
    release.promoted = [*(each for each in release.promoted if each != version), version]
    release.since, release.tries, release.behind = time.time(), 0, 0.0


def _go_on_from_served(store: Store, release: Release) -> None:
    release.head, release.judged = release.promoted[-1], store.state.latest_version


def take_over(store: Store, keeps_trial: bool) -> None:
    """From here on a new version is served only once it is promoted. Learning goes on from where it was."""
    with store.transaction():
        release = store.state.release
        release.promoted = store.state.promoted
        release.head = release.promoted[-1] if release.head is None else release.head
        release.candidate = release.candidate if keeps_trial else None
        store.state.release = release


def begin_trial(store: Store, version: int, reason: str) -> None:
    with _deciding(store, "candidate", version, "gate", reason) as release:
        release.candidate = release.judged = version
        release.trial_since, release.looks, release.tries = time.time(), 0, release.tries + 1


def promote(store: Store, version: int, by: Decider, reason: str, behind: float = 0.0) -> None:
    with _deciding(store, "promoted", version, by, reason) as release:
        if version != release.promoted[-1]:
            release.fallback = release.promoted[-1]
        _serve(release, version)
        release.behind = behind
        if by == "user":  # the gate's candidates are the learner's own past, but this may be any version
            _go_on_from_served(store, release)


def roll_back(store: Store, version: int, by: Decider, reason: str) -> None:
    """Returns to this version, and forgets that those after it were promoted."""
    with _deciding(store, "rolled_back", version, by, reason) as release:
        if version in release.promoted:
            release.promoted = release.promoted[: release.promoted.index(version)]
        else:
            release.promoted = [each for each in release.promoted if each < version]
        _serve(release, version)
        release.fallback = None
        _go_on_from_served(store, release)


def pass_over(store: Store, version: int, reason: str, abandon: bool) -> None:
    """Leaves the served version in service. To `abandon` also throws away what was learnt since it."""
    with _deciding(store, "rejected" if abandon else "undecided", version, "gate", reason) as release:
        if abandon:
            _go_on_from_served(store, release)


def describe(decision: Decision) -> str:
    actions = {
        "candidate": "is a candidate",
        "promoted": "is promoted",
        "rejected": f"is rejected, and learning goes back to version {decision['served']}",
        "undecided": "is not promoted, and learning goes on",
        "rolled_back": "is back in service",
    }
    return f"Version {decision['version']} {actions[decision['action']]}: {decision['reason']}."
