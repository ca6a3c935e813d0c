"""A progress bar, on the console that the log goes to."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import rich
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn


class ProgressBar:
    """Counts finished things. It is drawn only on a terminal."""

    def __init__(self, unit: str) -> None:
        columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TextColumn(unit)
        self._progress = Progress(*columns, transient=True, refresh_per_second=2, redirect_stdout=False)
        self._task = self._progress.add_task("")

    @contextmanager
    def shown(self, description: str, total: int) -> Iterator[None]:
        self._progress.reset(self._task, description=description, total=total)
        with self._progress if rich.get_console().is_terminal else nullcontext():
            yield

    def advance(self) -> None:
        self._progress.advance(self._task)
