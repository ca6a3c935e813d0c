"""MARS: the sum of an agent's rewards from each of its turns onwards, less that agent's mean in the group."""

from lightning_rl import Advantages, Batch, hookimpl
from lightning_rl_plugins.credit import by_agent, by_call, centred, step_rewards, to_go

USES_CALL_REWARDS = WITHOUT_BRANCHES = True


@hookimpl(specname="credit")
def by_agent_to_go(batch: Batch) -> Advantages:
    entries = (
        ((place, agent), call, value)
        for place, group in enumerate(batch.groups)
        for episode in group
        for agent, calls in by_agent(episode).items()
        for call, value in zip(calls, to_go(step_rewards(episode, calls), 1.0), strict=True)
    )
    return by_call(entries, centred)
