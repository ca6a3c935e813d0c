"""Caps the memory and the number of a family of processes, where this user may make control groups."""

import contextlib
import os
import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


@dataclass
class Family:
    """The groups of one family."""

    folders: list[Path]

    @property
    def entrances(self) -> list[str]:
        """A process joins by writing 0 to each. In version 1, `tasks` is much quicker than `cgroup.procs`."""
        return [str(each / ("tasks" if (each / "tasks").exists() else "cgroup.procs")) for each in self.folders]

    @property
    def ran_out_of_memory(self) -> bool:
        files = [folder / name for folder in self.folders for name in ("memory.events", "memory.oom_control")]
        return any(re.search(r"^oom_kill [1-9]", file.read_text(), re.M) for file in files if file.exists())


class Cgroups:
    """The groups under which we may make our own."""

    def __init__(self) -> None:
        self._parents = [folder for folder in _candidates() if _can_make_group_in(folder)]
        if len(self._parents) < len(_candidates()):
            self._parents = []
        self.sweep(own=False)

    def sweep(self, own: bool) -> None:
        """Removes the groups that this process has left, or else those of runs that were killed."""
        for left in (each for parent in self._parents for each in parent.glob("lightning-rl-*-*")):
            maker = left.name.split("-")[2]
            if maker == str(os.getpid()) if own else not Path("/proc", maker).exists():
                _remove(left)

    @property
    def are_available(self) -> bool:
        return bool(self._parents)

    @contextlib.contextmanager
    def family(self, memory_bytes: int, processes: int) -> Iterator[Family]:
        caps = {
            "memory.max": memory_bytes,
            "memory.swap.max": 0,
            "memory.limit_in_bytes": memory_bytes,
            "memory.memsw.limit_in_bytes": memory_bytes,
            "pids.max": processes,
        }
        folders = [parent / _new_name() for parent in self._parents]
        try:
            for folder in folders:
                folder.mkdir()
                for name, value in caps.items():
                    if (folder / name).exists():
                        (folder / name).write_text(str(value))
            yield Family(folders)
        finally:
            for folder in folders:
                _remove(folder)


def _candidates() -> list[Path]:
    """In version 1, our own groups. In version 2 a group with processes cannot hand on control, so its parent may."""
    lines = MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []
    own = {controllers: path.lstrip("/") for _, controllers, path in (line.split(":", 2) for line in lines)}
    if {"memory", "pids"} <= own.keys():
        return [ROOT / name / own[name] for name in ("memory", "pids")]
    group = ROOT / own.get("", "")
    for folder in (group, group.parent):
        control = folder / "cgroup.subtree_control"
        if control.exists() and {"memory", "pids"} <= set(control.read_text().split()):
            return [folder] if os.access(folder / "cgroup.procs", os.W_OK) else []
    return []


def _new_name() -> str:
    return f"lightning-rl-{os.getpid()}-{secrets.token_hex(4)}"


def _can_make_group_in(parent: Path) -> bool:
    try:
        (trial := parent / _new_name()).mkdir()
    except OSError:
        return False
    _remove(trial)
    return True


def _remove(group: Path) -> None:
    with contextlib.suppress(OSError):  # its processes are still dying, so a later run removes it
        group.rmdir()
