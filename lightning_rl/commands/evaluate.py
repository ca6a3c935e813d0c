"""Runs the agent on tasks and scores it, learning nothing."""

import secrets

from lightning_rl.commands import run
from lightning_rl.config import Settings
from lightning_rl.episodes.command import Command
from lightning_rl.episodes.scoring import Scorer
from lightning_rl.episodes.task_sets import both_sides, load_tasks
from lightning_rl.records import Json, Task
from lightning_rl.store import directory
from lightning_rl.system.report import Report, score, spread
from lightning_rl.versions.evaluation import Tally, measure, note_episode


def _chosen_tasks(settings: Settings, command: Command, scorer: Scorer, report: Report) -> list[Task]:
    assert settings.run_dir
    if settings.tasks or settings.eval_tasks or not directory.stored_value(settings.run_dir, "training"):
        return load_tasks(settings.tasks or settings.eval_tasks, command, scorer)
    report.say("Using the tasks that this run held out. --tasks names others.")
    return both_sides(Settings.model_validate(directory.stored_value(settings.run_dir, "settings")), command, scorer)[1]


async def evaluate(settings: Settings, report: Report) -> Json:
    command, scorer = Command(settings), Scorer(settings)
    tasks = _chosen_tasks(settings, command, scorer, report)
    size, tally, stopped = settings.group_size or 1, Tally(), False
    async with scorer.started(), run.opened(settings, report, runs_agents=True) as current:
        version = directory.chosen_version(current.store, current.dir, settings.version)
        runner = await current.runner(command, scorer, tasks)
        runner.on_finished = lambda episode: note_episode(report, episode)
        await current.fleet.start(version)
        report.say(f"Evaluating {current.fleet.description}")
        report.say(f"The dashboard: {current.dashboard}")
        before, name, file = current.store.tallies(), secrets.token_hex(4), settings.tasks or settings.eval_tasks
        current.store.put(f"tasks of {name}", file and str(file))  # for `replay`, since ids repeat from file to file
        try:
            with report.bar("Evaluating", len(tasks) * size):
                await current.supervised(measure(runner, settings, tasks, name, size, version.number, tally))
        except run.CostReached as reached:
            report.warn(str(reached))
            stopped = True
        after = current.store.tallies()
        usage = {name: value - before["usage"][name] for name, value in after["usage"].items()}
        result = tally.summary() | usage | {"policy_version": version.number, "stopped_at_max_cost": stopped}
        if current.store.state.progress is None:
            current.store.state.evaluations.append(result | {"step": 0})
    for reason, count in after["calls"]["skipped"].items():
        if count := count - before["calls"]["skipped"].get(reason, 0):
            report.say(f"{count} calls are recorded but could not be trained on: {reason}")
    cost = f", ${usage['cost']:.4f}" if usage["cost"] else ""
    report.say(
        f"Reward {score(result['reward'])} on {tally.episodes} episodes{spread(result)}{tally.troubles()}; "
        f"{usage['input_tokens']:,} + {usage['output_tokens']:,} tokens{cost}. The record is in {settings.run_dir}",
        "bold",
    )
    return result | {"run_dir": str(settings.run_dir)}
