"""The part of the loop that answers: what is the next candidate?"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Protocol

from msgspec.structs import replace

from lightning_rl.records import Advantages, Episode, Json, PolicyVersion, Skip
from lightning_rl.store.examples import Example
from lightning_rl.store.history import ImproverFigures
from lightning_rl.store.state import Progress

Groups = list[list[Episode]]
"""Scored episodes with their calls. Those of one group are compared with each other."""


def own_attempts(groups: Groups) -> Groups:
    """Without the guided episodes, each of which is a group of its own."""
    return [group for group in groups if not group[0].guide]


def made_from(head: PolicyVersion, version: PolicyVersion) -> PolicyVersion:
    """The version with `head` for its parent, and with that one's prompt."""
    return replace(version, parent=None if version.number == head.number + 1 else head.number, prompt=head.prompt)


@dataclass
class Improvement:
    """All that a step would change, for the loop to commit."""

    version: PolicyVersion  # numbered after the run's latest, or the one gone on from if the batch taught nothing
    groups: Groups  # all that were used
    advantages: Advantages
    skips: dict[int, Skip]  # why the other calls were not trained, by `Call.id`
    plugin_state: Json  # comes back as `Progress.plugins`
    figures: ImproverFigures
    examples: list[Example] = field(default_factory=list)  # that the version adds


class Improver(Protocol):
    """Turns a batch into a version. It may read the store and write the version's files, but the loop commits.

    `WeightsImprover` trains the model's weights, and `PromptImprover` learns what to add to its prompts.
    """

    async def go_on_from(self, version: PolicyVersion) -> None:
        """Called before each step. After a rollback or a failure, this is not the version that it last made."""

    async def improve(self, groups: Groups, progress: Progress, more: Callable[[], Awaitable[Groups]]) -> Improvement:
        """`more` asks the source to extend the batch."""
