"""Leave-one-out credit: an episode's baseline is the mean reward of the others in its group."""

from statistics import mean

from lightning_rl import Advantages, Batch, hookimpl
from lightning_rl_plugins.credit import shared_by_calls


@hookimpl(specname="credit")
def leave_one_out(batch: Batch) -> Advantages:
    advantages: Advantages = {}
    for group in batch.groups:
        returns = batch.returns(group)
        # A lone episode is its own baseline.
        values = [own - mean(returns[:i] + returns[i + 1 :] or [own]) for i, own in enumerate(returns)]
        advantages |= shared_by_calls(group, values)
    return advantages
