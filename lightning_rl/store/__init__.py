"""Where the agent's side and the learner's side meet."""

from lightning_rl.store.database import StoreError
from lightning_rl.store.store import Store, erase

__all__ = ["Store", "StoreError", "erase"]
