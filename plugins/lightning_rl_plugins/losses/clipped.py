"""PPO's clipped objective, with truncated importance weights for the difference between engine and learner."""

from typing import TYPE_CHECKING

from pydantic import Field

from lightning_rl import Tokens, hookimpl
from lightning_rl.config import Section

if TYPE_CHECKING:
    from torch import Tensor


class Settings(Section):
    """How far one update may move a token's probability."""

    low: float = Field(0.2, ge=0, description="how far a ratio may fall")
    high: float = Field(0.2, ge=0, description="how far it may rise")
    max_importance: float = Field(2.0, ge=1, description="cap on the weight that corrects for an older sampler")


def weighed(objective: "Tensor", tokens: Tokens, max_importance: float) -> "Tensor":
    """The loss that raises this per-token objective."""
    importance = (tokens.old_logprobs - tokens.sampler_logprobs).exp().clamp(max=max_importance)
    return -(objective * importance * tokens.weights).sum()


def bounded(ratio: "Tensor", tokens: Tokens, settings: Settings) -> "Tensor":
    within = ratio.clamp(1 - settings.low, 1 + settings.high)
    return weighed((ratio * tokens.advantages).minimum(within * tokens.advantages), tokens, settings.max_importance)


@hookimpl(specname="loss")
def clipped(tokens: Tokens, settings: Settings) -> "Tensor":
    return bounded((tokens.logprobs - tokens.old_logprobs).exp(), tokens, settings)
