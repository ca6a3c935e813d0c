"""The training loop: episodes, credit, a learner's step, one commit, a new version."""

import asyncio
import shlex
import shutil
import time
from collections import Counter
from collections.abc import Awaitable
from statistics import fmean
from typing import Any

import msgspec

from lightning_rl.concurrency import gather_all, watched
from lightning_rl.config import Settings
from lightning_rl.credit import Credit, Credited
from lightning_rl.errors import InputError
from lightning_rl.records import Episode, Json, PolicyVersion, Skip, Task
from lightning_rl.runner.command import Command
from lightning_rl.runner.episodes import Runner
from lightning_rl.runner.scoring import Scorer
from lightning_rl.trainer import conditions, directory, plot, preflight, run
from lightning_rl.trainer.checks import Checks
from lightning_rl.trainer.evaluate import Tally, both_sides, measure
from lightning_rl.trainer.processes import Service
from lightning_rl.trainer.report import Report, duration, score
from lightning_rl.trainer.schedule import Progress, Schedule

_NOT_MEASURED = {"tokens_packed": 0, "logprob_gap": None, "drift": None, "entropy": None}


class Trainer:
    def __init__(
        self,
        current: run.Run,
        runner: Runner,
        learner: Service,
        credit: Credit,
        checks: Checks,
        tasks: list[Task],
        held_out: list[Task],
    ) -> None:
        self._run, self._runner, self._learner, self._credit, self._checks = current, runner, learner, credit, checks
        self._settings, self._store, self._report = current.settings, current.store, current.report
        self._held_out, self._conditions = held_out, current.store.get("conditions")["name"]
        self._version = current.store.versions()[-1]
        self._progress = msgspec.convert(current.store.get("progress", {}), Progress, str_keys=True)
        self._schedule = Schedule(self._settings, self._store, runner, tasks, self._progress)
        self._seconds: list[float] = []
        runner.on_finished = checks.episode

    async def train(self) -> None:
        settings, progress = self._settings, self._progress
        try:
            if progress.step < settings.steps:
                self._checks.first_episode(await self._schedule.first_episode())
            if self._store.history("eval") and not self._evals():
                self._report.warn(
                    "The agent, the reward or the held-out tasks have changed, so earlier held-out scores cannot be "
                    "compared with later ones. The comparison starts again here. For a new run, change --run-dir."
                )
            while True:
                every = settings.evaluation.every
                if not self._evals() or progress.step >= settings.steps or (every and progress.step % every == 0):
                    await self._evaluate()
                if progress.step >= settings.steps:
                    return
                with self._report.bar(
                    f"Step {progress.step + 1}/{settings.steps}", settings.batch_size * (settings.group_size or 1)
                ):
                    await self._step()
        finally:
            await self._schedule.close()

    async def _step(self) -> None:
        began, progress = time.monotonic(), self._progress
        groups = await self._schedule.next_batch(self._version.number)
        gathered = time.monotonic()
        episodes = [episode for group in groups for episode in group]
        unknown = self._checks.batch(episodes)
        credited = self._credit.assign(groups, progress.plugins)
        credited.skips |= dict.fromkeys(unknown, Skip.OUT_OF_VOCABULARY)
        version, figures = await self._learn(credited)

        calls = [call for episode in episodes for call in episode.calls]
        skipped = Counter(str(reason) for call in calls if (reason := call.skipped or credited.skips.get(call.id)))
        progress.step += 1
        tally = Tally().add(episodes)
        record = {
            "step": progress.step,
            "policy_version": version.number,
            **tally.summary(),
            "groups": len(groups),
            "groups_with_signal": sum(
                any(credited.advantages.get(c.id) for e in group for c in e.calls) for group in groups
            ),
            "calls": {"recorded": len(calls), "trainable": len(credited.advantages), "skipped": skipped},
            "staleness": max(self._version.number - episode.policy_version for episode in episodes),
            "tokens_flat": sum(
                len(call.prompt_ids) + len(call.response_ids) for call in calls if call.id in credited.advantages
            ),
            "tokens_sampled": sum(len(call.response_ids) for call in calls),
            **figures,
            "learner_seconds": time.monotonic() - gathered,
            "seconds": time.monotonic() - began,
        }
        self._commit(episodes, credited, version, record)
        await self._publish(version)
        self._seconds.append(time.monotonic() - began)
        left = fmean(self._seconds[-5:]) * (self._settings.steps - progress.step)
        self._report.say(
            f"Step {progress.step}/{self._settings.steps}: reward {score(record['reward'])}, "
            f"{record['groups_with_signal']}/{len(groups)} groups with signal{tally.troubles()}, "
            f"{duration(self._seconds[-1])}" + (f", about {duration(left)} left" if left else "")
        )
        self._checks.step(record, credited, episodes)

    async def _learn(self, credited: Credited) -> tuple[PolicyVersion, Json]:
        """A batch without signal changes nothing, and costs nothing."""
        samples, totals = self._credit.samples(credited, self._version.number)
        if not samples:
            return self._version, _NOT_MEASURED
        if not any(sample.fresh for sample in samples):
            # The gap needs calls from the learner's own weights. These are measured, and have no weight in the loss.
            recent = filter(self._checks.in_vocabulary, self._store.latest_calls(self._version.number, 2))
            samples += [self._credit.sample(call, self._version.number) for call in recent]
        reply = await self._learner.request("step", samples=samples, totals=totals)
        return msgspec.convert(reply["version"], PolicyVersion), reply["figures"]

    def _commit(self, episodes: list[Episode], credited: Credited, version: PolicyVersion, record: Json) -> None:
        """The step happens here, all of it or none of it."""
        store = self._store
        with store.transaction(durable=True):
            for episode in episodes:
                store.update_episode(episode.id, trained_step=record["step"])
            for call_id, reason in credited.skips.items():
                store.skip_calls([call_id], reason)
            store.set_advantages(credited.advantages)
            if version != self._version:
                store.append("version", version)
            store.append("step", record)
            store.put("progress", self._progress)

    async def _publish(self, version: PolicyVersion) -> None:
        if version != self._version:
            self._version = version
            await self._run.fleet.publish(version)
        in_use = {episode.policy_version for episode in self._runner.running.values()}
        await self._run.fleet.retire(in_use)
        recent = range(version.number - self._settings.learner.keep_versions + 1, version.number)
        await asyncio.to_thread(directory.prune, self._run.dir, version.number, {*in_use, *recent})

    def _evals(self) -> list[Json]:
        return conditions.comparable(self._store.history("eval"), self._conditions)

    async def _evaluate(self) -> None:
        step, version = self._progress.step, self._version.number
        if not self._held_out or any(entry["step"] == step for entry in self._evals()):
            return
        tally, name = Tally(), f"{self._conditions}-v{version}"
        with self._report.bar("Evaluating", len(self._held_out)):
            await measure(self._runner, self._settings, self._held_out, name, 1, version, tally)
        with self._store.transaction():
            entry = {"step": step, "policy_version": version, **tally.summary(), "conditions": self._conditions}
            self._store.append("eval", entry)
            self._store.put("progress", self._store.get("progress", Progress()))
        result = f"{score(tally.summary()['reward'])} on {tally.episodes} tasks{tally.troubles()}"
        self._report.say(f"Held-out reward at step {step}: {result}", "bold")


async def start_learning(current: run.Run, version: PolicyVersion) -> tuple[Service, Json]:
    """Starts the engines and the learner, side by side unless they share a GPU."""
    current.report.say(f"Loading {current.settings.model}")
    if current.placement.shared:
        await current.fleet.start(version)  # vLLM sizes its cache by the free memory, which must hold still meanwhile
        learner, description = await current.learner(version)
    else:
        jobs: list[Awaitable[Any]] = [current.learner(version), current.fleet.start(version)]
        (learner, description), _ = await gather_all(jobs)
    current.report.say(
        f"Engine: {current.placement.kind}. Learner: {description['device']}, {description['dtype']}, "
        f"learning rate {description['learning_rate']:.1e}."
    )
    if reason := description["unpacked_reason"]:
        current.report.warn(f"This model is trained one row per conversation, which is slower, because {reason}.")
    return learner, description


def _begin_history(current: run.Run) -> None:
    """Records version 0: the base model, or a copy of the adapter that the run starts from."""
    settings, store = current.settings, current.store
    if store.get("progress") is not None:
        return
    adapters = {}
    if source := settings.learner.start_from:
        shutil.rmtree(current.dir / "versions/0", ignore_errors=True)
        (current.dir / "versions/0/adapter").mkdir(parents=True)
        for name in ("adapter_config.json", "adapter_model.safetensors"):
            shutil.copyfile(source / name, current.dir / "versions/0/adapter" / name)
        adapters = dict.fromkeys(settings.roles, "versions/0/adapter")
    with store.transaction():
        store.clear("version", "eval")
        store.append("version", PolicyVersion(0, adapters))


def _adopt_start(settings: Settings) -> None:
    """An adapter to start from decides the rank."""
    if source := settings.learner.start_from:
        try:
            config = msgspec.json.decode((source / "adapter_config.json").read_bytes())
            (source / "adapter_model.safetensors").stat()
            settings.learner.lora_rank, settings.learner.lora_alpha = config["r"], config["lora_alpha"]
        except (OSError, KeyError, msgspec.DecodeError) as error:
            raise InputError(
                f"learner.start_from must be a folder with a PEFT LoRA adapter in safetensors: {error}"
            ) from None


async def train(settings: Settings, report: Report) -> Json:
    command, scorer, credit = Command(settings), Scorer(settings), Credit(settings)
    tasks, held_out = both_sides(settings, command, scorer)
    if not settings.reward:
        raise InputError(
            "Say how episodes are scored, with --reward exact, contains, numeric, f1, exit-code or FILE.py:FUNCTION."
        )
    if "*" in settings.route:
        raise InputError("With --route '*=...' every call goes to a provider, which leaves nothing to train.")
    _adopt_start(settings)
    training = {"seed": settings.seed, "the tasks' checksum": conditions.fingerprint(tasks)}

    async with (
        scorer.started(),
        run.opened(settings, report, runs_agents=True, learns=True, training=training) as current,
    ):
        store = current.store
        _begin_history(current)
        runner = await current.runner(command, scorer, tasks + held_out)
        scoring = conditions.note(store, settings, command, scorer, held_out)
        runner.reusable_since = scoring.since
        learner, description = await start_learning(current, directory.chosen_version(store, current.dir, None))
        findings = (
            await preflight.check_engines(current, learner, description["vocabulary"]) if settings.preflight else []
        )
        checks = Checks(settings, report, credit.method.name, description["vocabulary"], findings)
        checks.start(store.get("progress", {}).get("step", 0), tasks, held_out)
        trainer = Trainer(current, runner, learner, credit, checks, tasks, held_out)
        await current.supervised(watched(trainer.train(), [learner.watch()]))
        result: Json = store.status() | {"run_dir": str(settings.run_dir)}

    _conclude(current, result | {"evals": conditions.comparable(result["evals"], scoring.name)})
    return result


def _conclude(current: run.Run, status: Json) -> None:
    report = current.report
    plot.save(status, current.dir / "reward.png")
    if evals := status["evals"]:
        start = f"at step {evals[0]['step']}" if evals[0]["policy_version"] else "before"
        before, after = score(evals[0]["reward"]), score(evals[-1]["reward"])
        report.say(f"Held-out reward: {before} {start}, {after} after.", "bold green")
    report.say(f"The curve: {current.dir / 'reward.png'}")
    if not status["policy_version"]:
        report.warn("No step had any signal, so the model is as it was.")
    report.say(f"Serve the result: lightning-rl serve --run-dir {shlex.quote(str(current.dir))}")
