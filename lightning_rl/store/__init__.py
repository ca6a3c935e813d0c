"""Where the agent's side and the learner's side meet."""

from lightning_rl.errors import StoreError
from lightning_rl.store.connection import exists
from lightning_rl.store.store import Store, erase

__all__ = ["Store", "StoreError", "erase", "exists"]
