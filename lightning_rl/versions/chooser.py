"""The part of the loop that answers: does the candidate go into service?"""

from typing import NamedTuple, Protocol


class Choice(NamedTuple):
    """Which versions matter now."""

    served: int
    head: int  # what the improver goes on from
    on_trial: int | None = None  # gets a share of the live episodes


class Chooser(Protocol):
    """Decides, and keeps its decisions in the store. It may evaluate versions, but the deployment loads them.

    `Always` serves each new version, and `Gate` only those that it can show to be no worse.
    """

    def choice(self) -> Choice:
        """Quick, since it is asked often."""

    def offer(self, version: int, parent: int) -> None:
        """Takes note of a new version, inside the transaction that commits it."""

    async def consider(self) -> None:
        """Called between steps, to measure and decide whatever is due."""
