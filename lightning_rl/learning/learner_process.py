"""The loop's handle on the learner, which runs in a process of its own, or in one for each rank."""

import math
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from itertools import islice
from typing import Any, Concatenate, NoReturn, ParamSpec, TypeVar

from msgspec.structs import replace

from lightning_rl.engines.launch import Placement, gpu_environment
from lightning_rl.engines.memory import Estimate
from lightning_rl.engines.nodes.client import Node
from lightning_rl.images import images_in
from lightning_rl.learning.learner.calls import WITHOUT_THE_MODEL, Description, LearnerCalls, LearnerSpec
from lightning_rl.learning.node_ranks import SERVICE, NodeRanks
from lightning_rl.records import Json, PolicyVersion, Sample
from lightning_rl.system.processes import Children, Service

P = ParamSpec("P")
T = TypeVar("T")


class LearnerProcess:
    """Starts the learner, and starts it again once its death has been reported."""

    _service: Service

    def __init__(
        self,
        spec: LearnerSpec,
        children: Children,
        placement: Placement,
        memory: Estimate | None,
        nodes: Sequence[Node] = (),
        engines_asleep: Callable[[], AbstractAsyncContextManager[None]] | None = None,
    ) -> None:
        """With `engines_asleep`, the learner is on its GPU only while that lasts."""
        self._spec, self._settings, self._children, self._gpus = spec, spec.settings, children, placement.learner
        self._elsewhere = NodeRanks(spec.settings, spec.run_dir, nodes, placement.nodes)
        self._engines_asleep = engines_asleep
        self.version = PolicyVersion(0)  # the one that it holds
        self._has_failed, self._has_run_out, self._memory = False, False, memory
        self.longest_call: float = spec.settings.learner.max_call_tokens or math.inf  # that it can train, in tokens

    async def start(self, version: PolicyVersion) -> Description:
        spec = replace(self._spec, version=version, token_budget=self._memory.token_budget if self._memory else None)
        async with self._on_the_gpu(is_loading=True):
            meeting = await self._elsewhere.start(version)
            env, ranks = gpu_environment(self._gpus), self._settings.learner.ranks - self._elsewhere.count
            self._service = await self._children.service("learner", SERVICE, spec, env, ranks, meeting)
            description = await self._elsewhere.beside(self._service.receive(Description))
        self.version, self._has_failed = version, False
        if self._memory and not self._settings.learner.max_call_tokens:
            estimate = self._memory.longest_row if description["unpacked_reason"] else self._memory.longest_call
            self.longest_call = min(self.longest_call, estimate)
        return description

    @asynccontextmanager
    async def _on_the_gpu(self, is_loading: bool = False) -> AsyncIterator[None]:
        if not self._engines_asleep:
            yield
            return
        async with self._engines_asleep():
            if not is_loading:
                await self._ask(LearnerCalls.take_device)
            yield
            await self._ask(LearnerCalls.leave_device)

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
            needs_tower = any(images_in(example["prompt"]) for example, _ in part)
            async with self._on_the_gpu() if needs_tower else nullcontext():
                samples += await self._ask(LearnerCalls.encode, part)
        return samples

    async def hold(self, version: PolicyVersion) -> None:
        """Has a living learner hold this version."""
        if self._has_failed:
            await self._service.process.stop()  # it may be half way through a step
            await self.start(version)
        elif self._service.has_ended:
            self._has_failed = True
            raise self._service.failure()
        elif (version.adapters, version.weights) != (self.version.adapters, self.version.weights):
            await self._elsewhere.share(version)
            await self.call(LearnerCalls.restore, version)
            self.version = version

    async def take_teacher(self, model: str) -> bool:
        await self._elsewhere.share_model(model)
        return await self.call(LearnerCalls.take_teacher, model)

    async def call(self, method: Callable[Concatenate[Any, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        async with nullcontext() if method in WITHOUT_THE_MODEL else self._on_the_gpu():
            return await self._ask(method, *args, **kwargs)

    async def _ask(self, method: Callable[Concatenate[Any, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return await self._elsewhere.beside(
                self._service.call(self._settings.learner.timeout, method, *args, **kwargs)
            )
        except Exception:
            self._has_failed = True
            raise

    async def watch(self) -> NoReturn:
        """Raises when it dies."""
        await self._elsewhere.beside(self._service.watch())
