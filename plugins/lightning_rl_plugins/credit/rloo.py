"""Leave-one-out credit: an episode's baseline is the mean reward of the others in its group."""

from lightning_rl import Advantages, Batch, hookimpl
from lightning_rl_plugins.credit import against_the_others, by_episode


@hookimpl(specname="credit")
def leave_one_out(batch: Batch) -> Advantages:
    return by_episode(batch, against_the_others)
