"""Rewards: from an episode to a score."""

import unicodedata
from typing import Any

import regex

from lightning_rl.text import as_text

INVISIBLE = regex.compile(r"[\p{Cf}--[\u200c\u200d]]", regex.V1)
"""Marks of direction, soft hyphens and the like. The two joiners stay, since they are part of a word's spelling."""


def accepted(expected: Any) -> list[str]:
    """The right answers as trimmed text. A list in the task means that any of its items is right."""
    items = expected if isinstance(expected, list) else [expected]
    # One gap in a column of whole numbers makes pandas write all of them as 42.0.
    whole = [int(item) for item in items if isinstance(item, float) and item.is_integer()]
    return [as_text(item).strip() for item in items + whole]


def as_seen(text: str) -> str:
    """The same for texts that a reader cannot tell apart, such as é in one code point and in two."""
    return unicodedata.normalize("NFC", INVISIBLE.sub("", text)).replace("\r\n", "\n").replace("\xa0", " ").strip()


def folded(text: str) -> str:
    """Also without case, and with one form for full-width letters, ligatures and apostrophes."""
    caseless = unicodedata.normalize("NFKC", as_seen(text)).casefold()
    return unicodedata.normalize("NFKC", caseless).replace("i\u0307", "i").replace("\u2019", "'")
