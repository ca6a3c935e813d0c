"""Replaces whatever matches a regular expression: by default e-mail addresses and card numbers."""

import re

from pydantic import Field

from lightning_rl import hookimpl
from lightning_rl.config import Section

EMAIL = r"(?<![\w.+-])[\w.+-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63})+"
CARD = r"(?:(?<![\w.])|(?<=\\[nrt]))[2-6]\d{3}(?:[ -]?\d){9,15}(?!\w)"
"""Also after an escape in JSON text. Timestamps begin with 1, and cards do not."""


class Settings(Section):
    """What is hidden, and what is stored instead."""

    patterns: list[re.Pattern[str]] = Field([re.compile(EMAIL), re.compile(CARD)], description="regular expressions")
    replacement: str = Field("[redacted]", description="what stands in their place")


@hookimpl(specname="redact")
def patterns(text: str, settings: Settings) -> str:
    for pattern in settings.patterns:
        text = pattern.sub(lambda _: settings.replacement, text)
    return text
