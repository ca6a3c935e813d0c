"""1 if the expected text is somewhere in the answer, in any case."""

from typing import Any

from lightning_rl import hookimpl
from lightning_rl_plugins.rewards import accepted


@hookimpl(specname="reward")
def contains(answer: str, expected: Any) -> float:
    return float(any(text.casefold() in answer.casefold() for text in accepted(expected)))
