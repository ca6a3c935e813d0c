"""REINFORCE++: rewards standardised over all the batch's sampled tokens. It needs no groups."""

from pydantic import Field

from lightning_rl import Advantages, Batch, hookimpl
from lightning_rl.config import Section
from lightning_rl_plugins.credit import by_episode, centred, over_tokens

AVERAGE = "token"
NEEDS_NO_GROUPS = True


class Settings(Section):
    """Whether groups give a baseline."""

    baseline: bool = Field(False, description="first subtract each group's mean")


@hookimpl(specname="credit")
def whitened(batch: Batch, settings: Settings) -> Advantages:
    calls = [call for episode in batch.episodes for call in episode.calls]
    return over_tokens(calls, by_episode(batch, centred if settings.baseline else list))
