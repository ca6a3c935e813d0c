"""What the learner's process is told and asked. It imports no torch, so that the loop can."""

from pathlib import Path
from typing import Protocol, TypedDict

from msgspec import Struct

from lightning_rl.config import WeightSettings
from lightning_rl.records import PolicyVersion, Sample, Totals


class LearnerSpec(Struct):
    """What the learner starts with."""

    settings: WeightSettings
    run_dir: Path
    version: PolicyVersion


class Description(TypedDict):
    """What the learner says of itself once it has loaded."""

    device: str
    dtype: str
    vocabulary: int
    learning_rate: float
    ranks: int
    unpacked_reason: str | None  # why this model cannot be trained on a tree


class StepFigures(TypedDict, total=False):
    """What the learner measured in a step."""

    loss: float
    grad_norm: float
    logprob_gap: float | None  # to the engine, on calls that were sampled from the learner's own weights
    drift: float | None  # the same on older calls
    kl: float | None
    tokens_packed: int
    token_budget: int
    updates: int


class LearnerCalls(Protocol):
    """The requests that the learner answers."""

    def step(self, samples: list[Sample], totals: Totals, number: int) -> tuple[PolicyVersion, StepFigures]:
        """Trains on the samples, and saves the version with this number."""

    def restore(self, version: PolicyVersion) -> None:
        """Goes back to an earlier version."""

    def score(self, sample: Sample, adapter: str | None = None) -> list[float]:
        """Log-probabilities under the adapter in a folder, or under the model without any."""

    def write_probe(self, sample: Sample, adapter: str) -> None:
        """Writes an adapter that moves the sample's log-probabilities so far that ignoring it shows."""

    def decode(self, ids: list[int]) -> str:
        """The text of these tokens."""
