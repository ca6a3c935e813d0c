"""Chooses and builds the environment and the improver, which several commands need. A new kind is chosen here."""

import os
import shutil
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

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
from lightning_rl.errors import InputError
from lightning_rl.learning.credit import Credit
from lightning_rl.learning.learner.calls import Description, LearnerCalls
from lightning_rl.learning.learner_process import LearnerProcess
from lightning_rl.learning.preflight import Preflight
from lightning_rl.learning.weights import WeightsImprover
from lightning_rl.records import Episode, PolicyVersion, Task
from lightning_rl.store import Store
from lightning_rl.store.state import Work
from lightning_rl.system.concurrency import gather_all
from lightning_rl.system.keys import KEY_VARIABLE
from lightning_rl.system.logs import BOLD, log, once


async def environment(run: Run, command: Command, scorer: Scorer, tasks: list[Task]) -> Environment:
    """It is ready, and has been checked against the tasks as far as that can be done from here."""
    settings, secrets = run.settings, answer_key.secrets(run.settings, command, tasks)
    watched = answer_key.task_files(settings) + answer_key.reward_files(settings.rewards)
    if unconfined := [task for task in tasks if is_unconfined(task, settings)]:
        _warn_of_no_sandbox(command, scorer, unconfined[0])
    if settings.runner.remote:
        return await _on_workers(run, describe_work(settings, command, scorer, secrets, watched))
    for task in tasks:
        kind_for(task, settings)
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


async def improver(
    run: Run, credit: Credit, head: PolicyVersion, served: PolicyVersion, teacher: str | None = None
) -> WeightsImprover:
    """Also starts the engines, since the learner is checked against them. `teacher` is a model to distil from."""
    learner, description = await learner_and_engines(run, head, served)
    replicas = run.fleet.ready if run.settings.preflight else []
    vocabulary = description["vocabulary"]
    found = [
        await Preflight(run.settings, run.dir, run.fleet, each.client, learner, vocabulary).check() for each in replicas
    ]
    if not run.settings.learn:  # there it is started again
        run.watchers.append(learner.watch)
    distils = bool(teacher and run.settings.learner.distill)
    if distils and not (distils := await learner.call(LearnerCalls.take_teacher, str(teacher))):
        log.info("The teacher has another tokenizer, so its successes are imitated, and nothing is distilled.")
    decay_steps = run.settings.steps if run.settings.guides and not run.settings.learn else None
    return WeightsImprover(run.settings, run.store, credit, learner, description, found, decay_steps, distils)


async def learner_and_engines(
    run: Run, head: PolicyVersion, served: PolicyVersion
) -> tuple[LearnerProcess, Description]:
    """Starts them side by side, unless they share a GPU."""
    log.info(f"Loading {run.settings.model}")
    learner = LearnerProcess(run.settings, run.dir, run.children, run.placement.learner, run.memory)
    if run.placement.shared:
        await run.fleet.start(served)  # vLLM sizes its cache by the free memory, which must hold still meanwhile
        description = await learner.start(head)
    else:
        jobs: list[Awaitable[Any]] = [learner.start(head), run.fleet.start(served)]
        description, _ = await gather_all(jobs)
    ranks = f", {description['ranks']} ranks by {run.settings.learner.parallel}" if description["ranks"] > 1 else ""
    log.info(
        f"Engine: {run.placement.kind}. Learner: {description['device']}{ranks}, {description['dtype']}, "
        f"learning rate {description['learning_rate']:.1e}."
    )
    if reason := description["unpacked_reason"]:
        log.warning(f"This model is trained one row per conversation, which is slower, because {reason}.")
    return learner, description
