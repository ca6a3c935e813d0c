"""A reader's mark on an episode, which can be changed and taken back."""

from lightning_rl.records import Episode, Reward
from lightning_rl.store.queries import RAN_ELSEWHERE
from lightning_rl.store.store import Store

REWARD_NAME = "thumbs"
REASON = "Marked by a reader in the dashboard."
"""It tells a thumb's own reward from others of that name: no client can post a reason, and a post clears it."""

_NAMED = "FROM rewards WHERE episode_id = ? AND response_id = '' AND agent = '' AND name = ?"


def is_name_taken(store: Store, episode_id: str) -> bool:
    """Whether a reward that no thumb gave stands where a thumb's would go."""
    return any(reason != REASON for (reason,) in store.query(f"SELECT reason {_NAMED}", episode_id, REWARD_NAME))


def would_teach(store: Store, episode: Episode) -> bool:
    """Only where rewards come from outside, only until a step has used the episode, and never in another's place."""
    return episode.phase in RAN_ELSEWHERE and episode.trained_step is None and not is_name_taken(store, episode.id)


def put(store: Store, episode_id: str, thumb: int | None) -> None:
    """1 is up, and 0 down. Where it would teach, it is a reward as well."""
    with store.transaction():
        store.update_episode(episode_id, thumb=thumb)
        if (episode := store.episode(episode_id)) and would_teach(store, episode):
            store.query(f"DELETE {_NAMED}", episode_id, REWARD_NAME)
            store.put_rewards(episode_id, [] if thumb is None else [Reward(thumb, REWARD_NAME, reason=REASON)])
