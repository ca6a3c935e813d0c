"""The gate's statistics."""

import numpy as np
import pytest

from benchmarks import gate as simulation
from lightning_rl.config import GateSettings
from lightning_rl.versions import intervals
from lightning_rl.versions.gate import verdict

SETTINGS = GateSettings()


def test_an_interval_for_a_share_is_agresti_and_coulls():
    assert intervals.of_mean([1.0] * 8 + [0.0] * 2) == pytest.approx([0.4794, 0.9541], abs=1e-4)
    assert intervals.of_mean([1.0] * 10) == pytest.approx([0.6791, 1], abs=1e-4)
    assert intervals.of_mean([1.0]) is None


def test_a_few_equal_scores_prove_nothing_and_many_do():
    assert not verdict([1.0] * 10, [1.0] * 10, SETTINGS, 1, paired=True).promote
    assert verdict([1.0] * 100, [1.0] * 100, SETTINGS, 1, paired=True).promote


def test_each_try_needs_more_evidence_and_earlier_losses_count():
    old, new = [1.0] * 700 + [0.0] * 300, [0.0] * 35 + [1.0] * 665 + [0.0] * 300
    assert [verdict(new, old, SETTINGS, tries, paired=True).promote for tries in (1, 10)] == [True, False]
    assert not verdict(new, old, SETTINGS, 1, paired=True, behind=0.02).promote


def test_false_promotions_stay_near_the_stated_risk():
    rng = np.random.default_rng(0)
    assert sum(simulation.live(rng, -SETTINGS.margin, 2) for _ in range(300)) <= 0.05 * 300
    assert not any(simulation.slide(rng) for _ in range(5))
    assert sum(simulation.held_out(rng, 200, -2 * SETTINGS.margin, 10) for _ in range(200)) <= 10
    assert sum(simulation.held_out(rng, 200, 0.1, 1) for _ in range(100)) > 90
