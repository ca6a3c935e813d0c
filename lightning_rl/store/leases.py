"""The queue between the trainer, which offers episodes, and the workers that take them through any gateway.

A lease has no time of its own, since machines' clocks differ. Its holder counts it up, and the trainer watches that.
"""

import time
from collections.abc import Iterable

from lightning_rl.records import Episode
from lightning_rl.store import Store
from lightning_rl.system import keys


def offer(store: Store, episode_id: str, job: bytes) -> None:
    store.query("INSERT INTO leases (episode_id, job) VALUES (?, ?)", episode_id, job)


def any_offered(store: Store) -> bool:
    return bool(store.query("SELECT 1 FROM leases WHERE holder IS NULL LIMIT 1"))


def take(store: Store, holder: str, count: int) -> list[tuple[Episode, bytes, str]]:
    """The oldest offers, each with its job and a new key. Call it inside a transaction."""
    oldest = "SELECT seq FROM leases WHERE holder IS NULL ORDER BY seq LIMIT ?"
    rows = store.query(f"UPDATE leases SET holder = ? WHERE seq IN ({oldest}) RETURNING episode_id, job", holder, count)
    taken = []
    for episode_id, job in rows:
        key = keys.episode_key(episode_id)
        store.update_episode(episode_id, key_hash=keys.digest(key), started=time.time())
        taken += [(episode, job, key)] if (episode := store.episode(episode_id)) else []
    return taken


def renew(store: Store, holder: str, episode_ids: Iterable[str]) -> list[str]:
    """Returns those of the episodes that are no longer this holder's."""
    named = set(episode_ids)  # one that the holder does not name never reached it, and is left to run out
    held = {id for (id,) in store.query("SELECT episode_id FROM leases WHERE holder = ?", holder)}
    store.db.executemany("UPDATE leases SET beats = beats + 1 WHERE episode_id = ?", [(id,) for id in named & held])
    return sorted(named - held)


def settle(store: Store, episode_id: str, holder: str, result: bytes) -> bool:
    """False if the lease has been lost. The same result again changes nothing."""
    settled = "UPDATE leases SET result = coalesce(result, ?) WHERE episode_id = ? AND holder = ? RETURNING seq"
    return bool(store.query(settled, result, episode_id, holder))


def results(store: Store) -> dict[str, bytes]:
    return dict(map(tuple, store.query("SELECT episode_id, result FROM leases WHERE result IS NOT NULL")))


def beats(store: Store) -> dict[str, tuple[str, int]]:
    """The holder and the count of each lease that has been taken."""
    rows = store.query("SELECT episode_id, holder, beats FROM leases WHERE holder IS NOT NULL")
    return {id: (holder, count) for id, holder, count in rows}


def withdraw(store: Store, episode_ids: Iterable[str]) -> None:
    store.db.executemany("DELETE FROM leases WHERE episode_id = ?", [(id,) for id in episode_ids])


def clear(store: Store) -> None:
    store.query("DELETE FROM leases")
