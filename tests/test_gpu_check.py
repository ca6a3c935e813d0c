"""That `make gpu-check` can fail, and needs no installation. CI runs the command itself."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from benchmarks.gpu_check import checkout, gradients, speed, training
from benchmarks.gpu_check.check import Report
from benchmarks.gpu_check.finding import Finding
from benchmarks.passes import group


@pytest.mark.parametrize(
    ("case", "fault"),
    [(0, lambda mask: replace(mask, ends=mask.ends + 1000)), (1, lambda mask: replace(mask, window=mask.window + 10))],
    ids=["branches see each other", "the window is too wide"],
)
def test_a_slightly_wrong_mask_fails_the_gradients(tmp_path, case, fault):
    learner = gradients.learner_of(name := list(gradients.CASES)[case], tmp_path, "cpu", toy=True)
    right = learner.policy.kernel
    learner.policy.kernel = lambda mask: right(fault(mask))
    assert not gradients.compare(name, learner).passed


def test_training_fails_without_a_gain_with_a_gap_or_with_the_slow_kernel():
    def passed(rewards, gap, log=""):
        steps = [{"reward": reward, "logprob_gap": gap, "seconds": 1} for reward in rewards]
        return [finding.passed for finding in training.judge(steps, log)]

    rising = [0.5] * 3 + [0.9] * 3
    assert passed(rising, 0.02) == [True, True] and passed(rising[::-1], 0.02) == [False, True]
    assert passed(rising, 0.5) == passed(rising, None) == [True, False]
    assert passed(rising, 0.02, "The learner uses slower attention, since") == [True, True, False]


def test_the_timed_episodes_have_the_lengths_that_are_stated():
    assert [group(**shape)[-1].length for shape in speed.GROUPS] == [4000, 32000]


def test_a_part_that_raises_has_failed_and_what_it_found_before_is_saved(tmp_path):
    def part():
        yield Finding("a figure", True)
        raise MemoryError

    Report(tmp_path / "report.json", {}).add("speed", part)
    first, second = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert first["passed"] and not second["passed"] and "MemoryError" in second["figures"]["traceback"]


def test_a_bare_python_is_told_what_it_lacks_and_finds_the_plugins_in_the_checkout(tmp_path):
    def bare(*arguments):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        argv = [sys.executable, "-S", *arguments]
        return subprocess.run(argv, cwd=checkout.ROOT, env=env, capture_output=True, text=True, check=False)

    refused = bare("-m", "benchmarks.gpu_check")
    assert refused.returncode == 2 and "torch" in refused.stderr and f"--pack {checkout.THIS_MACHINE}" in refused.stderr
    child = "from importlib.metadata import *; print(entry_points(group='lightning_rl.credit')['grpo'].module)"
    script = (
        "import pathlib, subprocess, sys; from benchmarks.gpu_check import checkout; checkout.IMPORTED.clear()\n"
        "checkout.use(pathlib.Path(sys.argv[1])); subprocess.run([sys.executable, '-S', '-c', sys.argv[2]])"
    )
    assert bare("-c", script, tmp_path, child).stdout == "lightning_rl_plugins.credit.grpo\n"
