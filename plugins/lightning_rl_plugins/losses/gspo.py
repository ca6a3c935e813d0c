"""GSPO, with the call as its sequence: one ratio per call, the geometric mean of its tokens'."""

from typing import TYPE_CHECKING

from pydantic import Field

from lightning_rl import Tokens, hookimpl
from lightning_rl_plugins.losses import clipped

if TYPE_CHECKING:
    from torch import Tensor

AVERAGE, MINIBATCHES = "call", 4


class Settings(clipped.Settings):
    """Those of `clipped`, far tighter, since a call's ratio moves less than a token's."""

    low: float = Field(0.0003, ge=0, description="how far a call's ratio may fall")
    high: float = Field(0.0004, ge=0, description="how far it may rise")


@hookimpl(specname="loss")
def gspo(tokens: Tokens, settings: Settings) -> "Tensor":
    change, counted = (tokens.logprobs - tokens.old_logprobs).detach(), (tokens.weights > 0).float()
    zeros = change.new_zeros(int(tokens.calls.max()) + 1)
    means = zeros.index_add(0, tokens.calls, change * counted) / zeros.index_add(0, tokens.calls, counted).clamp(min=1)
    ratio = (means[tokens.calls] + tokens.logprobs - tokens.logprobs.detach()).clamp(max=10).exp()
    return clipped.bounded(ratio, tokens, settings)
