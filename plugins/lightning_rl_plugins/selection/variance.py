"""StarPO-S: keeps the groups whose rewards vary most."""

from statistics import pstdev

from pydantic import Field

from lightning_rl import Batch, hookimpl
from lightning_rl.config import Section


class Settings(Section):
    """How many groups stay."""

    keep: float = Field(0.25, gt=0, le=1, description="share of the groups; at least one stays")


@hookimpl(specname="select")
def most_varied(batch: Batch, settings: Settings) -> Batch:
    ranked = sorted(batch.groups, key=lambda group: pstdev(batch.totals(group)), reverse=True)
    return Batch(ranked[: max(1, int(settings.keep * len(ranked)))])
