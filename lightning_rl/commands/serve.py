"""The gateway for agents that run elsewhere, with the version that has been promoted and, if asked, a learner."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from typing import Any, NoReturn

from lightning_rl.commands import run
from lightning_rl.commands.join import join
from lightning_rl.config import Settings
from lightning_rl.episodes.command import Command
from lightning_rl.episodes.scoring import Scorer
from lightning_rl.episodes.task_sets import load_tasks
from lightning_rl.errors import InputError, RunError
from lightning_rl.learning.credit import Credit
from lightning_rl.loop.live_source import Daemon
from lightning_rl.loop.steps import Steps, adopt_start, begin_history
from lightning_rl.records import Json
from lightning_rl.store import StoreError, directory, erase, live
from lightning_rl.system.concurrency import gather_all
from lightning_rl.system.report import Report, decision
from lightning_rl.versions import conditions, releases
from lightning_rl.versions.evaluation import note_episode
from lightning_rl.versions.gate import Gate, HeldOut


async def serve(settings: Settings, report: Report, on_ready: Callable[[Json], None]) -> None:
    """Runs until it is cancelled, or until hosted calls reach --max-cost."""
    assert settings.run_dir
    if directory.taken(settings.run_dir, settings.store):
        await join(settings, on_ready)
    if settings.learn and ("*" in settings.route or settings.version is not None):
        raise InputError("--learn needs a policy that can change, so it goes with neither --route '*=...' nor version.")
    if settings.learn:
        settings = adopt_start(settings)
    # A run that `train` made keeps its own settings.
    training: Json | None = {} if settings.learn and not directory.stored_value(settings.run_dir, "training") else None
    async with run.opened(settings, report, False, settings.learn, training) as current, AsyncExitStack() as stack:
        days = settings.keep_days
        jobs: list[Callable[[], Awaitable[Any]]] = [lambda: _expire(current, days)] if days else []
        gate = None
        if settings.learn:
            daemon, gate = await _prepare_learning(current, stack)
            jobs.append(daemon.learn)
        else:
            await current.fleet.start(directory.chosen_version(current.store, current.dir, settings.version))
        if settings.version is None:
            jobs.append(lambda: _follow(current, gate))
        current.store.put("follower", str(os.getpid()) if settings.version is None else "")
        current.fleet.announce()
        _introduce(current)
        version = current.store.state.serving.version
        on_ready({"url": f"{current.url}/v1", "policy_version": version, "run_dir": str(settings.run_dir)})
        try:
            for_ever = asyncio.Event().wait()
            await current.supervised(gather_all([for_ever, *(job() for job in jobs)]))
        except run.CostReached as reached:
            report.warn(str(reached))
        finally:
            usage = current.store.tallies()["usage"]
            report.say("The run has used {input_tokens:,} + {output_tokens:,} tokens, for ${cost:.4f}.".format(**usage))


async def _prepare_learning(current: run.Run, stack: AsyncExitStack) -> tuple[Daemon, Gate]:
    settings, store, held_out = current.settings, current.store, None
    credit, judge = Credit(settings), Scorer(settings, live=True)
    if settings.eval_tasks:
        command, scorer = Command(settings), Scorer(settings)
        if not settings.reward:
            raise InputError("The gate needs --reward, to score the agent on --eval-tasks.")
        tasks = load_tasks(settings.eval_tasks, command, scorer)
        if len(tasks) < 50:
            current.report.warn(f"On {len(tasks)} held-out tasks, the gate can promote only large gains. Give it 200.")
        await stack.enter_async_context(scorer.started())
        runner = await current.runner(command, scorer, tasks)
        runner.on_finished = lambda episode: note_episode(current.report, episode)
        held_out = HeldOut(runner, tasks, conditions.note(store, settings, command, scorer, tasks).name)
    begin_history(current)
    with store.transaction():
        release = store.state.release
        release.promoted = store.state.promoted
        release.head = release.promoted[-1] if release.head is None else release.head
        release.candidate = None if held_out else release.candidate
        store.put("release", release)
    steps = Steps(current, credit)
    stack.enter_context(steps.sinks())
    await steps.start(*(directory.chosen_version(store, current.dir, number) for number in (release.head, None)))
    gate = Gate(current, steps, held_out)
    return Daemon(current, steps, gate, judge), gate


def _introduce(current: run.Run) -> None:
    settings, report = current.settings, current.report
    report.say(
        f"Serving {current.fleet.description} and recording into {settings.run_dir}. Point the agent at it with:",
        "bold",
    )
    report.say(f"  export OPENAI_BASE_URL={current.url}/v1")
    if others := [f"{gateway.url}/v1" for gateway in current.gateways.own[1:]]:
        report.say(f"Any episode can also use {', '.join(others)}")
    report.say(f"The dashboard: {current.dashboard}")
    if learners := settings.train_agents:
        report.say(f"Only {', '.join(learners)} get the trained policy. Other callers get the base model.")
        known = current.store.get("agents_by_prompt", {}).values()
        if current.store.state.serving.version and (unknown := [name for name in learners if name not in known]):
            report.warn(
                f"{', '.join(unknown)} cannot be told by a system prompt. Send the header x-lightning-agent, "
                "or call from inside `with lightning_rl.episode()`."
            )
    if settings.learn:
        trial = f"on {settings.gate.share:.0%} of the live episodes, since there is no --eval-tasks"
        report.say(
            f"Learning from every {settings.live.batch_episodes} episodes that have a reward and have ended, by "
            f"POST /v1/episodes/ID/end or after {settings.idle_seconds:g} idle seconds.\n"
            f"Greedy, seeded or truncated replies cannot teach, so {settings.live.explore:.0%} of the episodes that "
            f"ask for them are sampled at temperature {settings.temperature:g} instead (live.explore).\n"
            f"A new version is first tried {f'on {settings.eval_tasks}' if settings.eval_tasks else trial}."
        )


async def _follow(current: run.Run, gate: Gate | None) -> NoReturn:
    """Carries out the decisions in the store, whether the gate made them or the user."""
    store, fleet, report = current.store, current.fleet, current.report
    told = store.latest("decision")
    while True:
        await asyncio.sleep(0.1)
        try:
            if store.latest("decision") != told:
                for entry in store.state.decisions.read():
                    if entry["time"] > told.get("time", 0):
                        report.say(decision(told := entry), "bold")
            release, serving = store.state.release, store.state.serving
            if not release.promoted or not fleet.ready:
                continue
            candidate = release.candidate if gate else None
            if (release.promoted[-1], candidate) != (serving.version, serving.candidate):
                if candidate is not None:
                    try:
                        await fleet.load(directory.chosen_version(store, current.dir, candidate))
                    except (InputError, RunError) as error:
                        releases.pass_over(store, candidate, f"it cannot be loaded. {error}", abandon=False)
                        continue
                await fleet.publish(directory.chosen_version(store, current.dir, release.promoted[-1]), candidate)
            if fleet.loaded - {release.promoted[-1], candidate}:
                # A running episode keeps its version only while that is in good standing.
                pinned = live.live_versions(store).intersection(release.promoted)
                await fleet.retire({*pinned, gate.measuring if gate else None})
        except (InputError, RunError, StoreError) as error:
            report.warn(f"The version in service cannot be changed just now: {error}", once=str(error))
            await asyncio.sleep(1)


async def _expire(current: run.Run, days: float) -> NoReturn:
    """Deletes the episodes that are older than `keep_days`, a few at a time so that calls never wait long."""
    while True:
        moment, old = time.time() - days * 86400, []
        with suppress(StoreError):
            current.store.delete_spans_before(moment)
            if old := current.store.older_than(moment, 100):
                await asyncio.to_thread(erase, current.dir, old)
        await asyncio.sleep(0.05 if len(old) == 100 else min(60, days * 86400))
