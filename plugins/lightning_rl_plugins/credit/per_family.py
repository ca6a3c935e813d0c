"""AgentRL: GRPO's advantages, standardised again over the tokens of each family of tasks."""

from collections import defaultdict

from pydantic import Field

from lightning_rl import Advantages, Batch, Call, InputError, hookimpl
from lightning_rl.config import Section
from lightning_rl_plugins.credit import by_episode, over_tokens, standardised

AVERAGE = "token"


class Settings(Section):
    """How tasks are sorted into families."""

    field: str = Field("family", description="the task field that names its family")


@hookimpl(specname="credit")
def per_family(batch: Batch, settings: Settings) -> Advantages:
    name, families = settings.field.strip().lower(), defaultdict[str, list[Call]](list)
    for episode in batch.episodes:
        fields = batch.tasks.get(episode.task_id, {name: ""})  # live episodes have no fields, and are one family
        if name not in fields:
            raise InputError(f"Task {episode.task_id} has no field {name!r}. Name one in methods.per-family.field.")
        families[str(fields[name])] += episode.calls
    within_groups = by_episode(batch, standardised)
    return {id: value for calls in families.values() for id, value in over_tokens(calls, within_groups).items()}
