"""1 if the expected text is somewhere in the answer, in any case."""

from typing import Any

from lightning_rl import hookimpl
from lightning_rl_plugins.rewards import accepted, folded


@hookimpl(specname="reward")
def contains(answer: str, expected: Any) -> float:
    return float(any(folded(text) in folded(answer) for text in accepted(expected)))
