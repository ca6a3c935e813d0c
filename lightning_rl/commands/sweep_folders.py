"""How other commands know a sweep's runs: each has a file that says where it stands in its sweep."""

import math
from pathlib import Path

import msgspec

from lightning_rl.errors import InputError
from lightning_rl.store import exists

FILE = "sweep.json"


class Membership(msgspec.Struct):
    """The values of the swept settings are among the run's stored ones."""

    place: int
    swept: list[str]  # dotted names


def mark(run_dir: Path, membership: Membership) -> None:
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        (draft := run_dir / f".{FILE}").write_bytes(msgspec.json.encode(membership))
        draft.replace(run_dir / FILE)
    except OSError as error:
        raise InputError(f"Cannot use {run_dir} as the run directory: {error.strerror}.") from None


def membership(run_dir: Path) -> Membership | None:
    if not (file := run_dir / FILE).is_file():
        return None
    try:
        return msgspec.json.decode(file.read_bytes(), type=Membership)
    except msgspec.DecodeError:
        raise InputError(f"{file} is damaged. Delete it, and the sweep's `train` writes it again.") from None


def runs_in(folder: Path) -> list[Path]:
    """Those that it holds, in their sweep's order. If it is itself a run, or holds none, then just the folder."""
    inside = [] if exists(folder) else sorted(filter(exists, folder.glob("*")))
    return sorted(inside, key=lambda run: found.place if (found := membership(run)) else math.inf) or [folder]
