"""GRPO: an episode's reward, standardised within its group. Each episode has one vote, however many calls it made."""

from lightning_rl import Advantages, Batch, hookimpl
from lightning_rl_plugins.credit import by_episode, standardised


@hookimpl(specname="credit")
def group_relative(batch: Batch) -> Advantages:
    return by_episode(batch, standardised)
