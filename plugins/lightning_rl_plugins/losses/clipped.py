"""PPO's clipped objective, with truncated importance weights for the difference between engine and learner."""

from typing import TYPE_CHECKING

from pydantic import Field

from lightning_rl import Tokens, hookimpl
from lightning_rl.config import Section

if TYPE_CHECKING:
    from torch import Tensor


class Settings(Section):
    low: float = Field(0.2, ge=0)
    high: float = Field(0.2, ge=0)
    max_importance: float = Field(2.0, ge=1)


@hookimpl(specname="loss")
def clipped(tokens: Tokens, settings: Settings) -> "Tensor":
    ratio = (tokens.logprobs - tokens.old_logprobs).exp()
    bounded = ratio.clamp(1 - settings.low, 1 + settings.high)
    objective = (ratio * tokens.advantages).minimum(bounded * tokens.advantages)
    importance = (tokens.old_logprobs - tokens.sampler_logprobs).exp().clamp(max=settings.max_importance)
    return -(objective * importance * tokens.weights).sum()
