"""`train`: the loop, with tasks that we run as its source, and every new version served."""

from collections.abc import Callable
from contextlib import aclosing
from typing import NamedTuple

from lightning_rl.commands import from_logs, guidance, improvers, parts
from lightning_rl.commands.conclusion import conclude
from lightning_rl.commands.run import Run, opened
from lightning_rl.config import Settings
from lightning_rl.episodes.command import Command
from lightning_rl.episodes.guidance import GuidanceSources
from lightning_rl.episodes.scoring import Scorer
from lightning_rl.episodes.task_sets import problem_of, training_and_held_out
from lightning_rl.errors import InputError
from lightning_rl.hooks import Method
from lightning_rl.learning.credit import Credit
from lightning_rl.learning.prompt.improver import prompt_plugins
from lightning_rl.loop.guided_source import GuidedSource
from lightning_rl.loop.log_source import LogSource
from lightning_rl.loop.loop import Loop
from lightning_rl.loop.run_length import RunLength
from lightning_rl.loop.task_source import BrokenRewardCheck, TaskSource
from lightning_rl.observe.observer import Observer
from lightning_rl.records import Episode, Json, Release, Task
from lightning_rl.store.directory import TASKS_CHECKSUM, remembered
from lightning_rl.store.state import Conditions, Progress
from lightning_rl.system.logs import log, once
from lightning_rl.versions import conditions
from lightning_rl.versions.always import Always
from lightning_rl.versions.deployment import Deployment
from lightning_rl.versions.evaluation import Evaluator
from lightning_rl.versions.start import with_rank_of_start


class Training(NamedTuple):
    """All of a run that is known before any process starts. `plan` and a sweep begin with it too."""

    settings: Settings  # with the run's length filled in
    command: Command
    scorer: Scorer
    credit: Credit
    tasks: list[Task]
    held_out: list[Task]
    sources: GuidanceSources
    teacher: guidance.Teacher | None
    length: RunLength
    prompters: list[Method]


def prepared(settings: Settings) -> Training:
    """Refuses what cannot work, and leaves the run directory as it is."""
    command, scorer = Command(settings), Scorer(settings)
    tasks, held_out = training_and_held_out(settings, command, scorer)
    credit = parts.credit(settings, tasks)
    _check_settings(settings, credit, scorer)
    sources = GuidanceSources(settings, tasks, command.adapter)
    prompters = prompt_plugins(settings, has_tasks=True)
    taken = {name for plugin in sources.plugins + prompters for name in plugin.arguments}
    teaches = bool({"teacher", "write"} & taken)
    for flag, is_used in (("reference", "reference" in taken), ("teacher", teaches)):
        if getattr(settings, flag) and not is_used:
            log.warning(f"--{flag} is not used, because the setting `guidance` leaves it out.", extra=once(flag))
    length = guidance.run_length(settings, sources, command, tasks, prompters)
    steps = _steps(settings, length.default_steps + from_logs.imports_await(settings))
    filled_in = {"steps": steps, "teacher": settings.teacher if teaches else None}
    settings = settings.model_copy(update=filled_in)
    teacher, settings = guidance.chosen_teacher(settings), with_rank_of_start(settings)
    return Training(settings, command, scorer, credit, tasks, held_out, sources, teacher, length, prompters)


async def train(settings: Settings) -> Json:
    if not (settings.tasks or settings.improves_weights) and from_logs.has_imports(settings):
        return await from_logs.train_on_logs(settings)
    training = prepared(settings)
    settings, scorer, held_out = training.settings, training.scorer, training.held_out
    checksum = conditions.fingerprint(conditions.identity(training.tasks))
    kept_the_same = {"seed": settings.seed, TASKS_CHECKSUM: checksum, "improve": settings.improve}
    learns = settings.improves_weights

    async with scorer.started(), opened(settings, runs_agents=True, learns=learns, training=kept_the_same) as run:
        run.versions.begin(settings.learner.start_from, settings.roles)
        state = run.store.state
        scoring = conditions.note(state, settings, training.command, scorer, held_out)
        step, evaluations = (state.progress or Progress()).step, state.evaluations.read()
        measured = {entry["step"] for entry in evaluations if entry.get("conditions") == scoring.name}
        if evaluations and not measured:
            log.warning(
                "The agent, the reward or the held-out tasks have changed, so earlier held-out scores cannot be "
                "compared with later ones. The comparison starts again here. For a new run, change --run-dir."
            )
        if step and step >= settings.steps:
            log.warning(
                f"Nothing is left to train: this run has taken {step} of {settings.steps} steps, and keeps the "
                "settings that it had. To go on, raise --steps. To start afresh, change --run-dir."
            )
        if step < settings.steps or (held_out and step not in measured):
            await _run_loop(run, training, scoring)
        status = run.store.status()

    conclude(settings, status, scoring.name)
    return {**status, "run_dir": str(settings.run_dir)}


def _steps(settings: Settings, default: int) -> int:
    """Without --steps, a run keeps the length that it had, unless that was a short trial."""
    if "steps" in settings.model_fields_set:
        return settings.steps
    assert settings.run_dir
    stored, training = remembered(settings.run_dir)
    if training and stored.get("steps", 0) >= min(settings.steps, default):
        return stored["steps"]
    return default


async def _run_loop(run: Run, training: Training, scoring: Conditions) -> None:
    _, command, scorer, credit, tasks, held_out, sources, teacher, length, prompters = training
    settings, store, versions = run.settings, run.store, run.versions
    environment = await parts.environment(run, command, scorer, tasks + held_out)
    observer = Observer(settings, run.dir, store, run.stack)
    latest = versions.get(store.state.latest_version)
    weights = await improvers.of_weights(run, credit, latest, latest, teacher.model if teacher else None)
    checks: list[Callable[[Episode], None]] = [*([weights.check_episode] if weights else []), BrokenRewardCheck()]
    runner = parts.runner(run, environment, scorer, checks, scoring.since)
    improver = improvers.combined(run, weights, prompters, improvers.training_tasks(run, runner, tasks))
    if teacher:
        await guidance.start_teacher(run, teacher)
    if sources.plugins:
        guide = guidance.guide(run, sources, runner, command, tasks, scoring.since)
        source: TaskSource = GuidedSource(settings, store, runner, tasks, guide, length)
    else:
        source = TaskSource(settings, store, runner, tasks)
    deployment = Deployment(run.fleet, store, versions, settings.learner.keep_versions, runner.versions_in_use)
    report = observer.report_progress
    evaluator = Evaluator(runner, held_out, scoring.name, settings.failure_reward, store, deployment, report)
    chooser = Always(store.state, evaluator, lambda step: settings.evaluation.is_due(step, settings.steps))

    async def first_episode_then_loop() -> None:
        async with aclosing(source):
            if not source.is_exhausted:
                await source.try_first_episode()
            batches = LogSource(settings, store, Scorer(settings, live=True), source) if prompters else source
            await Loop(batches, improver, chooser, deployment, store, versions, report).run()

    if not source.is_exhausted:
        _introduce(run, credit, tasks, held_out)
        if promoted := store.state.release.promoted:
            log.warning(f"Training goes on from the latest version, so version {promoted[-1]} is no longer promoted.")
            store.state.release = Release()
    log.info(f"The dashboard: {run.dashboard}")
    await run.supervised(first_episode_then_loop())


def _check_settings(settings: Settings, credit: Credit, scorer: Scorer) -> None:
    if not scorer.gives_rewards:
        raise InputError(
            "Say how episodes are scored, with --reward exact, contains, numeric, f1, exit-code or FILE.py:FUNCTION."
        )
    if "*" in settings.route and settings.improves_weights:
        raise InputError(
            "With --route '*=...' every call goes to a provider, which leaves nothing to train. "
            "--improve prompt learns in the prompt."
        )
    if credit.method.declares("NEEDS_BRANCHES") and not settings.branches:
        raise InputError(
            f"--credit {credit.method.name} needs --branches, such as 8. A branch runs the agent again from its start, "
            "so its tools run again too."
        )


def _introduce(run: Run, credit: Credit, tasks: list[Task], held_out: list[Task]) -> None:
    settings, step = run.settings, (run.store.state.progress or Progress()).step
    decoding = f"at temperature {settings.evaluation.temperature:g}" if settings.evaluation.temperature else "greedily"
    log.info(
        f"{f'Resuming after step {step}. ' if step else ''}Training on {len(tasks)} tasks at temperature "
        f"{settings.temperature:g}, whatever the agent asks for. {len(held_out)} held-out tasks are decoded {decoding}."
    )
    if from_logs.imports_await(settings):
        log.info(from_logs.LOGS_ARE_SHOWN)
    if not held_out:
        log.warning("There are too few tasks to hold any out, so nothing is evaluated. Give --eval-tasks.")
    trained = {problem_of(task, settings) for task in tasks}
    if shared := len(trained & {problem_of(task, settings) for task in held_out}):
        log.warning(f"{shared} held-out tasks are also training tasks, so the held-out score will flatter.")
    if settings.group_size == 1 and settings.improves_weights and not credit.method.declares("NEEDS_NO_GROUPS"):
        log.warning("A group of one has nothing to be compared with, so its advantage is 0. Raise --group-size.")
