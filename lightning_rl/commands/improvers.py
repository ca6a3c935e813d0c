"""Builds the improver that --improve names, and starts the engines with it. A new kind is chosen here."""

import secrets
import shutil
from collections.abc import Awaitable
from functools import partial
from typing import Any

from lightning_rl.commands.run import Run
from lightning_rl.episodes.runner import Runner
from lightning_rl.hooks import Method
from lightning_rl.learning.checkpoint_clock import CheckpointClock, minutes_between_checkpoints
from lightning_rl.learning.credit import Credit
from lightning_rl.learning.improver import Improver
from lightning_rl.learning.learner.calls import Description, LearnerSpec
from lightning_rl.learning.learner_process import LearnerProcess
from lightning_rl.learning.preflight import Preflight
from lightning_rl.learning.prompt.improver import PromptImprover, TrainingTasks
from lightning_rl.learning.prompt.retrieval import Retrieval
from lightning_rl.learning.weights import WeightsImprover
from lightning_rl.records import Episode, Guidance, Phase, PolicyVersion, Skip, Task
from lightning_rl.system.concurrency import gather_all
from lightning_rl.system.logs import log


async def of_weights(
    run: Run, credit: Credit, head: PolicyVersion, served: PolicyVersion, teacher: str | None = None
) -> WeightsImprover | None:
    """None if the run trains no weights. The engines start either way. `teacher` is a model to distil from."""
    settings = run.settings
    if not settings.improves_weights:
        if run.placement.starts_engines:
            log.info(f"Loading {settings.model}")
        await run.fleet.start(served)
        return None
    minutes = minutes_between_checkpoints(settings.learner, run.memory, run.placement.starts_engines)
    learner, description = await learner_and_engines(run, head, served, in_memory=bool(minutes))
    replicas = run.fleet.ready if settings.preflight else []
    vocabulary = description["vocabulary"]
    found = [
        await Preflight(settings, run.dir, run.fleet, each.client, learner, vocabulary).check() for each in replicas
    ]
    if not settings.learn:  # there it is started again
        run.watchers.append(learner.watch)
    distils = False
    if teacher and settings.learner.distill and not (distils := await learner.take_teacher(teacher)):
        log.info("The teacher has another tokenizer, so its successes are imitated, and nothing is distilled.")
    decay_steps = settings.steps if settings.guides and not settings.learn else None
    retriever = Retrieval(settings, run.store, run.gateways.embed)
    is_evaluated = partial(settings.evaluation.is_due, last_step=settings.steps)
    clock = CheckpointClock(learner, minutes, is_evaluated) if minutes else None
    return WeightsImprover(
        settings, run.store, credit, learner, description, found, decay_steps, distils, retriever, clock
    )


def combined(
    run: Run, weights: WeightsImprover | None, prompters: list[Method], tasks: TrainingTasks | None = None
) -> Improver:
    """That of the weights, of the prompt, or of both."""
    if weights and not prompters:
        return weights
    return PromptImprover(run.settings, run.store, prompters, run.gateways.write, run.gateways.embed, weights, tasks)


def training_tasks(run: Run, runner: Runner, tasks: list[Task]) -> TrainingTasks:
    by_id = {task.id: task for task in tasks}

    async def play_one(instructions: dict[str, str], task_id: str) -> Episode:
        group_id, proposal = f"proposal/{secrets.token_hex(8)}", Guidance(instructions=instructions)
        blank = Episode(task_id=task_id, phase=Phase.TRAIN, group_id=group_id, guide="proposal", guidance=proposal)
        episode = await runner.alone(by_id[task_id], blank)
        run.store.skip_episode(episode.id, Skip.NOT_SELECTED)
        return episode

    def play(instructions: dict[str, str], task_ids: list[str]) -> Awaitable[list[Episode]]:
        return gather_all(play_one(instructions, task_id) for task_id in task_ids)

    return TrainingTasks({task.id: task.fields for task in tasks}, play)


async def learner_and_engines(
    run: Run, head: PolicyVersion, served: PolicyVersion, in_memory: bool = False
) -> tuple[LearnerProcess, Description]:
    """Starts them side by side, unless they share a GPU. With `in_memory`, full weights pass through memory."""
    log.info(f"Loading {run.settings.model}")
    spec, placement = LearnerSpec(run.settings, run.dir), run.placement
    if (share := placement.vllm_share(run.settings)) and not placement.takes_turns:
        spec.gpu_share = 1 - share
    if in_memory:
        spec.in_memory = folder = run.fleet.files.in_memory
        shutil.rmtree(folder, ignore_errors=True)  # of a run that was killed
        folder.mkdir(mode=0o700)
        run.stack.callback(shutil.rmtree, folder, ignore_errors=True)
    asleep = run.fleet.asleep if placement.takes_turns else None
    learner = LearnerProcess(spec, run.children, placement, run.memory, run.nodes, asleep)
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
    if placement.takes_turns:
        log.info("They take turns on the GPU: the engine sleeps while the learner steps.")
    for node, own in zip(run.nodes, placement.nodes, strict=True):
        log.info(f"On {node.url}: {own.ranks} of the learner's ranks, and {len(own.replicas)} engines.")
    if reason := description["unpacked_reason"]:
        log.warning(f"This model is trained one row per conversation, which is slower, because {reason}.")
    return learner, description
