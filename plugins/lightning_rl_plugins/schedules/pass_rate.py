"""Draws tasks by their recent pass rate: most often those that are passed half of the time."""

from random import Random

from msgspec.structs import replace
from pydantic import Field

from lightning_rl import Plan, hookimpl
from lightning_rl.config import Section


class Settings(Section):
    """What counts as a pass, and how rarely a task may be drawn."""

    success: float = Field(0.5, description="a reward above this is a pass")
    floor: float = Field(0.01, gt=0, description="added to each task's weight, so that none is dropped for good")


def weight(rewards: list[float], settings: Settings) -> float:
    """p (1 - p) is the variance of a pass, and so the signal to expect. An unseen task has the most."""
    rate = sum(reward > settings.success for reward in rewards) / len(rewards) if rewards else 0.5
    return rate * (1 - rate) + settings.floor


@hookimpl(specname="schedule")
def by_pass_rate(plan: Plan, scores: dict[str, list[float]], random: Random, settings: Settings) -> Plan:
    (task_id,) = random.choices(list(scores), [weight(rewards, settings) for rewards in scores.values()])
    return replace(plan, task_id=task_id)
