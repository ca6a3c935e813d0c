"""DAPO's overlong penalty: up to -1 as a training episode's longest reply nears its token limit."""

from pydantic import Field

from lightning_rl import Episode, Reward, hookimpl
from lightning_rl.config import Section
from lightning_rl.records import Phase, Skip


class Settings(Section):
    """Where the penalty begins, and which calls it spares."""

    buffer: float = Field(0.2, gt=0, le=1, description="the last part of the limit, over which the penalty grows")
    min_limit: int = Field(16, ge=1, description="a call with a smaller limit, such as a classifier's, is let be")


@hookimpl(specname="shape")
def overlong(episode: Episode, settings: Settings) -> list[Reward]:
    limits = [
        (call, call.sampling.get("max_tokens", 0))
        for call in episode.calls
        if call.skipped != Skip.FROZEN and not call.is_aside
    ]
    used = [len(call.response_ids) / limit for call, limit in limits if limit >= settings.min_limit]
    penalty = min(0.0, (1 - settings.buffer - max(used, default=0.0)) / settings.buffer)
    return [Reward(penalty, "overlong")] if penalty and episode.phase == Phase.TRAIN else []
