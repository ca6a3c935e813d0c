"""Has a judge score episodes that ran elsewhere, and so have no task."""

from msgspec.structs import replace

from lightning_rl.config import LiveLearningSettings
from lightning_rl.episodes.reward_worker import Unscorable
from lightning_rl.episodes.scoring import RewardCache, Scorer
from lightning_rl.records import Episode, Task
from lightning_rl.store import Store, live
from lightning_rl.store.redaction import Redactor
from lightning_rl.system.concurrency import for_each


async def judge_episodes(
    store: Store, judge: Scorer, episodes: list[Episode], settings: LiveLearningSettings
) -> list[tuple[Episode, str]]:
    """Stores the verdicts. Returns the episodes that could not be judged, each with the reason."""
    failures, redact = list[tuple[Episode, str]](), Redactor(settings)

    async def score(listed: Episode) -> None:
        episode = store.with_details(listed, {})
        try:
            cache = RewardCache(store, [episode], redact)
            rewards = await judge.score(Task(episode.task_id, {}), episode, None, [], cache)
        except Unscorable as error:
            return failures.append((episode, str(error)))
        with store.transaction():
            if live.is_unchanged(store, episode):
                store.put_rewards(
                    episode.id, [redact.reward(replace(each, judge=each.judge or "")) for each in rewards]
                )

    await for_each(episodes, score, settings.concurrency)
    return failures
