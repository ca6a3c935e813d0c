"""The one loop: episodes from a source, a candidate from an improver, and a chooser that puts it into service.

`train` and `serve --learn` differ only in the parts that they give it. docs/architecture.md follows an episode through.
"""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from msgspec.structs import replace

from lightning_rl.errors import InputError, RunError, StoreError
from lightning_rl.gateway.pool import CostReached
from lightning_rl.learning.improver import Improvement, Improver, own_attempts
from lightning_rl.loop import figures
from lightning_rl.loop.source import Source
from lightning_rl.records import Json
from lightning_rl.store import Store, examples
from lightning_rl.store.history import Step
from lightning_rl.store.state import Progress
from lightning_rl.system.logs import duration, log
from lightning_rl.system.processes import RESUMES
from lightning_rl.versions.catalogue import Versions
from lightning_rl.versions.chooser import Chooser
from lightning_rl.versions.deployment import Deployment
from lightning_rl.versions.evaluation import ReportProgress


@dataclass
class Loop:
    """Takes steps, and alone commits them. What it must remember is in the store, so any step can be the last."""

    source: Source
    improver: Improver
    chooser: Chooser
    deployment: Deployment  # keeps the engine on the versions that the chooser names
    store: Store
    versions: Versions
    report_progress: ReportProgress
    _plugin_state: Json | None = None  # as the last step left it, which a trip through the store might alter

    async def run(self) -> None:
        """Until the source is exhausted. Any failure ends it."""
        await self.chooser.consider()
        while not self.source.is_exhausted:
            await self._step()
            await self.chooser.consider()

    async def run_for_ever(self) -> NoReturn:
        """Beside a gateway that must go on serving, a failure is reported and waited out."""
        failures = 0
        while True:
            try:
                await self.chooser.consider()
                await self._step()
                failures = 0
            except CostReached:
                raise
            except Exception as error:
                await self._wait_after(error, seconds=min(300, 2**failures))
                failures += 1

    async def _step(self) -> None:
        head = self.chooser.choice().head
        await self.improver.go_on_from(self.versions.get(head))
        began = time.monotonic()
        if not (groups := await self.source.next_batch(head)):
            return
        progress = self.store.state.progress or Progress()
        progress.plugins = self._plugin_state or progress.plugins
        try:
            improvement = await self.improver.improve(groups, progress, partial(self.source.extend_batch, head))
            record = self._record(improvement, progress.step + 1, head, began)
            self._commit(improvement, record, head)
        except Exception:
            self.source.note_failure(groups)
            raise
        self._plugin_state = improvement.plugin_state
        self.source.note_step(record, improvement.groups)
        self.report_progress("train", record)
        try:
            await self.deployment.follow(self.chooser.choice)
        finally:
            await self.deployment.prune()

    def _record(self, improvement: Improvement, step: int, head: int, began: float) -> Step:
        sampled_by = {episode.policy_version for group in own_attempts(improvement.groups) for episode in group}
        return {
            "step": step,
            "policy_version": improvement.version.number,
            "staleness": max(self.versions.distance(each, head) for each in sampled_by),
            **improvement.figures,
            **figures.of_batch(improvement.groups, improvement.advantages, improvement.skips),
            "seconds": time.monotonic() - began,
            "time": time.time(),
        }

    def _commit(self, improvement: Improvement, record: Step, head: int) -> None:
        """The step happens here, all of it or none of it."""
        store, state, step = self.store, self.store.state, record["step"]
        with store.transaction(durable=True):
            for episode in (episode for group in improvement.groups for episode in group):
                store.update_episode(episode.id, trained_step=step, due=None)
            for call_id, reason in improvement.skips.items():
                store.skip_calls([call_id], reason)
            store.set_advantages(improvement.advantages)
            self.source.commit(step, improvement.groups)
            state.progress = replace(state.progress or Progress(), step=step, plugins=improvement.plugin_state)
            state.steps.append(record)
            if improvement.version.number != head:
                state.versions.append(improvement.version)
                examples.add(store, improvement.examples, improvement.version.number)
                self.chooser.offer(improvement.version.number, parent=head)

    async def _wait_after(self, error: Exception, seconds: float) -> None:
        log.debug("The failure's traceback:", exc_info=error)
        cause = str(error) if isinstance(error, RunError | InputError) else f"{type(error).__name__}: {error}"
        cause = cause.replace(f" {RESUMES}", "")
        log.warning(f"Learning failed, and is tried again in {duration(seconds)}. Serving goes on. {cause}")
        with suppress(StoreError):
            self.store.state.learning_failures += 1
        await asyncio.sleep(seconds)
