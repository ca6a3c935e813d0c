"""The commands that start processes: plan, train, eval, serve, replay and doctor."""

import contextlib
import shutil
import tempfile
from argparse import Namespace
from pathlib import Path

from lightning_rl import config
from lightning_rl.commands import compare_report, flags, settings_files, sweep
from lightning_rl.commands import doctor as doctor_command
from lightning_rl.commands import evaluate as evaluate_command
from lightning_rl.commands import replay as replay_command
from lightning_rl.commands import serve as serve_command
from lightning_rl.commands import train as train_command
from lightning_rl.commands.output import result_channel
from lightning_rl.commands.planning import plan as plan_command
from lightning_rl.commands.planning import report
from lightning_rl.commands.settings import resolve
from lightning_rl.errors import InputError, RunError, suggest
from lightning_rl.store import Store, directory, exists
from lightning_rl.system.concurrency import interruptible
from lightning_rl.system.logs import log
from lightning_rl.system.processes import RESUMES


def settings_from(arguments: Namespace) -> config.Settings:
    """Of a sweep, those of its first run."""
    file, given = flags.written_settings(arguments)
    if arguments.name in ("train", "plan"):
        return next(iter(sweep.runs(file, given).values()), None) or resolve("train", file, given)
    return resolve(arguments.name, file, given)


def plan(arguments: Namespace) -> int:
    if not arguments.seconds >= 0:
        raise InputError(f"--seconds cannot be {arguments.seconds:g}. Give 0 or more.")
    if runs := sweep.runs(*flags.written_settings(arguments)):
        log.info(f"The sweep has {len(runs)} runs. This is the plan for the first, {next(iter(runs))}.")
    settings = settings_from(arguments)
    with result_channel(arguments.json, report.as_lines) as show:
        show(interruptible(plan_command.plan(settings, min(arguments.seconds, 1e9))))
    return 0


def train(arguments: Namespace) -> int:
    if runs := sweep.runs(*(written := flags.written_settings(arguments))):
        with result_channel(arguments.json, compare_report.as_lines) as show:
            job = sweep.train_all(runs, list(sweep.swept(*written)))
            show(result := interruptible(job, "The same command resumes the sweep."))
        return 1 if result["failed"] else 0
    settings = settings_from(arguments)
    with result_channel(arguments.json) as show:
        show(interruptible(train_command.train(settings), RESUMES))
    return 0


def _warn_of_missing_run(arguments: Namespace, settings: config.Settings) -> None:
    """A --run-dir that is given without a model is meant to bring one. A slip in its name would begin a new run."""
    run_dir, names_model = settings.run_dir, arguments.model or arguments.engine or arguments.route
    if run_dir and arguments.run_dir and not (names_model or settings.store or exists(run_dir)):
        nearest = f" {suggest(run_dir.name, beside)}" if (beside := directory.names_beside(run_dir)) else ""
        log.warning(f"{run_dir} holds no run, so nothing that a run has learnt is in use.{nearest}")


def evaluate(arguments: Namespace) -> int:
    _warn_of_missing_run(arguments, settings := settings_from(arguments))
    with result_channel(arguments.json) as show:
        show(result := interruptible(evaluate_command.evaluate(settings)))
    return 0 if result["completed"] else 1


def serve(arguments: Namespace) -> int:
    _warn_of_missing_run(arguments, settings := settings_from(arguments))
    with result_channel(arguments.json) as show, contextlib.suppress(KeyboardInterrupt):
        interruptible(serve_command.serve(settings, show))
    return 0


def replay(arguments: Namespace) -> int:
    with contextlib.closing(Store(arguments.run_dir)) as store:
        stored = store.state.settings | {"run_dir": str(arguments.run_dir), "learn": False}
    settings = config.validated(config.Settings, settings_files.merged(stored, flags.assigned(arguments.set)))
    with result_channel(arguments.json) as show:
        show(interruptible(replay_command.replay(settings, arguments.episode, arguments.point)))
    return 0


def doctor(arguments: Namespace) -> int:
    """Works beside where the run directory would be, since the servers must be able to see that place."""
    settings = settings_from(arguments)
    assert settings.run_dir
    longest_call = 0
    if exists(settings.run_dir):
        with contextlib.closing(Store(settings.run_dir)) as store:
            longest_call = store.longest_call()
    beside = settings.run_dir if settings.run_dir.is_dir() else settings.run_dir.parent
    beside.mkdir(parents=True, exist_ok=True)
    (folder := Path(tempfile.mkdtemp(prefix="doctor-", dir=beside))).chmod(0o755)
    settings = settings.model_copy(update={"run_dir": folder})
    try:
        with result_channel(arguments.json) as show:
            show(result := interruptible(doctor_command.doctor(settings, longest_call)))
    except InputError:
        shutil.rmtree(folder)
        raise
    except RunError as error:
        raise RunError(str(error).replace(f" {RESUMES}", "")) from None
    if result["ok"] and not any(engine["tools"] for engine in result["engines"]):
        shutil.rmtree(folder)  # otherwise its logs and template are of use
    return 0 if result["ok"] else 1
