"""Discounted call rewards: the rewards from each call onwards, less their mean over the group's calls."""

from pydantic import Field

from lightning_rl import Advantages, Batch, hookimpl
from lightning_rl.config import Section
from lightning_rl_plugins.credit import by_call, centred, returns_to_go

USES_CALL_REWARDS = True


class Settings(Section):
    """How far back a reward reaches."""

    discount: float = Field(0.95, ge=0, le=1, description="per call")


@hookimpl(specname="credit")
def discounted(batch: Batch, settings: Settings) -> Advantages:
    entries = (
        (place, call, value)
        for place, group in enumerate(batch.groups)
        for episode in group
        for call, value in returns_to_go(episode, settings.discount)
    )
    return by_call(entries, centred)
