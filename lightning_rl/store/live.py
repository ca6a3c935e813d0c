"""What learning from live traffic and from imported logs asks of the store."""

import time
from collections import defaultdict

from lightning_rl.records import Call, Episode, Phase, Reward, Skip, Status
from lightning_rl.store import Store

_HAS_VERDICT = "EXISTS (SELECT 1 FROM rewards WHERE episode_id = episodes.id AND judge IS NOT NULL)"


def is_unchanged(store: Store, episode: Episode) -> bool:
    """Since it was read, it may have been deleted, or opened again by another call."""
    now = store.episode(episode.id)
    return now is not None and (now.turns, now.ended) == (episode.turns, episode.ended)


def scored_imports(store: Store, limit: int) -> list[Episode]:
    """Those that no step has used yet."""
    waiting = """SELECT seq FROM episodes INDEXED BY episodes_imported WHERE phase = 'imported' AND trained_step IS NULL
        AND EXISTS (SELECT 1 FROM rewards WHERE episode_id = episodes.id) ORDER BY seq LIMIT ?"""
    return list(store.episodes_where(f"seq IN ({waiting})", limit))


def unjudged_imports(store: Store) -> list[Episode]:
    """Of those that no step has used yet."""
    waiting = "SELECT seq FROM episodes INDEXED BY episodes_imported WHERE phase = 'imported' AND trained_step IS NULL"
    return list(store.episodes_where(f"seq IN ({waiting}) AND NOT {_HAS_VERDICT}"))


def awaiting_step(store: Store, limit: int, before: float, judged: bool | None = None) -> list[Episode]:
    """Live episodes that have ended and await their step, and have had no news since `before`: the latest.

    With `judged`, only those that a judge has or has not yet tried to score.
    """
    tried = f"(error IS NOT NULL OR {_HAS_VERDICT})"
    which = {None: "", True: f"AND {tried}", False: f"AND NOT {tried}"}[judged]
    first = f"SELECT seq FROM episodes WHERE due < ? AND status != 'running' {which} ORDER BY due DESC LIMIT ?"
    return list(store.episodes_where(f"seq IN ({first})", before, limit))


def outcomes(
    store: Store, version: int, weights: dict[str, float], start: float, end: float, limit: int
) -> list[float]:
    """The sums of rewards of a version's latest live episodes that began between two times, and have ended."""
    rows = store.query(
        """SELECT episode_id, name, value FROM rewards WHERE episode_id IN (
            SELECT id FROM episodes INDEXED BY episodes_by_time
            WHERE phase = 'live' AND started >= ? AND started < ? AND policy_version = ? AND status != 'running'
                AND error IS NULL AND EXISTS (SELECT 1 FROM rewards WHERE episode_id = episodes.id)
            ORDER BY started DESC LIMIT ?)""",
        *(start, end, version, limit),
    )
    episodes: dict[str, Episode] = defaultdict(lambda: Episode(task_id="", phase=Phase.LIVE))
    for episode_id, name, value in rows:
        episodes[episode_id].rewards.append(Reward(value, name))
    return [episode.score(weights) or 0.0 for episode in episodes.values()]


def live_versions(store: Store) -> set[int]:
    """Those that running live episodes began with."""
    rows = store.query(
        "SELECT DISTINCT policy_version FROM episodes INDEXED BY episodes_running "
        "WHERE status = 'running' AND phase = 'live'"
    )
    return {version for (version,) in rows}


def scored_and_ended(store: Store, version: int, since: float) -> tuple[int, int]:
    """How many of a version's live episodes that began since then `outcomes` would count, and how many have ended."""
    ((scored, ended),) = store.query(
        """SELECT count(CASE WHEN error IS NULL AND EXISTS (SELECT 1 FROM rewards WHERE episode_id = episodes.id)
            THEN 1 END), count(*) FROM episodes INDEXED BY episodes_by_time
        WHERE phase = 'live' AND started >= ? AND policy_version = ? AND status != 'running'""",
        *(since, version),
    )
    return scored, ended


def has_only_complaints(store: Store, since: float) -> bool:
    """Whether the live episodes that began since then have rewards, and each is 0 or less, with words."""
    recent = """SELECT 1 FROM episodes INDEXED BY episodes_by_time JOIN rewards ON episode_id = episodes.id
        WHERE phase = 'live' AND started >= ?"""
    other = f"{recent} AND (value > 0 OR (correction IS NULL AND comment IS NULL) OR judge IS NOT NULL) LIMIT 1"
    return bool(store.query(f"{recent} LIMIT 1", since)) and not store.query(other, since)


def skip_later_calls(store: Store, episode: Episode) -> None:
    """Those that came after the episode was read for its step. Nothing will train them."""
    later = "episode_id = ? AND place >= ? AND skipped IS NULL"
    store.query(f"UPDATE calls SET skipped = ? WHERE {later}", Skip.REOPENED, episode.id, len(episode.calls))


def admit_calls(store: Store, episode: Episode, calls: list[Call]) -> bool:
    """Readies a live episode for one request's calls. False if it is gone, and they are not to be stored.

    `episode` is as it was when the request came. Since then it may have been ended, judged, trained or deleted.
    """
    verdict = "FROM rewards WHERE episode_id = ?1 AND judge IS NOT NULL"
    query = f"SELECT trained_step, error IS NOT NULL OR EXISTS (SELECT 1 {verdict}) FROM episodes WHERE id = ?1"
    if not (rows := store.query(query, episode.id)):
        if not episode.turns:
            store.add_episode(episode)
        return not episode.turns
    trained_step, was_judged = rows[0]
    if trained_step is not None:  # an episode is used once
        for call in calls:
            call.skipped = call.skipped or Skip.REOPENED
    elif was_judged:  # without these calls, so it is judged again. Posted rewards stay.
        store.query(f"DELETE {verdict}", episode.id)
        store.query("UPDATE calls SET skipped = NULL WHERE episode_id = ? AND skipped = ?", episode.id, Skip.NO_REWARD)
        store.update_episode(episode.id, error=None, due=time.time())
    if episode.status != Status.RUNNING:
        store.update_episode(episode.id, status=Status.RUNNING, ended=None)
    return True
