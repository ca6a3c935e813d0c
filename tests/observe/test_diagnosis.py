"""Each finding is provoked by changing one thing about a healthy history."""

import pytest

from lightning_rl.observe.diagnosis import findings
from lightning_rl.observe.explanations import FAULTS, SKIPS
from lightning_rl.records import Fault, Skip
from support import loaded_by


def evaluation(step, reward, conditions="same"):
    return {"step": step, "reward": reward, "interval": [reward - 0.06, reward + 0.06], "conditions": conditions}


def calls(**skipped):
    return {"recorded": 128, "trainable": 128 - sum(skipped.values()), "skipped": skipped}


def history(count=20, evals=None, **changes):
    """A run that learns. A change is a value for every step, or a function of the step's number."""
    healthy = {
        "step": lambda n: n,
        "reward": lambda n: 0.3 + 0.02 * n,
        "entropy": lambda n: 1 - 0.02 * n,
        "episodes": 64,
        "outages": 0,
        "groups": 8,
        "groups_with_signal": 6,
        "all_low": 1,
        "all_high": 1,
        "calls": calls(),
        "sampled_calls": 128,
        "cut_off": 3,
        "tokens_sampled": 2560,
        "length_correlation": 0.1,
        "logprob_gap": 0.01,
        "gap_alarm": 0.1,
        "seconds": 30,
        "learner_seconds": 10,
        "episode_seconds": {"median": 8, "longest": 19},
    }
    steps = [
        {name: value(n) if callable(value) else value for name, value in (healthy | changes).items()}
        for n in range(1, count + 1)
    ]
    return {"steps": steps, "evals": evals or [evaluation(0, 0.3), evaluation(count, 0.7)], "calls": calls()}


SLOW = {"median": 2, "longest": 90}
PROVOKED = {
    "all_fail": (history(1, groups_with_signal=0, all_low=8, all_high=0), "in 8 they were all 0", "--group-size"),
    "all_pass": (history(groups_with_signal=0, all_low=0, all_high=8, reward=1), "0 of 40 groups", "harder tasks"),
    "no_signal": (history(groups_with_signal=0, all_low=4, all_high=4), "steps 16 to 20", "temperature"),
    "skipped_no_reward": (history(calls=calls(no_reward=20)), "Skipped: 100 no_reward", "--reward"),
    "skipped_bad_logprobs": (history(1, calls=calls(bad_logprobs=1)), "127 were trainable", "doctor"),
    "skipped_frozen_agent": (history(1, calls=calls(frozen_agent=128), groups_with_signal=0), "0 were", "--train-"),
    "dropping": (history() | {"dropping": {"redacted": 45, "stale": 5}}, "45 were redacted", "patterns"),
    "diverged": (history(branches=32, diverged=8), "40 of 160 branches", "replay"),
    "cut_off": (history(cut_off=50), "250 of 640 replies were cut off", "--max-tokens"),
    "entropy_collapse": (history(entropy=lambda n: 0.8**n, reward=0.3), "from 0.51 to 0.018", "learning_rate"),
    "gap": (history(logprob_gap=0.4), "differ by 0.4", "doctor"),
    "gap_growing": (history(logprob_gap=lambda n: 0.004 * n), "from 0.012 to 0.072", "learning_rate"),
    "length": (history(length_correlation=0.9, tokens_sampled=lambda n: 640 * n), "from 30 to 180", "overlong"),
    "overfit": (
        history(evals=[evaluation(0, 0.3), evaluation(10, 0.6), evaluation(20, 0.4)]),
        "held-out from 0.6 to 0.4",
        "--tasks",
    ),
    "slow_episodes": (history(episode_seconds=SLOW, seconds=100), "440 of 500 s", "--staleness"),
}

HEALTHY = {
    "a run that learns": history(),
    "its first step": history(1),
    "no step yet": history(0),
    "one step without signal": history(groups_with_signal=lambda n: 6 * (n != 20)),
    "a cause that has gone": history(cut_off=lambda n: 128 * (n < 15)),
    "skips that were asked for": history(calls=calls(replayed=40, frozen_agent=40, not_selected=20)),
    "a rare overflow": history(calls=calls(context_length_exceeded=1)),
    "entropy falls as the tasks are learnt": history(entropy=lambda n: 0.8**n, reward=lambda n: min(0.1 * n, 0.9)),
    "imitation lowers the entropy": history(entropy=lambda n: 0.8**n, reward=0.3, guided=96, episodes=8),
    "rounding noise grows": history(logprob_gap=lambda n: 1e-7 * n * n),
    "longer replies that are not preferred": history(tokens_sampled=lambda n: 640 * n),
    "a held-out dip within chance": history(evals=[evaluation(0, 0.6), evaluation(20, 0.55)]),
    "a harder held-out set": history(evals=[evaluation(0, 0.9), evaluation(20, 0.2, "other")]),
    "held-out falls while training only wobbles": history(
        reward=lambda n: 0.3 + 0.1 * (n % 2) + 0.002 * n, evals=[evaluation(0, 0.6), evaluation(20, 0.3)]
    ),
    "slow episodes are overtaken": history(episode_seconds=SLOW, seconds=12),
}


@pytest.mark.parametrize("name", PROVOKED)
def test_a_fault_gives_its_finding_alone_with_evidence_and_a_setting(name):
    status, evidence, setting = PROVOKED[name]
    (finding,) = findings(status)
    assert finding.name == name
    assert evidence in finding.evidence
    assert setting in finding.setting


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_history_gives_none(name):
    assert findings(HEALTHY[name]) == []


def test_equal_partial_credit_is_not_called_a_pass():
    (finding,) = findings(history(groups_with_signal=0, all_low=0, all_high=8, reward=0.33))
    assert finding.name == "no_signal"


def test_groups_of_one_are_named_as_the_cause():
    (finding,) = findings(history(episodes=8, groups_with_signal=0))
    assert (finding.name, finding.setting) == ("no_signal", "Raise --group-size.")


def test_a_run_without_steps_is_judged_by_all_its_calls():
    assert findings(history(0) | {"calls": calls(hosted_model=128)}) == []
    (finding,) = findings(history(0) | {"calls": calls(engine_error=30)})
    assert "Of 128 calls, 98 were trainable. Skipped: 30 engine_error." in str(finding)


def test_episodes_that_crash_are_not_taken_for_hard_tasks():
    assert findings(history(groups_with_signal=0, all_low=8, all_high=0, failed=40, timed_out=24)) == []


def test_every_reason_to_skip_and_every_fault_is_explained():
    assert set(SKIPS) == set(Skip) and set(FAULTS) > set(Fault)


def test_the_diagnosis_loads_no_web_server():
    assert not {"aiohttp", "pydantic"} & loaded_by("lightning_rl.observe.diagnosis")
