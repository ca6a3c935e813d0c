"""The part of the loop that answers: who answers a call, and how does it get a version?"""

from collections.abc import Collection
from typing import Protocol

from lightning_rl.records import PolicyVersion


class Engine(Protocol):
    """Holds versions ready, and tells the gateways through `state.serving` which of them to use.

    `Fleet` does so for embedded and vLLM servers, whether we started them or not.
    """

    @property
    def loaded(self) -> set[int]:
        """The versions that it holds."""

    async def load(self, version: PolicyVersion) -> None:
        """Returns once episodes that name this version get it."""

    async def publish(self, version: PolicyVersion, candidate: int | None = None) -> None:
        """Returns once new episodes get this version, and a share of the live ones the loaded candidate."""

    async def retire(self, in_use: Collection[int | None]) -> None:
        """Unloads the versions that are neither published nor in use."""
