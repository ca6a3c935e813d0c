"""What a run did, and why it is not learning. `status` imports this package, so aiohttp is loaded only on demand."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from aiohttp.typedefs import Handler


def routes(runs: list[Path]) -> "list[tuple[str, Handler]]":
    """The GET routes for these run directories, as (path, handler). All of them belong behind the access check.

    The pages' thumbs post to `/v1/rewards?run=N`, which the caller serves. N is a place in `runs`.
    """
    from lightning_rl.dashboard.site import Site

    return Site(runs).routes()
