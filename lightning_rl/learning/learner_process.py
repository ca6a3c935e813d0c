"""The loop's handle on the learner, which runs in a process of its own."""

import math
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import Any, Concatenate, NoReturn, ParamSpec, TypeVar

from lightning_rl.config import WeightSettings
from lightning_rl.engines.launch import gpu_environment
from lightning_rl.engines.memory import Estimate
from lightning_rl.learning.learner.calls import Description, LearnerCalls, LearnerSpec
from lightning_rl.records import Json, PolicyVersion, Sample
from lightning_rl.system.processes import Children, Service

P = ParamSpec("P")
T = TypeVar("T")


class LearnerProcess:
    """Starts the learner, and starts it again once its death has been reported."""

    _service: Service

    def __init__(
        self, settings: WeightSettings, run_dir: Path, children: Children, gpus: list[str], memory: Estimate | None
    ) -> None:
        self._settings, self._run_dir, self._children, self._gpus = settings, run_dir, children, gpus
        self.version = PolicyVersion(0)  # the one that it holds
        self._has_failed, self._has_run_out, self._memory = False, False, memory
        self.longest_call: float = settings.learner.max_call_tokens or math.inf  # that it can train, in tokens

    async def start(self, version: PolicyVersion) -> Description:
        spec, ranks = LearnerSpec(self._settings, self._run_dir, version), self._settings.learner.ranks
        module = "lightning_rl.learning.learner.service"
        self._service = await self._children.service("learner", module, spec, gpu_environment(self._gpus), ranks)
        description = await self._service.receive(Description)
        self.version, self._has_failed = version, False
        if self._memory and not self._settings.learner.max_call_tokens:
            estimate = self._memory.longest_row if description["unpacked_reason"] else self._memory.longest_call
            self.longest_call = min(self.longest_call, estimate)
        return description

    async def note_longest_call(self) -> None:
        """If the learner has run out of memory, it has left out the calls above some length."""
        if found := await self.call(LearnerCalls.longest_call):
            self.longest_call, self._has_run_out = min(self.longest_call, found), True

    @property
    def too_long(self) -> str:
        """Why calls above `longest_call` are skipped, and what helps."""
        if self._has_run_out:
            return (
                f"are longer than {self.longest_call:,} tokens, above which the learner ran out of memory "
                "(give it more, or lower --max-context so that the agent is told)"
            )
        if self.longest_call == self._settings.learner.max_call_tokens:
            return f"are longer than the {self.longest_call:,} tokens of learner.max_call_tokens"
        return (
            f"are longer than the {self.longest_call:,} tokens that fit the learner's memory (a lower "
            "learner.token_budget leaves more room, and learner.max_call_tokens overrules the estimate)"
        )

    async def encode(self, examples: Iterable[tuple[Json, Json]]) -> list[Sample]:
        """A few at a time, since each repeats its whole conversation as text."""
        samples, remaining = list[Sample](), iter(examples)
        while part := list(islice(remaining, 16)):
            samples += await self.call(LearnerCalls.encode, part)
        return samples

    async def hold(self, version: PolicyVersion) -> None:
        """Has a living learner hold this version."""
        if self._has_failed:
            await self._service.process.stop()  # it may be half way through a step
            await self.start(version)
        elif self._service.process.exit.done():
            self._has_failed = True
            raise self._service.failure()
        elif (version.adapters, version.weights) != (self.version.adapters, self.version.weights):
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
