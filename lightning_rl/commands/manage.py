"""The commands that change a run from outside, also while it is served: its versions, and its episodes."""

import json
import time
from argparse import Namespace
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from lightning_rl.errors import InputError, RunError
from lightning_rl.observe.evaluations import comparable
from lightning_rl.records import Phase, Status
from lightning_rl.store import Store, directory, erase
from lightning_rl.system.logs import figure
from lightning_rl.text import printable
from lightning_rl.versions import releases
from lightning_rl.versions.catalogue import Versions

PATIENCE_SECONDS = 120


def versions(arguments: Namespace) -> int:
    with closing(Store(arguments.run_dir)) as store:
        status, release, kept = store.status(), store.state.release, Versions(store, arguments.run_dir).on_disk()
    held_out = {entry["policy_version"]: entry["reward"] for entry in comparable(status["evals"])}
    roles: dict[str, Sequence[int | None]] = {
        "served": [status["served_version"]],
        "promoted": release.promoted[:-1],
        "candidate": [release.candidate],
        "best": [status["best"]["policy_version"]] if status["best"] else [],
        "latest": [status["policy_version"]],
    }
    named = {number: [role for role in roles if number in roles[role]] for number in kept}
    rows = [{"version": number, "held_out": held_out.get(number), "roles": named[number]} for number in kept]
    if arguments.json:
        print(json.dumps({"served": status["served_version"], "versions": rows, "decisions": status["decisions"]}))
        return 0
    print("version  held out")
    for number in kept:
        print(f"{number:7}  {figure(held_out[number]) if number in held_out else '-':>8}  {', '.join(named[number])}")
    if status["decisions"]:
        print("\nLatest decisions")
    for entry in status["decisions"][-20:]:
        print(f"  {time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(entry['time']))}  {releases.describe(entry)}")
    return 0


def promote(arguments: Namespace) -> int:
    with closing(Store(arguments.run_dir)) as store:
        number = store.state.latest_version if arguments.number is None else arguments.number
        _check(store, arguments.run_dir, number)
        releases.promote(store, number, "user", "by the command promote")
        return _await_service(store, arguments, number)


def rollback(arguments: Namespace) -> int:
    with closing(Store(arguments.run_dir)) as store:
        served, number = store.state.promoted[-1], arguments.number
        earlier = store.state.release.promoted[:-1] or [
            each for each in Versions(store, arguments.run_dir).on_disk() if each < served
        ]
        if number is None and not earlier:
            raise InputError(f"Version {served} is in service, and there is none before it.")
        number = earlier[-1] if number is None else number
        _check(store, arguments.run_dir, number)
        releases.roll_back(store, number, "user", f"by the command rollback, from version {served}")
        return _await_service(store, arguments, number)


def _check(store: Store, run_dir: Path, number: int) -> None:
    version, latest = Versions(store, run_dir).get(number), store.state.versions.latest()
    if latest and latest.weights and not version.weights and directory.owner(run_dir):
        raise InputError("A running engine cannot go from full weights back to the base model. Stop it first.")


def _await_service(store: Store, arguments: Namespace, number: int) -> int:
    """Waits until a running `serve` has carried the decision out."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        live = directory.owner(arguments.run_dir) == store.state.follower
        if not live or store.state.serving.version == number:
            break
        if time.monotonic() > deadline:
            raise RunError(f"Version {number} is promoted, but `serve` has not loaded it yet. See its output.")
        time.sleep(0.05)
    text = f"Version {number} is in service." if live else f"Version {number} is what serve, eval and export will use."
    print(json.dumps({"served": number, "live": live}) if arguments.json else text)
    return 0


def delete(arguments: Namespace) -> int:
    with closing(Store(arguments.run_dir)) as store:
        for name in arguments.episodes:
            if (episode := store.episode(printable(name))) is None:
                raise InputError(f"{arguments.run_dir} has no episode {name!r}, so nothing was deleted.")
            if episode.status == Status.RUNNING and episode.phase != Phase.LIVE and directory.owner(arguments.run_dir):
                raise InputError(
                    f"The episode {name} is under way, so nothing was deleted. Try again once it has ended."
                )
    erase(arguments.run_dir, arguments.episodes)
    count = len(set(arguments.episodes))
    print(json.dumps({"deleted": count}) if arguments.json else f"Deleted {count} episode{'s' * (count > 1)}.")
    return 0
