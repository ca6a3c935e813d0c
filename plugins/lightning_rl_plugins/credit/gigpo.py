"""GiGPO: the episode's advantage, plus the call's own among the group's calls that saw the same observation."""

from pydantic import Field

from lightning_rl import Advantages, Batch, hookimpl
from lightning_rl.config import Section
from lightning_rl_plugins.credit import by_call, centred, observation, returns_to_go, standardised

USES_CALL_REWARDS = WITHOUT_BRANCHES = True


class Settings(Section):
    """How a call's own term is made, and added to its episode's."""

    discount: float = Field(0.95, ge=0, le=1, description="per call")
    weight: float = Field(1.0, ge=0, description="of the call's own term")
    standardise: bool = Field(False, description="divide both terms by their spread")


@hookimpl(specname="credit")
def group_in_group(batch: Batch, settings: Settings) -> Advantages:
    compare = standardised if settings.standardise else centred
    advantages: Advantages = {}
    for group in batch.groups:
        steps = (pair for episode in group for pair in returns_to_go(episode, settings.discount))
        own = by_call((((call.agent, observation(call)), call, value) for call, value in steps), compare)
        for episode, shared in zip(group, compare(batch.totals(group)), strict=True):
            advantages |= {call.id: shared + settings.weight * own[call.id] for call in episode.calls}
    return advantages
