"""Rewards: from an episode to a score."""

from typing import Any

from lightning_rl.text import as_text


def accepted(expected: Any) -> list[str]:
    """The right answers as trimmed text. A list in the task means that any of its items is right."""
    return [as_text(item).strip() for item in (expected if isinstance(expected, list) else [expected])]
