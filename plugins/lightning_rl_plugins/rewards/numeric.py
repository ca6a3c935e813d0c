"""1 if the last number in the answer has the expected value: 007 is 7, 1,234 is 1234, 3.0 is 3 and (3) is -3."""

import math
import re
from decimal import Decimal
from typing import Any

from lightning_rl import hookimpl
from lightning_rl_plugins.rewards import accepted

CHECKS_EXPECTED = True
DASH = re.compile(r"[\u2010-\u2013\u2212\ufe63\uff0d]|^\u2014")  # further on, an em dash is punctuation
UNIT = r"(?:[$€£¥% ]|[A-Z]{3})*"
DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3})?"
ERROR = r"\#[^\s\da-z#]+0?[!?]|(?i:\#div/0|\#n/a)|\bErr:\d+|1\.\#[A-Z]+\d*"
MINUS = r"(?<![\w.%])-(?:[$€£¥]\ *)?|(?<!\d\ )\b(?i:minus|negative)\ [$€£¥]?"
NUMBER = re.compile(rf"{ERROR}|(?P<minus>{MINUS})?(?!{ERROR})(?P<digits>{DIGITS})(?P<trailing>-{UNIT}[.*]*$)?", re.M)
IN_BRACKETS = re.compile(rf"{UNIT}\({UNIT}({DIGITS}){UNIT}\){UNIT}")
UNCLEAR_SIGN = re.compile(rf"^{UNIT}- | -$|\({UNIT}{DIGITS}{UNIT}\)")


def plain(text: str) -> str:
    """With hyphens for dashes, and with a minus for the brackets that accounts put around a whole negative amount."""
    text = DASH.sub("-", text.strip().replace("\xa0", " "))
    return f"-{amount[1]}" if (amount := IN_BRACKETS.fullmatch(text)) else text


def numbers(text: str) -> list[Decimal]:
    """A spreadsheet's error, such as #DIV/0!, is NaN, which equals nothing."""
    return [
        Decimal(("-" if found["minus"] or found["trailing"] else "") + (found["digits"] or "NaN").replace(",", ""))
        for found in NUMBER.finditer(plain(text))
    ]


def same(given: Decimal, wanted: Decimal) -> bool:
    """Two whole numbers must be equal. Otherwise the rounding of floating point is forgiven."""
    if given == given.to_integral() and wanted == wanted.to_integral():
        return given == wanted
    return math.isclose(given, wanted, rel_tol=1e-9)


def expected_number(text: str) -> Decimal:
    found = numbers(text)
    if len(found) != 1 or found[0].is_nan() or UNCLEAR_SIGN.search(plain(text)):
        raise ValueError(f"the expected answer {text!r} is not one number; write it like 1234.5 or -1,234.5")
    return found[0]


@hookimpl(specname="reward")
def numeric(answer: str, expected: Any) -> float:
    wanted, given = [expected_number(text) for text in accepted(expected)], numbers(answer)
    return float(bool(given) and any(same(given[-1], number) for number in wanted))
