"""An episode's reward less its group's median, which one wild score cannot move."""

from statistics import median

from pydantic import Field

from lightning_rl import Advantages, Batch, hookimpl
from lightning_rl.config import Section


class Settings(Section):
    limit: float = Field(1.0, gt=0, description="the largest advantage, up or down")


@hookimpl(specname="credit")
def against_the_median(batch: Batch, settings: Settings) -> Advantages:
    advantages = {}
    for group in batch.groups:
        middle = median(batch.returns(group))
        for episode in group:
            bounded = max(-settings.limit, min(settings.limit, episode.reward - middle))
            advantages |= {call.id: bounded for call in episode.calls}
    return advantages
