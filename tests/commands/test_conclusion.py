"""What `train` says at its end."""

from unittest.mock import Mock

import pytest

from lightning_rl.commands import conclusion
from lightning_rl.config import Settings


@pytest.mark.parametrize(("before", "may_be_chance"), [(0.24, True), (0.1, False), (None, False)])
def test_a_gain_within_the_interval_is_not_passed_off_as_one(tmp_path, monkeypatch, before, may_be_chance):
    monkeypatch.setattr(conclusion, "log", log := Mock())
    evals = [
        {"step": 0, "policy_version": 0, "reward": before},
        {"step": 4, "policy_version": 4, "reward": 0.27, "interval": [0.21, 0.3]},
    ]
    status = {"evals": evals, "steps": [], "best": None, "policy_version": 4}
    conclusion.conclude(Settings(run_dir=tmp_path), status, None)
    assert any("may be chance" in call.args[0] for call in log.info.call_args_list) == may_be_chance
