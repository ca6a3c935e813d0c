"""LightningRL (arXiv 2508.03680): every call gets its episode's reward, standardised over all calls of the task."""

from lightning_rl import Advantages, Batch, hookimpl
from lightning_rl_plugins.credit import by_call, standardised


@hookimpl(specname="credit")
def call_relative(batch: Batch) -> Advantages:
    entries = (
        (place, call, episode.reward or 0.0)
        for place, group in enumerate(batch.groups)
        for episode in group
        for call in episode.calls
    )
    return by_call(entries, standardised)
