"""1 if the answer's final number has the expected value: 007 is 7, 1,234 is 1234, 3/4 is 0.75 and (3) is -3."""

import math
from decimal import Decimal
from typing import Any

from lightning_rl import hookimpl
from lightning_rl_plugins.rewards import accepted
from lightning_rl_plugins.rewards.written_numbers import Number, last_number, marked_answer, only_number

CHECKS_EXPECTED = True


def close(given: Decimal, wanted: Decimal) -> bool:
    """Two whole numbers must be equal. Otherwise the rounding of floating point is forgiven."""
    if given == given.to_integral() and wanted == wanted.to_integral():
        return given == wanted
    return math.isclose(given, wanted, rel_tol=1e-9) and abs(given - wanted) < 0.001


def same(given: Number, wanted: Number) -> bool:
    """Both 0.5 and 50 are right for 50%, since the question may have named the unit."""
    one_is_bare = not given.scale or not wanted.scale
    return close(given.value, wanted.value) or (one_is_bare and close(given.face, wanted.face))


def expected_number(text: str) -> Number:
    if (number := only_number(marked_answer(text) or text)) is None:
        raise ValueError(
            f"the expected answer {text[-200:]!r} is not one number; write it like 1234.5 or -1,234.5, "
            "or end a worked solution with `#### 1234.5`"
        )
    return number


@hookimpl(specname="reward")
def numeric(answer: str, expected: Any) -> float:
    wanted = [expected_number(text) for text in accepted(expected)]
    if not answer:
        return 0.0
    given = last_number(answer) if (marked := marked_answer(answer)) is None else only_number(marked)
    return float(given is not None and any(same(given, number) for number in wanted))
