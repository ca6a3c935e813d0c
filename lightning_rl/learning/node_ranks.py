"""The learner's ranks on other machines. They get their requests from the first rank, and their files from here."""

import asyncio
from collections.abc import Awaitable, Sequence
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from lightning_rl.config import WeightSettings
from lightning_rl.engines.launch import Share
from lightning_rl.engines.nodes.client import Node, RemoteChild
from lightning_rl.engines.nodes.messages import RanksJob
from lightning_rl.engines.template import TEMPLATE_FILE
from lightning_rl.errors import InputError, RunError
from lightning_rl.records import PolicyVersion
from lightning_rl.system.concurrency import gather_all, watched
from lightning_rl.system.keys import is_loopback
from lightning_rl.system.tensor_files import START_ADAPTER
from lightning_rl.system.torchrun import Meeting, free_port

T = TypeVar("T")
SERVICE = "lightning_rl.learning.learner.service"
REPORT_SECONDS = 3
"""When one rank fails, all do. The nodes get this long to say whether it began with them."""


class NodeRanks:
    """Without nodes that hold ranks, it does nothing."""

    def __init__(self, settings: WeightSettings, run_dir: Path, nodes: Sequence[Node], shares: list[Share]) -> None:
        self._settings, self._run_dir = settings, run_dir
        self._shares = {node: share for node, share in zip(nodes, shares, strict=True) if share.ranks}
        self._children: list[RemoteChild] = []
        self.count = sum(share.ranks for share in shares)

    async def start(self, version: PolicyVersion) -> Meeting | None:
        """Returns this machine's part in the meeting."""
        if not self._shares:
            return None
        await gather_all(node.take() for node in self._shares)
        addresses = {node.welcome.runs_address for node in self._shares}
        if len(addresses) > 1 and (near := next((n for n in self._shares if is_loopback(n.welcome.address)), None)):
            raise InputError(f"Ranks on other machines cannot reach {near.url}. Give its address on their network.")
        await self.share_model(str(self._settings.model))
        await self.share(version)
        own = min(addresses)
        meeting = Meeting(len(self._shares) + 1, 0, own, free_port(), own)
        self._children = []
        for place, (node, share) in enumerate(self._shares.items(), 1):
            theirs = replace(meeting, place=place, own_address=node.welcome.address)
            self._children.append(
                await node.start_ranks(RanksJob("learner", SERVICE, share.learner, share.ranks, theirs))
            )
        return meeting

    async def share_model(self, model: str) -> None:
        await gather_all(node.share_model(model) for node in self._shares)

    async def share(self, version: PolicyVersion) -> None:
        """All that a rank reads in order to hold this version."""
        paths = [self._run_dir / each for each in (TEMPLATE_FILE, START_ADAPTER, f"versions/{version.checkpoint}")]
        paths += [Path(self._settings.loss)] if self._settings.loss.endswith(".py") else []
        await gather_all(node.share(path) for node in self._shares for path in paths)

    async def beside(self, job: Awaitable[T]) -> T:
        """The first rank's job. Without the others it would only wait, so their end is its failure."""
        if not self._children:
            return await job
        try:
            return await watched(job, [child.watch() for child in self._children])
        except RunError as error:
            endings = [child.ending for child in self._children]
            await asyncio.wait(endings, timeout=REPORT_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            reports = [str(child.failure()) for child in self._children if child.has_ended]
            if not reports:
                raise
            advice = "To go on without a node, take it out of --nodes and lower learner.ranks."
            raise RunError("\n".join(dict.fromkeys([*reports, str(error), advice]))) from None
