"""Confidence intervals for mean rewards, and for their differences."""

from math import fsum, sqrt
from statistics import NormalDist, fmean


def _error(values: list[float], low: float, high: float, z: float) -> tuple[float, float]:
    """The centre and the squared standard error.

    As in Agresti and Coull's interval, z² imagined values, half at each end of the range, are added. Otherwise a few
    equal rewards would look like certainty.
    """
    count = len(values) + z * z
    centre = (fsum(values) + z * z * (low + high) / 2) / count
    squares = fsum((value - centre) ** 2 for value in values) + z * z * ((low - centre) ** 2 + (high - centre) ** 2) / 2
    return centre, squares / count**2


def _range(values: list[float]) -> tuple[float, float]:
    """Rewards that have not varied are taken to be able to cover 0 to 1."""
    low, high = min(values), max(values)
    return (low, high) if low < high else (min(low, 0.0), max(high, 1.0))


def of_mean(values: list[float], rewards: list[float] | None = None) -> list[float] | None:
    """With 95% confidence. The values must be independent: one per task, with the `rewards` behind them."""
    if len(values) < 2:
        return None
    (low, high), z = _range(rewards or values), NormalDist().inv_cdf(0.975)
    centre, variance = _error(values, low, high, z)
    return [max(low, centre - z * sqrt(variance)), min(high, centre + z * sqrt(variance))]


def of_difference(
    new: list[float], old: list[float], risk: float, paired: bool, more_error: float = 0.0
) -> tuple[float, float, float]:
    """The mean of `new` less that of `old`, then a lower and an upper bound that are each wrong at most `risk`.

    `more_error` is a standard error from another, independent cause.
    """
    (low, high), z = _range(new + old), -NormalDist().inv_cdf(risk)
    if paired:  # after Agresti and Min, one imagined pair in all
        centre, variance = _error([a - b for a, b in zip(new, old, strict=True)], low - high, high - low, 1.0)
    else:  # a side that was lucky also seems to vary less, so both are given the larger spread
        spread = max(_error(values, low, high, z)[1] * (len(values) + z * z) for values in (new, old))
        centre, variance = fmean(new) - fmean(old), spread / len(new) + spread / len(old)
    reach = z * sqrt(variance + more_error**2)
    return fmean(new) - fmean(old), max(low - high, centre - reach), min(high - low, centre + reach)
