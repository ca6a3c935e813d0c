"""AT-GRPO's grouping: the team's reward plus the call's own, standardised per agent and turn within a group."""

from pydantic import Field

from lightning_rl import Advantages, Batch, hookimpl
from lightning_rl.config import Section
from lightning_rl_plugins.credit import by_agent, by_call, standardised

USES_CALL_REWARDS = WITHOUT_BRANCHES = True


class Settings(Section):
    """How the team's reward and a call's are mixed."""

    team_weight: float = Field(1.0, ge=0, description="of the episode's reward, beside the call's own")


@hookimpl(specname="credit")
def by_agent_and_turn(batch: Batch, settings: Settings) -> Advantages:
    entries = (
        ((place, agent, turn), call, settings.team_weight * (episode.reward or 0.0) + (call.reward or 0.0))
        for place, group in enumerate(batch.groups)
        for episode in group
        for agent, calls in by_agent(episode).items()
        for turn, call in enumerate(calls)
    )
    return by_call(entries, standardised)
