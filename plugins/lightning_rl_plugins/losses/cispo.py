"""CISPO: the ratio is clipped as a weight, so that a clipped token keeps its gradient."""

from typing import TYPE_CHECKING

from pydantic import Field

from lightning_rl import Tokens, hookimpl
from lightning_rl.config import Section
from lightning_rl_plugins.losses import clipped

if TYPE_CHECKING:
    from torch import Tensor

AVERAGE, MINIBATCHES = "token", 4


class Settings(Section):
    """The bounds on a token's weight."""

    least: float = Field(0.0, ge=0, description="the smallest weight")
    most: float = Field(5.0, ge=1, description="the largest weight")
    max_importance: float = Field(2.0, ge=1, description="cap on the weight that corrects for an older sampler")


@hookimpl(specname="loss")
def cispo(tokens: Tokens, settings: Settings) -> "Tensor":
    ratio = (tokens.logprobs - tokens.old_logprobs).detach().exp().clamp(settings.least, settings.most)
    return clipped.weighed(ratio * tokens.advantages * tokens.logprobs, tokens, settings.max_importance)
