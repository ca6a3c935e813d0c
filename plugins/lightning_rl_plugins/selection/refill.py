"""DAPO's dynamic sampling: drops groups without signal, and runs more tasks until the batch is full again."""

from pydantic import Field

from lightning_rl import Batch, hookimpl
from lightning_rl.config import Section
from lightning_rl_plugins.selection import informative


class Settings(Section):
    """When to stop refilling."""

    rounds: int = Field(10, ge=1, description="most batches of tasks to run for one step")


@hookimpl(specname="select")
def refill(batch: Batch, size: int, round: int, settings: Settings) -> Batch:
    groups = informative.informative(batch).groups
    return Batch(groups[:size], wants_more=len(groups) < size and round < settings.rounds)
