"""Makes what an agent left safe to read from outside its sandbox, where a link could lead to the answers."""

import os
import stat
from collections.abc import Callable, Iterator
from itertools import dropwhile
from pathlib import Path


def _entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    """All that is under it, following no link."""
    folders = [str(folder)]
    while folders:
        with os.scandir(folders.pop()) as found:
            for entry in list(found):
                yield entry
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)


def disarm(folder: Path, seen_at: Path, is_program: Callable[[Path], bool]) -> None:
    """Removes pipes, sockets and the links that lead out, except those to a program, as a virtual environment has.

    `seen_at` is where the agent saw the folder. Raises OSError for paths that are too long to follow.
    """
    _unlock(str(folder))
    for entry in _entries(folder):
        if entry.is_symlink():
            _check_link(Path(entry.path), folder, seen_at, is_program)
        elif entry.is_dir() or entry.is_file():
            _unlock(entry.path)
        else:
            os.unlink(entry.path)


def make_writable(folder: Path) -> None:
    _unlock(str(folder))
    for entry in _entries(folder):
        if not entry.is_symlink():
            _unlock(entry.path, stat.S_IWUSR)


def _unlock(path: str, for_a_file: int = stat.S_IRUSR) -> None:
    mode = os.stat(path).st_mode
    needed = stat.S_IRWXU if stat.S_ISDIR(mode) else for_a_file
    if mode & needed != needed:
        os.chmod(path, mode | needed)


def _check_link(link: Path, folder: Path, seen_at: Path, is_program: Callable[[Path], bool]) -> None:
    text, parent = link.readlink(), seen_at / link.parent.relative_to(folder)
    # A `..` after a name would go up from wherever that name leads.
    is_plain = ".." not in dropwhile(lambda part: part == "..", text.parts)
    target = Path(os.path.normpath(parent / text))
    if is_plain and target.is_relative_to(seen_at):
        if (relative := Path(os.path.relpath(target, parent))) != text:  # so that it means the same outside
            link.unlink()
            link.symlink_to(relative)
    elif not (is_plain and text.is_absolute() and is_program(target)):
        link.unlink()
