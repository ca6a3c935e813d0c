"""`train --improve prompt` without tasks: the loop, with a run's imported logs as its only source."""

from collections.abc import Callable
from contextlib import closing

from lightning_rl.commands import guidance, improvers, parts
from lightning_rl.commands.conclusion import conclude
from lightning_rl.commands.run import opened
from lightning_rl.config import Settings
from lightning_rl.episodes.scoring import Scorer
from lightning_rl.errors import InputError
from lightning_rl.learning.prompt.improver import prompt_plugins
from lightning_rl.loop.log_source import LogSource
from lightning_rl.loop.loop import Loop
from lightning_rl.observe.observer import Observer
from lightning_rl.records import Json, Phase, Release
from lightning_rl.store import Store, exists, live
from lightning_rl.store.state import Progress
from lightning_rl.system.logs import log
from lightning_rl.versions.always import Always
from lightning_rl.versions.deployment import Deployment

LOGS_ARE_SHOWN = "Imported episodes become examples, so one user's words can reach another's prompt. See `redaction`."


def _ask_store(settings: Settings, question: Callable[[Store], object]) -> bool:
    """Only a run that learns a prompt has a use for its imported episodes."""
    if not (settings.improves_prompt and settings.run_dir and exists(settings.run_dir)):
        return False
    with closing(Store(settings.run_dir)) as store:
        return bool(question(store))


def has_imports(settings: Settings) -> bool:
    return _ask_store(
        settings, lambda store: store.query("SELECT 1 FROM episodes WHERE phase = ? LIMIT 1", Phase.IMPORTED)
    )


def imports_await(settings: Settings) -> bool:
    """Whether some have a score, or can be given one, and no step has used them."""
    is_judged = "judge" in settings.rewards
    return _ask_store(
        settings, lambda store: live.scored_imports(store, 1) or (is_judged and live.unjudged_imports(store))
    )


async def train_on_logs(settings: Settings) -> Json:
    prompters, judge = prompt_plugins(settings, has_tasks=False), Scorer(settings, live=True)
    needs_model = bool(settings.eval_tasks or (guidance.needs_writer(prompters) and not settings.teacher))
    async with opened(settings, runs_agents=True, training=Json(), needs_model=needs_model) as run:
        store, versions = run.store, run.versions
        source = LogSource(settings, store, judge, None)
        if source.is_exhausted and not (store.state.progress or Progress()).step:
            raise InputError(
                "No imported episode has a score, so none is known to be right. Import their scores too, "
                "or have a model give some with --reward judge."
            )
        observer = Observer(settings, run.dir, store, run.stack)
        deployment = Deployment(run.fleet, store, versions, settings.learner.keep_versions, set)
        evaluator = await parts.evaluator(run, deployment, observer) if settings.eval_tasks else None
        versions.begin(settings.learner.start_from, settings.roles)
        latest = versions.get(store.state.latest_version)
        await run.fleet.start(latest)
        await guidance.start_writer(run, prompters)
        if source.is_exhausted:
            log.warning("Nothing is left to learn: every imported episode that has a score has been used.")
        else:
            log.info(LOGS_ARE_SHOWN)
            store.state.release = Release()
        if not evaluator:
            log.warning("Nothing is evaluated. To measure the gain, give --eval-tasks, --reward and the agent.")
        improver, chooser = improvers.combined(run, None, prompters), Always(store.state, evaluator)
        loop = Loop(source, improver, chooser, deployment, store, versions, observer.report_progress)
        await run.supervised(loop.run())
        status, conditions = store.status(), store.state.conditions.name
    conclude(settings, status, conditions if evaluator else None)
    return {**status, "run_dir": str(settings.run_dir)}
