"""The training loop: episodes, credit, a learner's step, one commit, a new version."""

import shlex
import time
from statistics import fmean

from lightning_rl.commands import run
from lightning_rl.config import Settings
from lightning_rl.episodes.command import Command
from lightning_rl.episodes.runner import Runner
from lightning_rl.episodes.scoring import Scorer
from lightning_rl.episodes.task_sets import both_sides
from lightning_rl.errors import InputError
from lightning_rl.learning.credit import Credit
from lightning_rl.loop.steps import Steps, adopt_start, begin_history
from lightning_rl.loop.task_source import Progress, Schedule
from lightning_rl.observe import plot
from lightning_rl.records import Json, Release, Task
from lightning_rl.store import directory
from lightning_rl.system.concurrency import watched
from lightning_rl.system.report import Report, duration, score, spread
from lightning_rl.versions import conditions, intervals
from lightning_rl.versions.evaluation import Tally, measure


class Trainer:
    def __init__(
        self, current: run.Run, runner: Runner, steps: Steps, tasks: list[Task], held_out: list[Task], scoring: str
    ) -> None:
        """`scoring` names the conditions under which episodes are scored."""
        self._run, self._runner, self._steps, self._held_out, self._conditions = (
            current,
            runner,
            steps,
            held_out,
            scoring,
        )
        self._settings, self._store, self._report = current.settings, current.store, current.report
        self._progress = steps.progress
        self._schedule = Schedule(self._settings, self._store, runner, tasks, self._progress)
        self._seconds: list[float] = []

    async def train(self) -> None:
        settings, progress = self._settings, self._progress
        self._runner.on_finished = self._steps.checks.episode
        try:
            if progress.step < settings.steps:
                self._steps.checks.first_episode(await self._schedule.first_episode())
            if self._store.state.evaluations.read() and not self._evals():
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
                episodes = settings.batch_size * ((settings.group_size or 1) + settings.branches)
                with self._report.bar(f"Step {progress.step + 1}/{settings.steps}", episodes):
                    await self._step()
        finally:
            await self._schedule.close()

    async def _step(self) -> None:
        began, steps, before = time.monotonic(), self._steps, self._steps.version
        groups, credited, state = await steps.credit(lambda: self._schedule.next_batch(before.number))
        version, record = await steps.learn(groups, credited, began)
        steps.commit(groups, credited, state, version, record)
        if version != before:
            await self._run.fleet.publish(version)
        await self._run.fleet.retire(self._runner.versions)
        await steps.prune(set(self._store.state.release.promoted))

        episodes = [episode for group in groups for episode in group]
        self._seconds = [*self._seconds[-4:], time.monotonic() - began]
        left = fmean(self._seconds) * (self._settings.steps - record["step"])
        self._report.say(
            f"Step {record['step']}/{self._settings.steps}: reward {score(record['reward'])}, "
            f"{record['groups_with_signal']}/{len(groups)} groups with signal{Tally().add(episodes).troubles()}, "
            f"{duration(self._seconds[-1])}" + (f", about {duration(left)} left" if left else "")
        )
        steps.tell("train", record)
        steps.checks.step(record, credited, episodes)

    def _evals(self) -> list[Json]:
        return conditions.comparable(self._store.state.evaluations.read(), self._conditions)

    async def _evaluate(self) -> None:
        step, version = self._progress.step, self._steps.version.number
        if not self._held_out or any(entry["step"] == step for entry in self._evals()):
            return
        tally, name = Tally(), f"{self._conditions}-v{version}"
        with self._report.bar("Evaluating", len(self._held_out)):
            await measure(self._runner, self._settings, self._held_out, name, 1, version, tally)
        entry = {"step": step, "policy_version": version, **tally.summary(), "conditions": self._conditions}
        with self._store.transaction():
            self._store.state.evaluations.append(entry)
            self._store.put("progress", self._store.get("progress", Progress()))
            self._note_best(entry, tally.scores)
        result = f"{score(entry['reward'])} on {tally.episodes} tasks{spread(entry)}{tally.troubles()}"
        self._report.say(f"Held-out reward at step {step}: {result}", "bold")
        self._steps.tell("eval", entry)

    def _note_best(self, entry: Json, scores: dict[str, float]) -> None:
        """Half of the tasks choose the best version, and the others report on it: its luck is not in its score."""
        choosing, reporting = (
            [scores[task.id] for task in self._held_out[half::2] if task.id in scores] for half in (0, 1)
        )
        best = self._store.get("best")
        beaten = choosing and (
            not best or best["conditions"] != self._conditions or fmean(choosing) >= best["chosen_by"]
        )
        if beaten and reporting:
            result = {
                "reward": fmean(reporting),
                "interval": intervals.of_mean(reporting),
                "chosen_by": fmean(choosing),
            }
            self._store.put("best", {name: entry[name] for name in ("step", "policy_version", "conditions")} | result)


async def train(settings: Settings, report: Report) -> Json:
    command, scorer, credit = Command(settings), Scorer(settings), Credit(settings)
    tasks, held_out = both_sides(settings, command, scorer)
    if not settings.reward:
        raise InputError(
            "Say how episodes are scored, with --reward exact, contains, numeric, f1, exit-code or FILE.py:FUNCTION."
        )
    if "*" in settings.route:
        raise InputError("With --route '*=...' every call goes to a provider, which leaves nothing to train.")
    if credit.method.declares("NEEDS_BRANCHES") and not settings.branches:
        raise InputError(
            f"--credit {credit.method.name} needs --branches, such as 8. A branch runs the agent again from its start, "
            "so its tools run again too."
        )
    settings = adopt_start(settings)
    credit.tasks = {task.id: task.fields for task in tasks}
    training = {"seed": settings.seed, "the tasks' checksum": conditions.fingerprint(tasks)}

    async with (
        scorer.started(),
        run.opened(settings, report, runs_agents=True, learns=True, training=training) as current,
    ):
        store = current.store
        begin_history(current)
        runner = await current.runner(command, scorer, tasks + held_out)
        scoring = conditions.note(store, settings, command, scorer, held_out)
        runner.reusable_since = scoring.since
        steps = Steps(current, credit)
        trainer = Trainer(current, runner, steps, tasks, held_out, scoring.name)
        if (promoted := store.state.release.promoted) and steps.progress.step < settings.steps:
            report.warn(f"Training goes on from the latest version, so version {promoted[-1]} is no longer promoted.")
            store.put("release", Release())
        with steps.sinks():
            latest = directory.chosen_version(store, current.dir, steps.version.number)
            await steps.start(latest, latest)
            steps.checks.start(steps.progress.step, tasks, held_out)
            report.say(f"The dashboard: {current.dashboard}")
            await current.supervised(watched(trainer.train(), [steps.learner.watch()]))
        result: Json = store.status() | {"run_dir": str(settings.run_dir)}

    _conclude(current, result | {"evals": conditions.comparable(result["evals"], scoring.name)})
    return result


def _conclude(current: run.Run, status: Json) -> None:
    report, folder, best = current.report, shlex.quote(str(current.dir)), status["best"]
    plot.save(status, current.dir / "reward.png")
    if evals := status["evals"]:
        start = f"at step {evals[0]['step']}" if evals[0]["policy_version"] else "before"
        before, after = score(evals[0]["reward"]), score(evals[-1]["reward"])
        report.say(f"Held-out reward: {before} {start}, {after} after{spread(evals[-1])}.", "bold green")
    if best and best["policy_version"] != status["policy_version"]:
        report.say(
            f"Version {best['policy_version']} did best on half of the held-out tasks, and has {score(best['reward'])}"
            f"{spread(best)} on the other half. To use it: lightning-rl promote {folder} {best['policy_version']}"
        )
    report.say(f"The curve: {current.dir / 'reward.png'}. Every episode: lightning-rl ui {folder}")
    if not status["policy_version"]:
        report.warn("No step had any signal, so the model is as it was.")
    report.say(f"Serve the result: lightning-rl serve --run-dir {folder}")
