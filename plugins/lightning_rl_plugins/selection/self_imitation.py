"""SPEAR's self-imitation: trains again on recent episodes that beat their group, while they still beat the median."""

import math
from statistics import fmean, median
from typing import Any

from pydantic import Field

from lightning_rl import Batch, hookimpl
from lightning_rl.config import Section


class Settings(Section):
    """Which episodes are remembered, and how soon they count in full."""

    size: int = Field(2048, ge=1, description="episodes kept")
    max_age: int = Field(10, ge=1, description="in steps")
    means: int = Field(10_240, ge=1, description="how many groups' mean rewards the median is taken over")
    warm_up: int = Field(200, ge=1, description="steps over which the replay's weight rises to 1")


@hookimpl(specname="select")
def self_imitation(batch: Batch, step: int, settings: Settings, state: dict[str, Any]) -> Batch:
    fresh = [fmean(batch.returns(group)) for group in batch.groups]
    state["means"] = (state.get("means", []) + fresh)[-settings.means :]
    kept = [entry for entry in state.get("episodes", []) if step - entry[2] <= settings.max_age]
    baseline = median(state["means"] or [0.0])
    weight = (1 - math.cos(math.pi * min(1, step / settings.warm_up))) / 2
    # No more than the batch's own number, the latest first, so that a step at most doubles.
    better = [(id, weight * (reward - baseline)) for id, reward, _ in reversed(kept) if reward > baseline]
    for group, mean in zip(batch.groups, fresh, strict=True):
        kept += [[episode.id, episode.reward, step] for episode in group if (episode.reward or 0.0) > mean + 1e-12]
    state["episodes"] = kept[-settings.size :]
    return Batch(batch.groups, recalled=dict(better[: len(list(batch.episodes))]))
