"""Dr. GRPO: an episode's reward less its group's mean, divided by neither their spread nor its length."""

from lightning_rl import Advantages, Batch, hookimpl
from lightning_rl_plugins.credit import by_episode, centred

AVERAGE = "constant"


@hookimpl(specname="credit")
def without_bias(batch: Batch) -> Advantages:
    return by_episode(batch, centred)
