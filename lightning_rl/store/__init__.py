"""Where the agent's side and the learner's side meet."""

from lightning_rl.store.store import Store, StoreError

__all__ = ["Store", "StoreError"]
