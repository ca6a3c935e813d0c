"""Builds the environment, the runner and the evaluator, which several commands need. A new kind is chosen here."""

import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from lightning_rl.commands.run import Run
from lightning_rl.config import Settings
from lightning_rl.episodes import answer_key
from lightning_rl.episodes.agent import Agent
from lightning_rl.episodes.command import Command
from lightning_rl.episodes.environments import Environment, Leased, Local
from lightning_rl.episodes.play import Player
from lightning_rl.episodes.remote.cluster import ClusterSpec
from lightning_rl.episodes.remote.worker import describe_work
from lightning_rl.episodes.runner import Runner
from lightning_rl.episodes.sandboxes.choice import is_unconfined, kind_for
from lightning_rl.episodes.scoring import Scorer
from lightning_rl.episodes.task_commands import TaskCommands
from lightning_rl.episodes.task_sets import load_tasks
from lightning_rl.errors import InputError
from lightning_rl.learning.credit import Credit
from lightning_rl.observe.observer import Observer
from lightning_rl.records import Episode, Task
from lightning_rl.store import Store
from lightning_rl.store.state import Work
from lightning_rl.system.keys import KEY_VARIABLE
from lightning_rl.system.logs import BOLD, log, once
from lightning_rl.versions import conditions
from lightning_rl.versions.deployment import Deployment
from lightning_rl.versions.evaluation import Evaluator


async def environment(run: Run, command: Command, scorer: Scorer, tasks: list[Task]) -> Environment:
    """It is ready, and has been checked against the tasks as far as that can be done from here."""
    settings, secrets = run.settings, answer_key.secrets(run.settings, command, tasks)
    watched = answer_key.task_files(settings) + answer_key.reward_files(settings.rewards)
    if unconfined := [task for task in tasks if is_unconfined(task, settings)]:
        _warn_of_no_sandbox(command, scorer, unconfined[0])
    if settings.runner.remote:
        return await _on_workers(run, describe_work(settings, command, scorer, secrets, watched))
    kinds = {kind_for(task, settings) for task in tasks}
    # Outside the run directory, so that an agent looking upwards finds neither the store nor the project.
    scratch = Path(tempfile.gettempdir(), f"{run.fleet.prefix}-episodes")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(mode=0o700)
    run.stack.callback(shutil.rmtree, scratch, ignore_errors=True)
    agent = Agent(settings, command, [run.url], scratch, secrets)
    player = Player(settings, agent, TaskCommands(settings), answer_key.Watch(watched), scorer.scores_crashes)
    run.stack.callback(player.close)
    for task in unconfined:
        player.watch.note(task)
    if kinds & {"none", "bubblewrap"}:  # a container has its own Python
        await agent.preload()
    await agent.check(tasks)
    return Local(run.store, player, run.gateways.choose)


def _warn_of_no_sandbox(command: Command, scorer: Scorer, task: Task) -> None:
    if command.adapter and not (command.isolated or task.environment):
        log.warning(f"The agent will edit {command.directory} itself. Give --workspace, or --sandbox bubblewrap.")
    elif task.environment and (task.environment.setup or task.environment.verifier):
        log.warning("There is no --sandbox, so the tasks' own commands run as you, and the agent can read the answers.")
    elif scorer.gives_rewards:
        log.info("There is no --sandbox, so an agent that runs code can read the answers and change its own tests.")


async def _on_workers(run: Run, work: Work) -> Environment:
    urls, settings = [gateway.public_url for gateway in run.gateways.own], run.settings.runner
    run.store.state.work = work
    if settings.backend == "ray":
        spec = ClusterSpec(run.settings, run.dir, urls, run.gateway_spec.key)
        token = {name: os.environ[name] for name in os.environ.keys() & {"RAY_AUTH_TOKEN"}}
        cluster = await run.children.service("Ray driver", ClusterSpec.__module__, spec, token)
        log.info(f"Episodes run on {settings.workers} Ray workers. Nodes: {await cluster.receive(int)}.")
        run.watchers.append(partial(cluster.receive, int))  # whatever else it says is a failure
        advice = f"Can Ray's nodes reach {urls[0]}, and has one room for a worker? See {cluster.log}."
    elif run.gateway_spec.private:
        advice = f"On each machine, with the same {KEY_VARIABLE}: lightning-rl worker --url {','.join(urls)}"
        log.info(f"Episodes run on workers. {advice}", extra=BOLD)
    else:
        raise InputError(f"Workers need a key. Set {KEY_VARIABLE} to a secret, here and where they run.")
    leased = Leased(run.store, settings.lease_seconds, run.gateways.abandon)
    warn = partial(log.warning, f"No worker has taken an episode for a minute. {advice}", extra=once("no workers"))
    run.watchers.append(partial(leased.watch, warn))
    return leased


def runner(
    run: Run,
    environment: Environment,
    scorer: Scorer,
    checks: Sequence[Callable[[Episode], None]] = (),
    reusable_since: float = 0.0,
) -> Runner:
    made = Runner(run.settings, run.store, environment, scorer, run.wait_until_ready, checks, reusable_since)
    return run.stack.enter_context(closing(made))


def credit(settings: Settings, tasks: Sequence[Task] = ()) -> Credit:
    """Built before the run directory is touched, so that a wrong plugin is refused at once."""

    def recall(episode_id: str) -> Episode | None:
        with closing(Store(settings.run_dir or Path())) as store:
            return (episode := store.episode(episode_id)) and store.with_details(episode, {})

    return Credit(settings, tasks, recall)


async def evaluator(run: Run, deployment: Deployment, observer: Observer) -> Evaluator:
    """For a run that has held-out tasks and no others."""
    settings = run.settings
    command, scorer = Command(settings), Scorer(settings)
    tasks = load_tasks(settings.eval_tasks, command, scorer)
    if not scorer.gives_rewards:
        raise InputError("Give --reward, to score the agent on --eval-tasks.")
    await run.stack.enter_async_context(scorer.started())
    own = runner(run, await environment(run, command, scorer, tasks), scorer)
    name = conditions.note(run.store.state, settings, command, scorer, tasks).name
    return Evaluator(own, tasks, name, settings.failure_reward, run.store, deployment, observer.report_progress)
