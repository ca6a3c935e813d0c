"""What a task wanted, in words that a person can hold against the agent's answer."""

from lightning_rl.config import AgentSettings
from lightning_rl.episodes.fields import Fields
from lightning_rl.records import Task
from lightning_rl.text import as_text

MAX_CHARACTERS = 1000
"""So much of it is kept with each episode."""


def expected_text(task: Task, settings: AgentSettings) -> str:
    """Its expected answer or its reference. Without either, the fields that the command does not pass on, by name."""
    fields = Fields(task.fields)
    for name in filter(None, (settings.expected_field, settings.reference)):
        if fields.get(name) is not None:
            return as_text(fields[name])
    command = " ".join(settings.command).lower()
    kept_back = {name: value for name, value in fields.items() if name != "id" and f"{{{name}}}" not in command}
    return "\n".join(sorted((f"{name}: {as_text(value)}" for name, value in kept_back.items()), key=len))
