"""The overlap of words between the answer and the expected text, without case, punctuation or English articles."""

import re
from collections import Counter
from typing import Any

from lightning_rl import hookimpl
from lightning_rl_plugins.rewards import accepted


def words(text: str) -> Counter[str]:
    found = re.sub(r"[^\w\s]", "", text.casefold()).split()
    return Counter([word for word in found if word not in ("a", "an", "the")] or found)


def overlap(given: Counter[str], wanted: Counter[str]) -> float:
    size = given.total() + wanted.total()
    return 2 * (given & wanted).total() / size if size else 1.0


@hookimpl(specname="reward")
def f1(answer: str, expected: Any) -> float:
    return max(overlap(words(answer), words(text)) for text in accepted(expected))
