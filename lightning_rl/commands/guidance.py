"""Builds what a guided run has beyond a plain one: its teacher, and its guide."""

from dataclasses import dataclass
from pathlib import Path

from lightning_rl.commands.run import Run
from lightning_rl.config import EngineSettings, LearnerSettings, Settings, server_url
from lightning_rl.engines import launch, template
from lightning_rl.engines.fleet import Fleet
from lightning_rl.episodes.command import Command
from lightning_rl.episodes.guidance import GuidanceSources, Guide
from lightning_rl.episodes.runner import Runner
from lightning_rl.episodes.successes import Successes
from lightning_rl.episodes.tasks import outer_names
from lightning_rl.errors import InputError
from lightning_rl.gateway.providers import is_hosted
from lightning_rl.hooks import Method
from lightning_rl.learning.prompt.improver import writes_instructions
from lightning_rl.loop.run_length import PromptRunLength, RunLength
from lightning_rl.records import PolicyVersion, Task
from lightning_rl.system.logs import log
from lightning_rl.text import as_text


@dataclass(frozen=True)
class Teacher:
    """One that answers from an engine: a server of the user's, or a model that we load."""

    url: str | None = None
    model: str | None = None
    template: str = ""


def chosen_teacher(settings: Settings) -> Teacher | None:
    """None also for a hosted one, which the gateway calls by itself."""
    if not (name := settings.teacher):
        return None
    if url := server_url(name):
        return Teacher(url=url)
    if is_hosted(name):
        return None
    try:
        return Teacher(model=name, template=template.run_template(name, None))
    except InputError as error:
        advice = "" if Path(name).is_dir() else " For a hosted PROVIDER/MODEL, install this project's `litellm` extra."
        raise InputError(str(error).replace("--model", "--teacher") + advice) from None


async def start_teacher(run: Run, teacher: Teacher) -> None:
    """A model is served by an embedded engine of its own, on the learner's device."""
    learner = LearnerSettings(device=run.settings.learner.device)
    own = EngineSettings(
        model=teacher.model, engine=[teacher.url or "embedded"], dtype=run.settings.dtype, learner=learner
    )
    placement = launch.Placement("attached", [], [])
    if teacher.model:
        log.info(f"Loading the teacher, {teacher.model}")
        placement = launch.Placement("embedded", [run.placement.learner[:1]], [])
        (run.dir / template.TEACHERS_TEMPLATE_FILE).write_text(teacher.template)
    key, load = run.gateway_spec.engine_key, run.gateways.load
    fleet = Fleet(own, run.dir, run.store, run.children, run.session, placement, key, load, serves="teacher")
    await fleet.start(PolicyVersion(0))
    fleet.announce()
    run.watchers.append(fleet.watch)


def needs_writer(prompters: list[Method]) -> bool:
    return any("write" in plugin.arguments for plugin in prompters)


async def start_writer(run: Run, prompters: list[Method]) -> None:
    """The teacher of a run that has no tasks for it to play."""
    if needs_writer(prompters) and (teacher := chosen_teacher(run.settings)):
        await start_teacher(run, teacher)


def guide(
    run: Run, sources: GuidanceSources, runner: Runner, command: Command, tasks: list[Task], since: float
) -> Guide:
    texts = {task.id: _text(task, run.settings, command) for task in tasks}
    return Guide(sources, Successes(run.settings, run.store, texts, since), run.store, runner, run.is_out_of_money)


def run_length(
    settings: Settings, sources: GuidanceSources, command: Command, tasks: list[Task], prompters: list[Method]
) -> RunLength:
    guided = sources.guided_from_outside
    characters = sum(
        len(_text(task, settings, command)) + len(as_text(task.fields.get(settings.reference or "", "")))
        for task in guided
    )
    sizes = (len(tasks), len(guided), characters / max(len(guided), 1), settings.batch_size)
    if settings.improves_weights:
        return RunLength(*sizes)
    writers = [writes_instructions(plugin) for plugin in prompters]
    return PromptRunLength(*sizes, keeps_examples=not all(writers), writes_instructions=any(writers))


def _text(task: Task, settings: Settings, command: Command) -> str:
    """The fields that the agent's command names, or else all but the task's answers."""
    hidden = outer_names("id", settings.expected_field, settings.reference)
    names = command.fields or [name for name in task.fields if name not in hidden]
    return " ".join(as_text(task.fields.get(name, "")) for name in names)
