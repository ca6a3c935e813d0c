"""rStar2's resample-on-correct: keeps half of each group, and of its successes the cleanest.

Tool errors are those that the shaping plugin `tool-errors` found, so use the two together.
"""

from pydantic import Field

from lightning_rl import Batch, Episode, hookimpl
from lightning_rl.config import Section
from lightning_rl_plugins.shaping import tool_errors

WITHOUT_BRANCHES = True


class Settings(Section):
    """How much of a group stays, and what counts as a success."""

    keep: float = Field(0.5, gt=0, le=1, description="share of each group")
    success: float = Field(0.5, description="a reward above this is a success")


def blemish(episode: Episode) -> float:
    """The share of its tool-using calls that met errors, or a half without tools, plus 1 if it gave no answer."""
    uses = [each.value for each in episode.rewards if each.name == tool_errors.NAME and each.response_id]
    return (sum(value < 0 for value in uses) / len(uses) if uses else 0.5) + (not (episode.answer or "").strip())


@hookimpl(specname="select")
def resample_on_correct(batch: Batch, settings: Settings) -> Batch:
    def thinned(group: list[Episode]) -> list[Episode]:
        good = sorted((each for each in group if (each.reward or 0.0) > settings.success), key=blemish)
        bad = [each for each in group if (each.reward or 0.0) <= settings.success]  # unranked, so they stay varied
        wanted = round(settings.keep * len(group))
        successes = max(min(2, len(good)), min(round(settings.keep * len(good)), wanted - min(2, len(bad))))
        return good[:successes] + bad[: max(2, wanted - successes)]

    return Batch(list(map(thinned, batch.groups)))
