"""What `train` and `serve --learn` share: a learner beside the engines, and one step from groups to a commit."""

import asyncio
import copy
import shutil
import time
from collections.abc import Awaitable, Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import msgspec

from lightning_rl.commands import run
from lightning_rl.config import Settings
from lightning_rl.errors import InputError
from lightning_rl.hooks import Method
from lightning_rl.learning import preflight
from lightning_rl.learning.credit import Credit, Credited
from lightning_rl.learning.learner.calls import LearnerCalls
from lightning_rl.loop import figures
from lightning_rl.loop.checks import Checks
from lightning_rl.loop.task_source import Progress
from lightning_rl.observe.diagnosis import findings
from lightning_rl.records import Episode, Json, PolicyVersion, Skip
from lightning_rl.store import directory
from lightning_rl.system.concurrency import gather_all
from lightning_rl.system.processes import Service

_NOT_MEASURED = {"tokens_packed": 0, "logprob_gap": None, "drift": None}
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")

Groups = list[list[Episode]]


class Steps:
    learner: Service
    checks: Checks

    def __init__(self, current: run.Run, credit: Credit) -> None:
        self._run, self._credit = current, credit
        self._settings, self._store, self._report = current.settings, current.store, current.report
        self.progress = msgspec.convert(self._store.get("progress", {}), Progress, str_keys=True)
        self.versions = self._store.versions()
        self.version = self.versions[-1]  # the one that the learner holds
        self._sinks: list[Any] = []
        self._shown: set[str] = set()
        credit._recall = lambda id: (episode := self._store.episode(id)) and self._store.with_details(episode, {})

    async def start(self, version: PolicyVersion, served: PolicyVersion) -> None:
        self.version = version
        self.learner, description = await start_learning(self._run, version, served)
        vocabulary = description["vocabulary"]
        found = await preflight.check_engines(self._run, self.learner, vocabulary) if self._settings.preflight else []
        self.checks = Checks(self._settings, self._report, self._credit.method, vocabulary, found)

    async def credit(
        self, gather: Callable[[], Awaitable[Groups]], rounds: bool = True
    ) -> tuple[Groups, Credited, Json]:
        """Gathers groups for as long as the selection asks for more. Also gives the plugins' state after the step."""
        groups, unknown, round = Groups(), list[int](), 0
        while True:
            more, round = await gather(), round + 1
            unknown += self.checks.batch([episode for group in more for episode in group])
            groups += more
            state = copy.deepcopy(self.progress.plugins)
            credited = self._credit.assign(groups, state, self.progress.step, round)
            if not (credited.wants_more and rounds):
                credited.skips |= dict.fromkeys(unknown, Skip.OUT_OF_VOCABULARY)
                return groups, credited, state

    async def learn(self, groups: Groups, credited: Credited, began: float) -> tuple[PolicyVersion, Json]:
        """The next version, and the step's record. A batch without signal changes nothing, and costs nothing."""
        gathered, number = time.monotonic(), self.version.number
        version, measured = self.version, _NOT_MEASURED
        samples, totals = self._credit.samples(credited, number)
        if samples and not any(sample.fresh for sample in samples):
            # The gap needs calls from the learner's own weights. These are measured, and have no weight in the loss.
            recent = filter(self.checks.in_vocabulary, self._store.latest_calls(number, 2))
            samples += [self._credit.sample(call, number) for call in recent]
        if samples:
            reply = await self.learner.call(
                self._settings.learner.timeout,
                LearnerCalls.step,
                samples=samples,
                totals=totals,
                number=len(self.versions),
            )
            version, measured = reply
        return version, {
            "step": self.progress.step + 1,
            "policy_version": version.number,
            "staleness": max(self.distance(episode.policy_version) for group in groups for episode in group),
            **measured,
            "tokens_sent": sum(len(sample.prompt_ids) + len(sample.response_ids) for sample in samples),
            **figures.of_batch(groups, credited),
            "gap_alarm": self.checks.alarm,
            "learner_seconds": time.monotonic() - gathered,
            "seconds": time.monotonic() - began,
            "time": time.time(),
        }

    def commit(self, groups: Groups, credited: Credited, state: Json, version: PolicyVersion, record: Json) -> None:
        """The step happens here, all of it or none of it."""
        store, episodes = self._store, [episode for group in groups for episode in group]
        with store.transaction(durable=True):
            for episode in episodes:
                store.update_episode(episode.id, trained_step=record["step"], due=None)
            for call_id, reason in credited.skips.items():
                store.skip_calls([call_id], reason)
            store.set_advantages(credited.advantages)
            if version != self.version:
                store.state.versions.append(version)
            store.state.steps.append(record)
            store.put("progress", msgspec.structs.replace(self.progress, step=record["step"], plugins=state))
            if self._settings.learn:
                store.put("learnt_live", True)
                if (release := store.state.release).head == self.version.number:  # unless it was rolled back meanwhile
                    store.put("release", msgspec.structs.replace(release, head=version.number))
                else:
                    store.put("release", msgspec.structs.replace(release, judged=version.number))
        self.progress.step, self.progress.plugins = record["step"], state
        if version != self.version:
            self.versions.append(version)
        self.version = version

    async def prune(self, resumable: set[int]) -> None:
        """Removes versions from the disk, but not the latest few, the best, those loaded or those named."""
        latest = len(self.versions) - 1
        recent = range(latest - self._settings.learner.keep_versions + 1, latest)
        kept = {*self._run.fleet.loaded, *recent, (self._store.get("best") or {}).get("policy_version", 0)}
        await asyncio.to_thread(directory.prune, self._run.dir, latest, kept, resumable)

    def distance(self, other: int) -> int:
        """The updates that lie between a version and the learner's, through their common ancestor."""
        ends, updates = [other, self.version.number], 0
        while ends[0] != ends[1]:
            older, newer = sorted(ends)
            parent = self.versions[newer].parent
            ends, updates = [older, newer - 1 if parent is None else parent], updates + 1
        return updates

    @contextmanager
    def sinks(self) -> Iterator[None]:
        plugins = [Method("sink", name, self._settings.methods) for name in self._settings.sinks]
        values = self._settings.model_dump(mode="json")
        with ExitStack() as stack:
            for plugin in plugins:
                self._sinks.append(sink := plugin(run_dir=self._run.dir, run_settings=values))
                if not isinstance(sink, Generator):
                    raise InputError(
                        f"The sink {plugin.name!r} must be a generator: `step, figures = yield` in a loop."
                    )
                next(stack.enter_context(closing(sink)))
            yield

    def tell(self, kind: str, entry: Json) -> None:
        """Passes a step or an evaluation on to the sinks."""
        numbers = {f"{kind}/{name}": value for name, value in entry.items() if type(value) in (int, float)}
        for sink in list(self._sinks):
            try:
                sink.send(
                    (entry["step"], {k: v for k, v in numbers.items() if k.partition("/")[2] not in ("step", "time")})
                )
            except Exception as error:
                self._sinks.remove(sink)
                self._report.warn(f"A sink failed, and gets no more figures: {type(error).__name__}: {error}")
        self.diagnose()

    def diagnose(self) -> None:
        """Shows each finding when it first appears."""
        found = findings(self._store.status(recent=1000))
        for finding in (finding for finding in found if finding.name not in self._shown):
            self._report.warn(f"  {finding}")
        self._shown = {finding.name for finding in found}


async def start_learning(current: run.Run, version: PolicyVersion, served: PolicyVersion) -> tuple[Service, Json]:
    """Starts the engines and the learner, side by side unless they share a GPU."""
    current.report.say(f"Loading {current.settings.model}")
    if current.placement.shared:
        await current.fleet.start(served)  # vLLM sizes its cache by the free memory, which must hold still meanwhile
        learner, description = await current.learner(version)
    else:
        jobs: list[Awaitable[Any]] = [current.learner(version), current.fleet.start(served)]
        (learner, description), _ = await gather_all(jobs)
    ranks = f", {description['ranks']} ranks by {current.settings.learner.parallel}" if description["ranks"] > 1 else ""
    current.report.say(
        f"Engine: {current.placement.kind}. Learner: {description['device']}{ranks}, {description['dtype']}, "
        f"learning rate {description['learning_rate']:.1e}."
    )
    if reason := description["unpacked_reason"]:
        current.report.warn(f"This model is trained one row per conversation, which is slower, because {reason}.")
    return learner, description


def begin_history(current: run.Run) -> None:
    """Records version 0: the base model, or a copy of the adapter that the run starts from."""
    settings, store = current.settings, current.store
    if store.get("progress") is not None:
        return
    adapters = {}
    if source := settings.learner.start_from:
        shutil.rmtree(current.dir / "versions/0", ignore_errors=True)
        (current.dir / "versions/0/adapter").mkdir(parents=True)
        for name in _ADAPTER_FILES:
            shutil.copyfile(source / name, current.dir / "versions/0/adapter" / name)
        adapters = dict.fromkeys(settings.roles, "versions/0/adapter")
    with store.transaction():
        store.clear("version", "eval")
        store.put("held_out_scores", {})
        store.state.versions.append(PolicyVersion(0, adapters))


def adopt_start(settings: Settings) -> Settings:
    """An adapter to start from decides the rank."""
    if source := settings.learner.start_from:
        try:
            config = msgspec.json.decode((source / _ADAPTER_FILES[0]).read_bytes())
            (source / _ADAPTER_FILES[1]).stat()
            learner = settings.learner.model_copy(update={"lora_rank": config["r"], "lora_alpha": config["lora_alpha"]})
            return settings.model_copy(update={"learner": learner})
        except (OSError, KeyError, msgspec.DecodeError) as error:
            raise InputError(
                f"learner.start_from must be a folder with a PEFT LoRA adapter in safetensors: {error}"
            ) from None
    return settings
