"""The clipped loss with a bonus for entropy, which keeps the policy exploring."""

from typing import TYPE_CHECKING

from pydantic import Field

from lightning_rl import Tokens, hookimpl
from lightning_rl_plugins.losses import clipped

if TYPE_CHECKING:
    from torch import Tensor

NEEDS_ALL_CALLS = NEEDS_ENTROPY = True


class Settings(clipped.Settings):
    """Those of `clipped`, and the size of the bonus."""

    weight: float = Field(0.001, ge=0, description="of the mean entropy per token")


@hookimpl(specname="loss")
def with_entropy(tokens: Tokens, settings: Settings) -> "Tensor":
    assert tokens.entropy is not None
    return clipped.clipped(tokens, settings) - settings.weight * (tokens.entropy * tokens.weights).sum()
