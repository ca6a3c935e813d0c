"""Builds the parts of `train` in a folder of their own, and has a trial use them."""

import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from lightning_rl.commands import guidance, improvers, parts
from lightning_rl.commands.planning import report
from lightning_rl.commands.planning.forecast import Forecast
from lightning_rl.commands.planning.trial import Trial
from lightning_rl.commands.run import opened
from lightning_rl.commands.train import prepared
from lightning_rl.config import Settings
from lightning_rl.errors import RunError
from lightning_rl.gateway.pool import CostReached
from lightning_rl.loop.task_source import BrokenRewardCheck
from lightning_rl.records import Episode, Json
from lightning_rl.store.directory import has_begun
from lightning_rl.system.logs import log


async def plan(settings: Settings, seconds: float) -> Json:
    assert settings.run_dir
    began = time.time() - time.process_time()  # so far, this process has only imported
    training = prepared(settings)
    if has_begun(settings.run_dir):
        log.warning(f"{settings.run_dir} has begun, and `train` would resume it. This is the plan for a fresh run.")
    with _scratch_folder(settings) as folder:
        settings = training.settings.model_copy(update={"run_dir": folder, "store": None, "version": None})
        training = training._replace(credit=parts.credit(settings, training.tasks))
        scorer, tasks, teacher = training.scorer, training.tasks, training.teacher
        async with scorer.started(), opened(settings, runs_agents=True, learns=settings.improves_weights) as run:
            run.versions.begin(settings.learner.start_from, settings.roles)
            environment = await parts.environment(run, training.command, scorer, tasks + training.held_out)
            start = run.versions.get(0)
            weights = await improvers.of_weights(run, training.credit, start, start, teacher.model if teacher else None)
            checks: list[Callable[[Episode], None]] = [weights.check_episode] if weights else []
            runner = parts.runner(run, environment, scorer, [*checks, BrokenRewardCheck()])
            improver = improvers.combined(
                run, weights, training.prompters, improvers.training_tasks(run, runner, tasks)
            )
            if teacher:
                await guidance.start_teacher(run, teacher)
            found = await run.supervised(Trial(run, training, runner, improver, weights).findings(began, seconds))
            forecast = Forecast(found, settings, training.length, len(training.held_out), runner.concurrency)
            return report.as_json(found, forecast, settings, run.memory, (await run.gateways.load()).cost)


@contextmanager
def _scratch_folder(settings: Settings) -> Iterator[Path]:
    """The user's own servers must be able to read the versions in it, as they can those in the run directory."""
    assert settings.run_dir
    place = None
    if settings.adapter_dir:
        place = Path(settings.adapter_dir.partition("=")[0])
        place.mkdir(parents=True, exist_ok=True)
    elif settings.attached and settings.improves_weights:
        place = next(parent for parent in settings.run_dir.absolute().parents if parent.is_dir())
    folder = Path(tempfile.mkdtemp(prefix="lightning-rl-plan-", dir=place))
    if place:
        folder.chmod(0o755)
    has_useful_logs = False
    try:
        yield folder
    except RunError as error:
        if has_useful_logs := not isinstance(error, CostReached):
            log.warning(f"The trial failed. Its episodes and logs are kept in {folder}.")
        raise
    finally:
        if not has_useful_logs:
            shutil.rmtree(folder, ignore_errors=True)
