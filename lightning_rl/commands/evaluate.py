"""Runs the agent on tasks and scores it, learning nothing."""

import secrets
from typing import Any

from lightning_rl.commands import parts
from lightning_rl.commands.run import opened
from lightning_rl.config import Settings
from lightning_rl.episodes.command import Command
from lightning_rl.episodes.scoring import Scorer
from lightning_rl.episodes.task_sets import load_tasks, training_and_held_out
from lightning_rl.gateway.pool import CostReached
from lightning_rl.records import Json, Task
from lightning_rl.store import Store, directory
from lightning_rl.system.logs import BOLD, figure, log
from lightning_rl.versions import conditions
from lightning_rl.versions.evaluation import EvaluationUnderway, play_tasks
from lightning_rl.versions.tally import Tally, interval_text


def _chosen_tasks(settings: Settings, command: Command, scorer: Scorer) -> list[Task]:
    assert settings.run_dir
    remembered = directory.remembered(settings.run_dir)
    if settings.tasks or settings.eval_tasks or not remembered.training:
        return load_tasks(settings.tasks or settings.eval_tasks, command, scorer)
    log.info("Using the tasks that this run held out. --tasks names others.")
    return training_and_held_out(Settings.model_validate(remembered.settings), command, scorer)[1]


def _step_that_made(store: Store, version: int) -> int:
    made = (step["step"] for step in store.state.steps.read() if step["policy_version"] == version)
    return next(made, 0) if version else 0


async def evaluate(settings: Settings) -> Json:
    command, scorer = Command(settings), Scorer(settings)
    tasks = _chosen_tasks(settings, command, scorer)
    size, tally, stopped = settings.group_size or 1, Tally(), False
    async with scorer.started(), opened(settings, runs_agents=True) as run:
        version = run.versions.get(settings.version)
        runner = parts.runner(run, await parts.environment(run, command, scorer, tasks), scorer)
        await run.fleet.start(version)
        log.info(f"Evaluating {run.fleet.description}")
        log.info(f"The dashboard: {run.dashboard}")
        before, name, file = run.store.tallies(), secrets.token_hex(4), settings.tasks or settings.eval_tasks
        (state := run.store.state).note_task_file(name, str(file) if file else None)
        scoring = conditions.of(state, settings, command, scorer, tasks)
        underway = EvaluationUnderway(state, name, version.number, len(tasks), size)
        try:
            await run.supervised(play_tasks(runner, tasks, name, size, version.number, tally, underway.note))
        except CostReached as reached:
            log.warning(str(reached))
            stopped = True
        after = run.store.tallies()
        usage = {name: value - before["usage"][name] for name, value in after["usage"].items()}
        result: Any = {**tally.summary(), **usage, "policy_version": version.number, "stopped_at_max_cost": stopped}
        about = {"model": settings.model or state.serving.base or None, "task_file": file.name if file else None}
        with run.store.transaction():
            entry = underway.finish(tally, _step_that_made(run.store, version.number), scoring) | result | about
            # What a run measured as it learnt stays its own curve, on which versions are chosen.
            (state.evaluations if state.progress is None else state.other_evaluations).append(entry)
    for reason, count in after["calls"]["skipped"].items() if settings.improves_weights else []:
        if count := count - before["calls"]["skipped"].get(reason, 0):
            log.info(f"{count} calls are recorded but could not be trained on: {reason}")
    interval = interval_text(result["interval"])
    cost = f", ${usage['cost']:.4f}" if usage["cost"] else ""
    log.info(
        f"Reward {figure(result['reward'])} on {tally.episodes} episodes{interval}{tally.troubles()}; "
        f"{usage['input_tokens']:,} + {usage['output_tokens']:,} tokens{cost}. The record is in {settings.run_dir}",
        extra=BOLD,
    )
    if chances := {str(k): chance for k, chance in tally.pass_at_k(settings.success_above).items()}:
        greedy = "" if settings.evaluation.temperature else " Greedy samples hardly differ: set evaluation.temperature."
        log.info(", ".join(f"pass@{k} {chance:.3f}" for k, chance in chances.items()) + f".{greedy}")
    return result | {"pass_at_k": chances, "run_dir": str(settings.run_dir)}
