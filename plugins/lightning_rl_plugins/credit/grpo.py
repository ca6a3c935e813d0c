"""GRPO: an episode's reward, standardised within its group. Each episode has one vote, however many calls it made."""

from lightning_rl import Advantages, Batch, hookimpl
from lightning_rl_plugins.credit import shared_by_calls, standardised


@hookimpl(specname="credit")
def group_relative(batch: Batch) -> Advantages:
    advantages: Advantages = {}
    for group in batch.groups:
        advantages |= shared_by_calls(group, standardised(batch.returns(group)))
    return advantages
