"""Trouble of the machine's own, which must never be taken for the policy's failure."""

import contextlib
import os
import re
import resource
from pathlib import Path

from lightning_rl.system.logs import log, once

NEARLY_FULL_BYTES = 2**20
CONTAINER_MEMORY_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
SHARED_MEMORY = Path("/dev/shm")
FILES_OF_THE_RUN, FILES_OF_AN_EPISODE = 48, 6


def affordable(concurrency: int) -> int:
    """How many of so many episodes may run at once within this process's limit of open files."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = max(1, (limit - FILES_OF_THE_RUN) // FILES_OF_AN_EPISODE)
    if limit < 0 or concurrency <= most:
        return concurrency
    message = f"Only {most} episodes run at once, since {limit} files may be open. `ulimit -n` raises that."
    log.warning(message, extra=once(message))
    return most


def memory_bytes() -> int:
    """The machine's, or the container's if that is less."""
    limits = [file.read_text().strip() for file in CONTAINER_MEMORY_LIMITS if file.exists()]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *map(int, filter(str.isdigit, limits))])


def kills_for_memory() -> int:
    """How many processes Linux has so far killed for want of memory."""
    with contextlib.suppress(OSError):
        if count := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.M):
            return int(count[1])
    return 0


def is_full(folder: Path, own: Path, copied_from: Path | None = None) -> bool:
    """Whether the folder's disk is full, unless `own` has itself grown by a tenth of it."""
    try:
        disk = os.statvfs(folder)
        has_room = disk.f_bavail * disk.f_frsize >= NEARLY_FULL_BYTES and (disk.f_favail or not disk.f_files)
        if has_room or not disk.f_blocks:
            return False
        return bytes_in(own) - (bytes_in(copied_from) if copied_from else 0) < disk.f_blocks * disk.f_frsize / 10
    except OSError:  # the agent has removed its folder
        return False


def bytes_in(folder: Path) -> int:
    """Less what goes away or cannot be read, since the agent is still at work. It follows no link."""
    total, folders = 0, [str(folder)]
    while folders:
        with contextlib.suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    total += entry.stat(follow_symlinks=False).st_blocks * 512
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
    return total
