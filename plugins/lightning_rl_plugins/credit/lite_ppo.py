"""Lite PPO: an episode's reward less its group's mean, over the spread of the whole batch's rewards."""

from statistics import stdev

from lightning_rl import Advantages, Batch, hookimpl
from lightning_rl_plugins.credit import by_episode, centred

AVERAGE = "token"


@hookimpl(specname="credit")
def group_mean_batch_spread(batch: Batch) -> Advantages:
    returns = batch.returns(list(batch.episodes))
    spread = stdev(returns) if len(returns) > 1 else 0.0
    return {id: value / (spread + 1e-6) for id, value in by_episode(batch, centred).items()}
