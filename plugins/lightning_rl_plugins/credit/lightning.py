"""LightningRL (arXiv 2508.03680): every call gets its episode's reward, standardised over all calls of the task."""

from lightning_rl import Advantages, Batch, hookimpl
from lightning_rl_plugins.credit import standardised


@hookimpl(specname="credit")
def call_relative(batch: Batch) -> Advantages:
    advantages: Advantages = {}
    for group in batch.groups:
        returns = {
            call.id: value for episode, value in zip(group, batch.returns(group), strict=True) for call in episode.calls
        }
        advantages.update(zip(returns, standardised(list(returns.values())), strict=True))
    return advantages
