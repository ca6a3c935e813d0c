import pytest

from lightning_rl.records import Episode, Phase
from lightning_rl.versions.tally import Tally


def tally(**rewards):
    episodes = [Episode(task_id=task, phase=Phase.EVAL, reward=each) for task, own in rewards.items() for each in own]
    return Tally().add(episodes)


def test_pass_at_k_is_the_chance_that_k_samples_hold_a_success():
    assert tally(a=[1, 1, 0, 0, 0, 0, 0, 0]).pass_at_k() == pytest.approx(
        {1: 0.25, 2: 0.4643, 4: 0.7857, 8: 1}, abs=1e-4
    )
    assert tally(a=[10, 1, 1], b=[2, 2, 2]).pass_at_k() == pytest.approx({1: 1 / 6, 2: 1 / 3, 3: 1 / 2})
    assert tally(a=[1], b=[0, 1]).pass_at_k() == {}
