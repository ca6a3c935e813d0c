"""`serve`: the gateway for agents that run elsewhere. With --learn, the loop on their traffic, behind the gate."""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

from lightning_rl.commands import from_logs, guidance, improvers, parts
from lightning_rl.commands.join import join
from lightning_rl.commands.run import Run, opened
from lightning_rl.config import Settings
from lightning_rl.episodes.scoring import RewardNames, Scorer
from lightning_rl.errors import InputError, RunError
from lightning_rl.gateway.pool import CostReached
from lightning_rl.hooks import Method
from lightning_rl.learning.prompt.improver import prompt_plugins
from lightning_rl.loop.live_source import LiveSource
from lightning_rl.loop.log_source import LogSource
from lightning_rl.loop.loop import Loop
from lightning_rl.observe.observer import Observer
from lightning_rl.records import Json
from lightning_rl.store import StoreError, directory, erase, live
from lightning_rl.system.keys import KEY_VARIABLE
from lightning_rl.system.logs import BOLD, log, once
from lightning_rl.versions import releases
from lightning_rl.versions.chooser import Choice
from lightning_rl.versions.deployment import Deployment
from lightning_rl.versions.gate import Gate
from lightning_rl.versions.start import with_rank_of_start


async def serve(settings: Settings, on_ready: Callable[[Json], None]) -> None:
    """Runs until it is cancelled, or until hosted calls reach --max-cost."""
    assert settings.run_dir
    run_dir, training = settings.run_dir, None
    if directory.taken(run_dir, settings.store):
        await join(settings, on_ready)
    if settings.learn:
        if "*" in settings.route and settings.improves_weights:
            raise InputError("With --route '*=...' there are no weights for --learn to train. Add --improve prompt.")
        if settings.version is not None:
            raise InputError("--learn needs a policy that can change, so it does not go with `version`.")
        settings = with_rank_of_start(settings)
        training = None if directory.remembered(run_dir).training else Json()  # what `train` made keeps its settings
    prompters = prompt_plugins(settings, has_tasks=False) if settings.learn else []
    learns = settings.learn and settings.improves_weights
    async with opened(settings, runs_agents=False, learns=learns, training=training) as run:
        state = run.store.state

        def still_in_use() -> set[int]:
            """A running episode keeps its version only while that is in good standing."""
            return live.live_versions(run.store).intersection(state.release.promoted)

        def promoted() -> Choice:
            return Choice(served=(version := state.promoted[-1]), head=version)

        deployment = Deployment(run.fleet, run.store, run.versions, settings.learner.keep_versions, still_in_use)
        choose: Callable[[], Choice] = promoted
        if settings.learn:
            loop = await _learning_loop(run, deployment, prompters)
            choose = loop.chooser.choice
            run.watchers.append(loop.run_for_ever)
        else:
            await run.fleet.start(run.versions.get(settings.version))
        if settings.version is None:
            run.watchers.append(partial(_follow_decisions, run, deployment, choose))
        if settings.keep_days:
            run.watchers.append(partial(_expire, run, settings.keep_days))
        state.follower = str(os.getpid()) if settings.version is None else ""
        run.fleet.announce()
        _introduce(run)
        on_ready({"url": f"{run.url}/v1", "policy_version": state.serving.version, "run_dir": str(run_dir)})
        try:
            await run.supervised(asyncio.Event().wait())
        except CostReached as reached:
            log.warning(str(reached))
        finally:
            usage = run.store.tallies()["usage"]
            log.info("The run has used {input_tokens:,} + {output_tokens:,} tokens, for ${cost:.4f}.".format(**usage))


async def _learning_loop(run: Run, deployment: Deployment, prompters: list[Method]) -> Loop:
    settings, store, versions = run.settings, run.store, run.versions
    credit, judge = parts.credit(settings), Scorer(settings, live=True)
    observer = Observer(settings, run.dir, store, run.stack)
    evaluator = await parts.evaluator(run, deployment, observer) if settings.eval_tasks else None
    if evaluator and (count := len(evaluator.tasks)) < 50:
        log.warning(f"On {count} held-out tasks, the gate can promote only large gains. Give it 200.")
    versions.begin(settings.learner.start_from, settings.roles)
    releases.take_over(store, keeps_trial=not evaluator)
    gate = Gate(settings, store, versions, evaluator)
    served, head, _ = gate.choice()
    weights = await improvers.of_weights(run, credit, versions.get(head), versions.get(served))
    improver = improvers.combined(run, weights, prompters)
    await guidance.start_writer(run, prompters)
    if from_logs.has_imports(settings):
        log.info(from_logs.LOGS_ARE_SHOWN)
    reward_names = evaluator.runner.reward_names if evaluator else RewardNames(settings)
    traffic = LiveSource(settings, store, versions, judge, reward_names, observer.diagnose)
    source = LogSource(settings, store, judge, traffic) if prompters else traffic
    return Loop(source, improver, gate, deployment, store, versions, observer.report_progress)


def _introduce(run: Run) -> None:
    settings = run.settings
    log.info(
        f"Serving {run.fleet.description} and recording into {settings.run_dir}. Point the agent at it with:",
        extra=BOLD,
    )
    key = f"${KEY_VARIABLE}" if run.gateway_spec.private else "${OPENAI_API_KEY:-unused}"  # SDKs insist on one
    log.info(f"  export OPENAI_BASE_URL={run.url}/v1 OPENAI_API_KEY={key}")
    if others := [f"{gateway.url}/v1" for gateway in run.gateways.own[1:]]:
        log.info(f"Any episode can also use {', '.join(others)}")
    log.info(f"The dashboard: {run.dashboard}")
    if learners := settings.train_agents:
        log.info(f"Only {', '.join(learners)} get the trained policy. Other callers get the base model.")
        known = run.store.state.agents_by_prompt.values()
        if run.store.state.serving.version and (unknown := [name for name in learners if name not in known]):
            log.warning(
                f"{', '.join(unknown)} cannot be told by a system prompt. Send the header x-lightning-agent, "
                "or call from inside `with lightning_rl.episode()`."
            )
    if settings.learn:
        _introduce_learning(settings)


def _introduce_learning(settings: Settings) -> None:
    if settings.improves_weights or settings.prompt.live_examples:
        log.info(
            f"Learning from every {settings.live.batch_episodes} episodes that have a reward and have ended, by "
            f"POST /v1/episodes/ID/end or after {settings.idle_seconds:g} idle seconds."
        )
    if settings.improves_weights:
        log.info(
            f"Greedy, seeded or truncated replies cannot teach, so {settings.live.explore:.0%} of the episodes that "
            f"ask for them are sampled at temperature {settings.temperature:g} instead (live.explore)."
        )
    if settings.improves_prompt and settings.prompt.live_examples:
        log.info("One user's words can reach another's prompt. The header x-lightning-scope keeps users apart.")
    elif settings.improves_prompt:
        log.warning(
            "The prompt learns nothing from live traffic, since one user's words would reach another's prompt. "
            "To allow that: --set prompt.live_examples=true"
        )
    trial = f"on {settings.gate.share:.0%} of the live episodes, since there is no --eval-tasks"
    log.info(f"A new version is first tried {f'on {settings.eval_tasks}' if settings.eval_tasks else trial}.")


async def _follow_decisions(run: Run, deployment: Deployment, choose: Callable[[], Choice]) -> NoReturn:
    """Tells and carries out the decisions in the store, whether the gate made them or the user, also during a step."""
    decisions = run.store.state.decisions
    last_told = decisions.latest()
    while True:
        await asyncio.sleep(0.1)
        try:
            if decisions.latest() != last_told:
                for entry in decisions.read():
                    if not last_told or entry["time"] > last_told["time"]:
                        log.info(releases.describe(last_told := entry), extra=BOLD)
            if run.fleet.ready or not run.fleet.replicas:
                await deployment.follow(choose)
        except (InputError, RunError, StoreError) as error:
            log.warning(f"The version in service cannot be changed just now: {error}", extra=once(str(error)))
            await asyncio.sleep(1)


async def _expire(run: Run, days: float) -> NoReturn:
    """Deletes the episodes that are older than `keep_days`, a few at a time so that calls never wait long."""
    while True:
        moment, old = time.time() - days * 86400, []
        with suppress(StoreError):
            run.store.delete_spans_before(moment)
            if old := run.store.older_than(moment, 100):
                await asyncio.to_thread(erase, run.dir, old)
        await asyncio.sleep(0.05 if len(old) == 100 else min(60, days * 86400))
