"""ScalingInter: a cap on each episode's calls that grows as training goes on."""

from msgspec.structs import replace
from pydantic import Field, PositiveInt

from lightning_rl import Plan, hookimpl
from lightning_rl.config import Section


class Settings(Section):
    """The caps, and how long each lasts."""

    caps: list[PositiveInt] = Field([10, 20, 30], min_length=1, description="calls per episode, in turn")
    every: int = Field(100, ge=1, description="steps spent at each cap")


@hookimpl(specname="schedule")
def growing_cap(plan: Plan, step: int, settings: Settings) -> Plan:
    return replace(plan, call_limit=settings.caps[min(step // settings.every, len(settings.caps) - 1)])
