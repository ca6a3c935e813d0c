"""The part of the loop that answers: which scored episodes come next?"""

from typing import Protocol

from lightning_rl.learning.improver import Groups
from lightning_rl.store.history import Step


class Source(Protocol):
    """Gives the loop its batches. It may run, score and skip episodes, but it changes no version.

    `TaskSource` runs the agent on tasks, and `LiveSource` waits for the traffic of `serve`.
    """

    @property
    def is_exhausted(self) -> bool:
        """Whether the run has taken its last step."""

    async def next_batch(self, version: int) -> Groups:
        """Episodes that can teach this version. With none just now, it waits a moment and gives none.

        The source has put them in the store, each with its rewards and the version that played it. A call without
        the engine's token ids and log-probabilities must be skipped, since no policy gradient can use it.
        """

    async def extend_batch(self, version: int) -> Groups:
        """More for the same step, when the improver asks. It may be none."""

    def commit(self, step: int, groups: Groups) -> None:
        """Saves the source's own place, inside the transaction that commits the step."""

    def note_step(self, record: Step, groups: Groups) -> None:
        """Tells the user of a committed step. It may raise RunError, to end a run that cannot learn."""

    def note_failure(self, groups: Groups) -> None:
        """The step on this batch failed, and nothing of it was committed."""
