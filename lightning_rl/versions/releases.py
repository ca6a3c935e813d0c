"""Changes to which version is in service. Each is one transaction, which `serve` notices and carries out."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from lightning_rl.records import Release
from lightning_rl.store import Store


@contextmanager
def deciding(store: Store, action: str, version: int, by: str, reason: str) -> Iterator[Release]:
    """Saves what the block does to the release, with a line in the history."""
    with store.transaction(durable=True):
        release = store.state.release
        release.promoted = store.state.promoted
        release.candidate = None
        yield release
        store.put("release", release)
        entry = {"action": action, "version": version, "served": release.promoted[-1], "by": by, "reason": reason}
        store.state.decisions.append({"time": time.time(), **entry})


def _serve(release: Release, version: int) -> None:
    release.promoted = [*(each for each in release.promoted if each != version), version]
    release.since, release.tries, release.behind = time.time(), 0, 0.0


def _go_on_from_served(store: Store, release: Release) -> None:
    release.head, release.judged = release.promoted[-1], store.latest("version").get("number", 0)


def promote(store: Store, version: int, by: str, reason: str, behind: float = 0.0) -> None:
    with deciding(store, "promoted", version, by, reason) as release:
        if version != release.promoted[-1]:
            release.fallback = release.promoted[-1]
        _serve(release, version)
        release.behind = behind
        if by == "user":  # the gate's candidates are the learner's own past, but this may be any version
            _go_on_from_served(store, release)


def roll_back(store: Store, version: int, by: str, reason: str) -> None:
    """Returns to this version, and forgets that those after it were promoted."""
    with deciding(store, "rolled_back", version, by, reason) as release:
        standing = release.promoted
        release.promoted = (
            standing[: standing.index(version)]
            if version in standing
            else [each for each in standing if each < version]
        )
        _serve(release, version)
        release.fallback = None
        _go_on_from_served(store, release)


def pass_over(store: Store, version: int, reason: str, abandon: bool) -> None:
    """Leaves the served version in service. To `abandon` also throws away what was learnt since it."""
    with deciding(store, "rejected" if abandon else "undecided", version, "gate", reason) as release:
        if abandon:
            _go_on_from_served(store, release)
