"""Runs a recorded episode again: its first calls are answered from the record, and the rest by the model."""

import secrets
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from lightning_rl.commands import parts
from lightning_rl.commands.run import opened
from lightning_rl.config import Settings
from lightning_rl.episodes.branching import branch_of
from lightning_rl.episodes.command import Command
from lightning_rl.episodes.narration import show_episode
from lightning_rl.episodes.scoring import Scorer
from lightning_rl.episodes.task_sets import load_tasks, training_and_held_out
from lightning_rl.errors import InputError
from lightning_rl.records import Episode, Json, Phase
from lightning_rl.store import Store, queries
from lightning_rl.system.logs import brief, figure, log
from lightning_rl.text import as_text


async def replay(settings: Settings, episode_id: str, point: int | None) -> Json:
    assert settings.run_dir
    with closing(Store(settings.run_dir)) as store:
        if (found := store.episode(episode_id)) is None:
            raise InputError(
                f"{settings.run_dir} has no episode {episode_id!r}. `export --format episodes` lists them."
            )
        parent, trained = store.with_details(found, settings.reward_weights), bool(store.state.training)
        file = store.state.task_file(parent.group_id.split("/")[1]) if parent.phase == Phase.EVAL else None
    if parent.phase in queries.RAN_ELSEWHERE:
        how = "called `serve`" if parent.phase == Phase.LIVE else "its log was imported"
        raise InputError(f"That episode's agent ran elsewhere and {how}, so there is no task to run it on.")
    point = len(parent.calls) if point is None else point
    if not 0 <= point <= len(parent.calls):
        raise InputError(f"--from must be from 0 to {len(parent.calls)}, the number of calls in that episode.")
    command, scorer = Command(settings), Scorer(settings)
    if trained and not file:
        training, held_out = training_and_held_out(settings, command, scorer)
        tasks = held_out if parent.phase == Phase.EVAL else training
    else:
        tasks = load_tasks(Path(file) if file else settings.tasks or settings.eval_tasks, command, scorer)
    if (task := next((task for task in tasks if task.id == parent.task_id), None)) is None:
        raise InputError(f"The run's task files no longer have the task {parent.task_id!r}.")

    async with scorer.started(), opened(settings, runs_agents=True, remembers=False) as run:
        try:
            version = run.versions.get(parent.policy_version)
        except InputError:
            version = run.versions.get()
            log.warning(f"Version {parent.policy_version} is gone, so new replies come from version {version.number}.")
        runner = parts.runner(run, await parts.environment(run, command, scorer, [task]), scorer)
        await run.fleet.start(version)
        blank = replace(branch_of(parent, point), group_id=f"replay/{secrets.token_hex(4)}")
        episode = await run.supervised(runner.alone(task, blank, version.number))

    replayed = sum(bool(call.replay_of) for call in episode.calls)
    show_episode(episode, f"Episode {episode.id}, with {replayed} of {len(episode.calls)} calls replayed")
    log.info(f"  The original answered {brief(parent.answer or '')!r}, for a reward of {figure(parent.reward)}.")
    if difference := _difference(episode, parent, point):
        log.warning(difference)
    return {
        "episode_id": episode.id,
        "calls": len(episode.calls),
        "replayed": replayed,
        "diverged": bool(difference),
        **{name: getattr(episode, name) for name in ("status", "answer", "reward")},
    }


def _difference(episode: Episode, parent: Episode, point: int) -> str | None:
    """Where the agent first asked for something else than it had."""
    matched = {call.replay_of or call.sibling_of for call in episode.calls}
    then = next((c for c in parent.calls if c.delivered and c.index <= point and c.response_id not in matched), None)
    now = next((call for call in episode.calls if not (call.replay_of or call.sibling_of)), None)
    if then is None:
        if now and point >= len(parent.calls):
            return f"The agent went on after the record's end, from call {now.index}."
        return None
    if now is None:
        return f"The agent ended without making call {then.index} of the record."
    old, new = as_text(then.request), as_text(now.request)
    at = next((place for place, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), len(old))
    shown = slice(max(0, at - 60), at + 60)
    return (
        f"The agent left the record at call {then.index}, and went on live.\n  then: {old[shown]}\n  now:  {new[shown]}"
    )
