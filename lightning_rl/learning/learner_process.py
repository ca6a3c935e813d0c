"""The loop's handle on the learner, which runs in a process of its own."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Concatenate, NoReturn, ParamSpec, TypeVar

from lightning_rl.config import WeightSettings
from lightning_rl.engines.launch import gpu_environment
from lightning_rl.learning.learner.calls import Description, LearnerCalls, LearnerSpec
from lightning_rl.records import PolicyVersion
from lightning_rl.system.processes import Children, Service

P = ParamSpec("P")
T = TypeVar("T")


class LearnerProcess:
    """Starts the learner, and starts it again once its death has been reported."""

    _service: Service

    def __init__(self, settings: WeightSettings, run_dir: Path, children: Children, gpus: list[str]) -> None:
        self._settings, self._run_dir, self._children, self._gpus = settings, run_dir, children, gpus
        self.version = PolicyVersion(0)  # the one that it holds
        self._has_failed = False

    async def start(self, version: PolicyVersion) -> Description:
        spec, ranks = LearnerSpec(self._settings, self._run_dir, version), self._settings.learner.ranks
        module = "lightning_rl.learning.learner.service"
        self._service = await self._children.service("learner", module, spec, gpu_environment(self._gpus), ranks)
        description = await self._service.receive(Description)
        self.version, self._has_failed = version, False
        return description

    async def hold(self, version: PolicyVersion) -> None:
        """Has a living learner hold this version."""
        if self._has_failed:
            await self._service.process.stop()  # it may be half way through a step
            await self.start(version)
        elif self._service.process.exit.done():
            self._has_failed = True
            raise self._service.failure()
        elif version != self.version:
            await self.call(LearnerCalls.restore, version)
            self.version = version

    async def call(self, method: Callable[Concatenate[Any, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return await self._service.call(self._settings.learner.timeout, method, *args, **kwargs)
        except Exception:
            self._has_failed = True
            raise

    async def watch(self) -> NoReturn:
        """Raises when it dies."""
        await self._service.watch()
