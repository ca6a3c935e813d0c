"""The overlap of words between the answer and the expected text, without case, punctuation or English articles."""

from collections import Counter
from typing import Any

import regex

from lightning_rl import hookimpl
from lightning_rl_plugins.rewards import accepted, folded

UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
WORD = regex.compile(rf"(?={UNSPACED})\X|(?:(?!{UNSPACED})\S)+")
"""In a script that puts no spaces between its words, each character counts as one."""


def words(text: str) -> Counter[str]:
    found = WORD.findall(regex.sub(r"[^\w\s]", "", folded(text))) or folded(text).split()
    return Counter([word for word in found if word not in ("a", "an", "the")] or found)


def overlap(given: Counter[str], wanted: Counter[str]) -> float:
    size = given.total() + wanted.total()
    return 2 * (given & wanted).total() / size if size else 1.0


@hookimpl(specname="reward")
def f1(answer: str, expected: Any) -> float:
    return max(overlap(words(answer), words(text)) for text in accepted(expected))
