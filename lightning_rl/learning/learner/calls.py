"""What the learner's process is told and asked. It imports no torch, so that the loop can."""

from pathlib import Path
from typing import Protocol, TypedDict

from msgspec import Struct

from lightning_rl.config import WeightSettings
from lightning_rl.records import Json, PolicyVersion, Sample, Skip, Totals


class LearnerSpec(Struct):
    """What the learner starts with."""

    settings: WeightSettings
    run_dir: Path
    version: PolicyVersion = PolicyVersion(0)
    token_budget: int | None = None  # as the plan of its memory has it
    gpu_share: float | None = None  # the most that it may take of a GPU which an engine uses at the same time
    in_memory: Path | None = None  # where a step puts full weights, in place of saving a checkpoint


class Pace(Struct, frozen=True):
    """The shares of its full rates at which the learner takes a step."""

    run: float = 1.0
    imitation: float = 1.0  # a further limit on Muon, whose large updates must shrink for the weights to settle


FULL_PACE = Pace()


class Description(TypedDict):
    """What the learner says of itself once it has loaded."""

    device: str
    dtype: str
    vocabulary: int
    context: int | None  # in tokens
    learning_rate: float
    ranks: int
    unpacked_reason: str | None  # why this model cannot be trained on a tree


class StepFigures(TypedDict, total=False):
    """What the learner measured in a step."""

    loss: float
    imitation_loss: float
    masked: float | None  # the share of sampled tokens that were left out as outliers
    grad_norm: float
    logprob_gap: float | None  # to the engine, on calls that were sampled from the learner's own weights
    drift: float | None  # the same on older calls
    kl: float | None
    tokens_packed: int
    token_budget: int
    updates: int


class ImageProblem(Struct):
    """Why a call's images cannot be trained on."""

    reason: Skip
    detail: str


class LearnerCalls(Protocol):
    """The requests that the learner answers."""

    def step(
        self, samples: list[Sample], totals: Totals, number: int, pace: Pace = FULL_PACE
    ) -> tuple[PolicyVersion, StepFigures]:
        """Trains on the samples, and saves the version with this number."""

    def longest_call(self) -> int | None:
        """The length above which it leaves calls out, if it has run out of memory."""

    def image_problems(self, samples: list[Sample]) -> list[ImageProblem | None]:
        """For each, whether its images can be read, and whether they become the ids of its prompt, if it has any."""

    def encode(self, examples: list[tuple[Json, Json]]) -> list[Sample]:
        """Rows of `demonstrations`, each with its template's variables, as the run's template renders them."""

    def imitate(self, samples: list[Sample], pace: Pace) -> float:
        """One update, which is not saved. Returns the mean cross-entropy of the replies' tokens before it."""

    def imitation_loss(self, samples: list[Sample]) -> float:
        """The same figure, without an update."""

    def save(self, number: int) -> PolicyVersion:
        """Saves the present weights as the version with this number."""

    def checkpoint(self) -> None:
        """Saves the version that a step has put only into memory."""

    def leave_device(self) -> None:
        """Moves to main memory, and frees the GPU."""

    def take_device(self) -> None:
        """Moves back."""

    def take_teacher(self, model: str) -> bool:
        """Loads the model to distil from, if it has the policy's tokenizer."""

    def teachers_logprobs(self, samples: list[Sample]) -> list[list[float]]:
        """Of each sample's reply."""

    def restore(self, version: PolicyVersion) -> None:
        """Goes back to an earlier version."""

    def score(self, sample: Sample, adapter: str | None = None) -> list[float]:
        """Log-probabilities under the adapter in a folder, or under the model without any."""

    def write_probe(self, sample: Sample, adapter: str) -> None:
        """Writes an adapter that moves the sample's log-probabilities so far that ignoring it shows."""

    def decode(self, ids: list[int]) -> str:
        """The text of these tokens."""


WITHOUT_THE_MODEL = (LearnerCalls.longest_call, LearnerCalls.decode, LearnerCalls.checkpoint)
"""The requests that it can answer away from its GPU."""
