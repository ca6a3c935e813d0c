"""The policy tries again, with the successes of the most similar tasks as earlier turns of its conversation."""

from collections.abc import Callable

from pydantic import Field

from lightning_rl import Episode, hookimpl
from lightning_rl.config import Section
from lightning_rl.records import Guidance, Json


class Settings(Section):
    """How long the hint is."""

    examples: int = Field(3, ge=1, description="solved tasks in the prompt")


@hookimpl(specname="guide")
def similar(similar: Callable[[int], list[Episode]], settings: Settings) -> list[Guidance]:
    examples: dict[str, list[list[Json]]] = {}
    for episode in reversed(similar(settings.examples)):  # so the nearest comes just before the task
        last_calls = {call.agent or "": call for call in episode.calls}
        for agent, call in last_calls.items():
            examples.setdefault(agent, []).append([*call.messages, call.response or {}])
    return [Guidance(examples=examples)] if examples else []
