"""DAPO's clip-higher: the clipped loss with more room to rise, averaged over tokens."""

from pydantic import Field

from lightning_rl_plugins.losses import clipped

AVERAGE, MINIBATCHES = "token", 4
loss = clipped.clipped


class Settings(clipped.Settings):
    """Those of `clipped`, with a higher ceiling."""

    high: float = Field(0.28, ge=0, description="how far a ratio may rise")
