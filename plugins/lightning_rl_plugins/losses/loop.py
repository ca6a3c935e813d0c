"""LOOP: two epochs of minibatches under a tight clip, without the smallest advantages. Use it with `rloo`."""

from dataclasses import replace
from typing import TYPE_CHECKING

from pydantic import Field

from lightning_rl import Tokens, hookimpl
from lightning_rl_plugins.losses import clipped

if TYPE_CHECKING:
    from torch import Tensor

EPOCHS, MINIBATCHES = 2, 2


class Settings(clipped.Settings):
    """Those of `clipped`, tighter, and the smallest advantage that counts."""

    low: float = Field(0.1, ge=0, description="how far a ratio may fall")
    high: float = Field(0.1, ge=0, description="how far it may rise")
    min_advantage: float = Field(0.01, ge=0, description="smaller ones count as 0")


@hookimpl(specname="loss")
def loop(tokens: Tokens, settings: Settings) -> "Tensor":
    kept = tokens.advantages * (tokens.advantages.abs() >= settings.min_advantage)
    return clipped.clipped(replace(tokens, advantages=kept), settings)
