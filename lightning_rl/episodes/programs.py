"""Adapters for ready-made agents, such as coding agents, which are found by the name of their program.

An adapter is a module in the entry point group `lightning_rl.program`, with the functions of `Program`.
"""

from dataclasses import dataclass, field
from importlib.metadata import entry_points
from pathlib import Path
from typing import Protocol

from lightning_rl.records import Json


@dataclass(frozen=True)
class Connection:
    """What the agent is to call."""

    base_url: str  # it ends in /v1. The key is in OPENAI_API_KEY and ANTHROPIC_API_KEY
    context_tokens: int | None  # the model's real window, if it is known and leaves room to work
    reply_tokens: int | None


@dataclass(frozen=True)
class Configuration:
    """What the agent gets for one episode, beside a home folder of its own."""

    variables: dict[str, str] = field(default_factory=dict)  # the user's own values come first
    files: dict[str, str] = field(default_factory=dict)  # their text, by their paths in that folder
    dropped: tuple[str, ...] = ()  # the user's variables that would lead it to another provider
    imports: list[str] = field(default_factory=list)  # of a Python program: the libraries to load before it is forked


class Program(Protocol):
    """An adapter."""

    def configure(self, connection: Connection) -> Configuration: ...

    def replies_that_run(self, script: str) -> list[Json]:
        """The model's messages, one for each call, which have the agent run a shell script and then finish."""


def adapter_for(program: str) -> Program | None:
    found = entry_points(group="lightning_rl.program", name=Path(program).name)
    return next((entry.load() for entry in found), None)


def tool_use(name: str, **arguments: object) -> Json:
    return {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}


DONE: Json = {"role": "assistant", "content": "Done."}
