"""Passes a run's figures on to its sinks as they come, and says why it is not learning."""

from collections.abc import Generator, Mapping
from contextlib import AsyncExitStack, closing
from pathlib import Path
from typing import Any

from lightning_rl.config import Settings
from lightning_rl.errors import InputError
from lightning_rl.hooks import Method
from lightning_rl.observe.diagnosis import diagnose
from lightning_rl.records import Json
from lightning_rl.store import Store
from lightning_rl.system.logs import log


class Observer:
    """What a command hands down to the loop, to report its progress to."""

    def __init__(self, settings: Settings, run_dir: Path, store: Store, stack: AsyncExitStack) -> None:
        """Sinks record all of a run's settings. They are closed with the stack."""
        self._store, self._shown = store, set[str]()
        self._sinks: list[Generator[None, tuple[int, Json], None]] = []
        for plugin in [Method("sink", name, settings.methods) for name in settings.sinks]:
            self._sinks.append(sink := plugin(run_dir=run_dir, run_settings=settings.model_dump(mode="json")))
            if not isinstance(sink, Generator):
                raise InputError(f"The sink {plugin.name!r} must be a generator: `step, figures = yield` in a loop.")
            next(stack.enter_context(closing(sink)))

    def report_progress(self, kind: str, entry: Mapping[str, Any]) -> None:
        """Takes a step or an evaluation."""
        numbers = {name: value for name, value in entry.items() if type(value) in (int, float)}
        figures = {f"{kind}/{name}": value for name, value in numbers.items() if name not in ("step", "time")}
        for sink in list(self._sinks):
            try:
                sink.send((entry["step"], dict(figures)))
            except Exception as error:
                self._sinks.remove(sink)
                log.warning(f"A sink failed, and gets no more figures: {type(error).__name__}: {error}")
        self.diagnose()

    def diagnose(self) -> None:
        """Shows each finding when it first appears."""
        found = diagnose(self._store)
        for finding in (finding for finding in found if finding.name not in self._shown):
            log.warning(f"  {finding}")
        self._shown = {finding.name for finding in found}
