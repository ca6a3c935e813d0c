"""The gate's statistics."""

import numpy as np
import pytest
from hypothesis import given, strategies

from benchmarks import gate as simulation
from lightning_rl.config import GateSettings
from lightning_rl.versions import intervals
from lightning_rl.versions.comparison import Shortfall, on_complaints, on_tasks, on_traffic, paired, shortfall

SETTINGS = GateSettings()


def test_an_interval_for_a_share_is_agresti_and_coulls():
    assert intervals.of_mean([1.0] * 8 + [0.0] * 2) == pytest.approx([0.4794, 0.9541], abs=1e-4)
    assert intervals.of_mean([1.0] * 10) == pytest.approx([0.6791, 1], abs=1e-4)
    assert intervals.of_mean([1.0]) is None


def judged(new, old, tries=1, failure_reward=None):
    """In the lists, None is a crash and "?" a task without a score."""
    sides = ({task: score for task, score in enumerate(side) if score != "?"} for side in (new, old))
    return on_tasks(*sides, SETTINGS, tries, failure_reward)


def test_a_few_equal_scores_prove_nothing_and_many_do():
    assert not judged([1.0] * 10, [1.0] * 10).promote
    assert judged([1.0] * 100, [1.0] * 100).promote


def test_each_try_needs_more_evidence_and_earlier_losses_count():
    old, new = [1.0] * 700 + [0.0] * 300, [0.0] * 35 + [1.0] * 665 + [0.0] * 300
    assert [judged(new, old, tries).promote for tries in (1, 10)] == [True, False]
    assert [on_traffic(old * 4, old * 4, Shortfall(), SETTINGS, 1, behind).promote for behind in (0, 0.04)] == [
        True,
        False,
    ]


@pytest.mark.parametrize("score", [-0.5, 0.0, 1.0])
@pytest.mark.parametrize("failure_reward", [None, 0.0, -2.0])
def test_a_candidate_that_always_crashes_is_never_promoted_and_one_that_stops_crashing_is(score, failure_reward):
    crashing, finishing = [None] * 500, [score] * 500
    verdict = judged(crashing, finishing, 1, failure_reward)
    assert (verdict.promote, verdict.difference <= 0, verdict.lost) == (False, True, 500)
    assert judged(finishing, crashing, 1, failure_reward).promote
    assert not on_traffic([], finishing, shortfall((0, 500), (500, 500)), SETTINGS, 1).promote


def test_tasks_that_only_the_candidate_leaves_unscored_count_against_it_but_do_not_end_learning():
    old = [1.0] * 45 + [0.0] * 5
    verdict = judged(["?"] * 9 + [1.0] * 36 + [0.0] * 4 + ["?"], old)
    assert (verdict.promote, verdict.reward, verdict.is_worse) == (False, pytest.approx(0.72), False)
    assert judged((["?"] * 5 + old) * 4, (["?"] * 5 + old) * 4).promote  # nobody can score those


def test_a_very_low_score_of_the_candidate_does_not_make_the_others_crashes_look_worse():
    old = [1.0] * 90 + [None] * 10
    assert not any(judged([0.5] * 90 + [0.0] * 9 + [lowest], old).promote for lowest in (0, -20, -100))


_SCORE = strategies.one_of(strategies.none(), strategies.integers(-100, 100))


@given(strategies.lists(strategies.tuples(_SCORE, _SCORE), min_size=1), strategies.integers(1, 1000))
def test_lowering_a_score_of_the_candidate_never_improves_any_of_its_tasks(pairs, fall):
    new, old = (dict(enumerate(side)) for side in zip(*pairs, strict=True))
    lower = new | {0: None if new[0] is None else new[0] - fall}
    before, after = (np.subtract(*paired(side, old, old, None)) for side in (new, lower))
    assert (after <= before).all()


def test_where_few_live_episodes_are_rated_crashes_cannot_hide_and_an_equal_candidate_is_not_rejected():
    rng = np.random.default_rng(0)
    crashing = simulation.World(0.85, 0.95, "crashes", feedback=0.1)
    assert sum(simulation.trial(rng, crashing, 0.5, -0.2, 1).promote for _ in range(60)) <= SETTINGS.risk * 60
    equal = [simulation.trial(rng, simulation.World(feedback=0.1), 0.9, 0, 1) for _ in range(60)]
    assert sum(verdict.is_worse for verdict in equal) <= SETTINGS.risk * 60


@pytest.mark.parametrize("loss", simulation.LOSSES)
@pytest.mark.parametrize("rewards", simulation.RANGES)
def test_false_promotions_stay_within_the_stated_risk(rewards, loss):
    rng, world = np.random.default_rng(0), simulation.World(*rewards, loss)
    assert sum(simulation.live(rng, world, -simulation.MARGIN, 1) for _ in range(60)) <= SETTINGS.risk * 60
    assert (
        sum(simulation.held_out(rng, world, 200, -1.5 * simulation.MARGIN, 5) for _ in range(60)) <= SETTINGS.risk * 60
    )


@pytest.mark.parametrize("rewards", simulation.RANGES)
def test_better_candidates_are_promoted(rewards):
    rng = np.random.default_rng(0)
    assert sum(simulation.held_out(rng, simulation.World(*rewards), 200, 0.1, 1) for _ in range(100)) > 90


def test_small_losses_in_live_trials_do_not_add_up():
    rng = np.random.default_rng(0)
    assert not any(simulation.slide(rng) for _ in range(5))


def test_by_complaints_alone_only_a_candidate_that_draws_fewer_is_promoted():
    verdicts = [on_complaints((complaints, 2000), (100, 2000), SETTINGS, 1) for complaints in (20, 100, 160, 300)]
    assert [each.promote for each in verdicts] == [True, False, False, False] and verdicts[-1].is_worse
