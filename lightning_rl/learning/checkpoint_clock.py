"""Decides which versions of full weights are written to the disk. The others exist only in memory."""

import math
import shutil
import time
from collections.abc import Callable

from lightning_rl.config import LearnerSettings
from lightning_rl.engines.memory import GIB, Estimate
from lightning_rl.learning.learner.calls import LearnerCalls
from lightning_rl.learning.learner_process import LearnerProcess
from lightning_rl.system.logs import log
from lightning_rl.system.machine import SHARED_MEMORY

LARGE_MODEL, USUAL_MINUTES = 3e8, 10
"""A checkpoint takes 12 bytes a parameter. Below this many parameters, writing each is cheap."""


def minutes_between_checkpoints(settings: LearnerSettings, memory: Estimate | None, starts_engines: bool) -> float:
    """0 if every version goes through the disk, as adapters do, and weights for the user's own servers."""
    if not (settings.weights == "full" and starts_engines and memory):
        return 0
    minutes = settings.checkpoint_minutes
    if minutes is None:
        minutes = USUAL_MINUTES if memory.parameters > LARGE_MODEL else 0
    needed = 1.1 * memory.weight_bytes
    if minutes and not (SHARED_MEMORY.is_dir() and shutil.disk_usage(SHARED_MEMORY).free > needed):
        log.warning(
            f"Every version goes through the disk, since {SHARED_MEMORY} lacks {needed / GIB:.1f} GiB of room. "
            "In a container, raise --shm-size."
        )
        return 0
    return minutes


class CheckpointClock:
    """`is_evaluated` says after which steps a version must stay: it may prove the best, or be the last."""

    def __init__(self, learner: LearnerProcess, minutes: float, is_evaluated: Callable[[int], bool]) -> None:
        self._learner, self._seconds, self._is_evaluated = learner, 60 * minutes, is_evaluated
        self._saved, self._saved_at = learner.version.checkpoint, -math.inf

    async def after(self, step: int) -> None:
        is_due = self._is_evaluated(step) or time.monotonic() - self._saved_at >= self._seconds
        if is_due and self._saved != (held := self._learner.version.checkpoint):
            await self._learner.call(LearnerCalls.checkpoint)
            self._saved, self._saved_at = held, time.monotonic()
