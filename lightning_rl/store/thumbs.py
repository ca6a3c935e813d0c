"""A reader's mark on an episode, which can be changed and taken back."""

from lightning_rl.records import Episode, Reward
from lightning_rl.store.queries import RAN_ELSEWHERE
from lightning_rl.store.store import Store

REWARD_NAME = "thumbs"


def would_teach(episode: Episode) -> bool:
    """Only where rewards come from outside, and only until a step has used the episode."""
    return episode.phase in RAN_ELSEWHERE and episode.trained_step is None


def put(store: Store, episode_id: str, thumb: int | None) -> None:
    """1 is up, and 0 down. Where it would teach, it is a reward as well."""
    with store.transaction():
        store.update_episode(episode_id, thumb=thumb)
        if (episode := store.episode(episode_id)) and would_teach(episode):
            own = "episode_id = ? AND response_id = '' AND agent = '' AND name = ?"
            store.query(f"DELETE FROM rewards WHERE {own}", episode_id, REWARD_NAME)
            store.put_rewards(episode_id, [] if thumb is None else [Reward(thumb, REWARD_NAME)])
