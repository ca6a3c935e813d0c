"""1 if the last number in the answer has the expected value: 007 is 7, 1,234 is 1234 and 3.0 is 3."""

import math
import re
from decimal import Decimal
from typing import Any

from lightning_rl import hookimpl
from lightning_rl_plugins.rewards import accepted

CHECKS_EXPECTED = True
NUMBER = re.compile(
    r"(?:(?<![\w.])-)?[$€£]?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3})?"
)


def numbers(text: str) -> list[Decimal]:
    return [Decimal(re.sub("[,$€£]", "", found)) for found in NUMBER.findall(text.replace("\u2212", "-"))]


def same(given: Decimal, wanted: Decimal) -> bool:
    """Two whole numbers must be equal. Otherwise the rounding of floating point is forgiven."""
    if given == given.to_integral() and wanted == wanted.to_integral():
        return given == wanted
    return math.isclose(given, wanted, rel_tol=1e-9)


@hookimpl(specname="reward")
def numeric(answer: str, expected: Any) -> float:
    wanted = [numbers(text) for text in accepted(expected)]
    if any(len(found) != 1 for found in wanted):
        raise ValueError(f"the expected answer {expected!r} is not one number; write it like 1234.5 or 1,234.5")
    given = numbers(answer)
    return float(bool(given) and any(same(given[-1], found[0]) for found in wanted))
