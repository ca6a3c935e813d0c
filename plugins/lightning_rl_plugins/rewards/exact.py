"""1 if the answer is the expected text, apart from space around it."""

from typing import Any

from lightning_rl import hookimpl
from lightning_rl_plugins.rewards import accepted, as_seen


@hookimpl(specname="reward")
def exact(answer: str, expected: Any) -> float:
    return float(as_seen(answer) in map(as_seen, accepted(expected)))
