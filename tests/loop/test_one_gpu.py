"""What saves memory and disk on a real GPU, run on the CPU: taking turns, and full weights that pass through memory."""

import json
import os
import signal

import pytest

from support.command import eventually
from support.engines import VLLM_ARGS, VLLM_ENV, vllm_flags


@pytest.fixture
def training(project, tiny_model):
    project.tasks(12)
    project.write("reward.py", "def low_ids(episode): return sum(i < 128 for i in episode.calls[0].response_ids) / 4")
    return [
        *("train", "--model", tiny_model("tied"), "--tasks", "tasks.jsonl", "--reward", "reward.py:low_ids", "--json"),
        *("--dtype", "float32", "--batch-size", 4, "--max-tokens", 4, "--max-context", 512),
        *("--set=learner.weights=full", "--set=learner.checkpoint_minutes=60", "--set=learner.learning_rate=1e-3"),
    ]


@pytest.mark.vllm
@pytest.mark.slow
def test_vllm_sleeps_through_each_step_and_takes_its_weights_from_memory(project, training):
    """A GPU is pretended. The CPU server takes the routes, though it frees nothing and refuses the flag."""
    project.write("bin/nvidia-smi", "#!/bin/sh\necho '0, GPU-a, 81559'").chmod(0o755)
    env = VLLM_ENV | {"PATH": f"{project.folder}/bin:{project.env['PATH']}", "CUDA_VISIBLE_DEVICES": "0"}
    own = json.dumps([*VLLM_ARGS, "--no-enable-sleep-mode", "--gpu-memory-utilization", "0.1"])
    result = project.run(*training, *vllm_flags(), f"--set=vllm.args={own}", "--steps", 3, *project.agent(), env=env)
    assert "They take turns" in result.stderr
    assert result.json["policy_version"] == 3 and max(step["logprob_gap"] for step in result.json["steps"]) < 1e-3
    log = project.log("engine")
    assert log.count("to fall asleep") == log.count("wake up the engine") > 3
    assert sorted(os.listdir(project.run_dir / "versions")) == ["1", "3"]


def test_a_run_that_was_killed_goes_on_from_its_last_checkpoint_and_says_so(project, training):
    agent = project.agent()
    run = project.start(*training, "--steps", 10_000, "--set=evaluation.every=0", *agent)
    eventually(lambda: run.poll() is not None or (project.run_dir / "versions/1").exists(), 600)
    eventually(lambda: project.status()["policy_version"] >= 3, 600)
    run.send_signal(signal.SIGKILL)
    project.finish(run, code=None)
    step = project.status()["step"]
    refusal = project.run("export", "run", "--format", "merged", "--out", "merged", code=2).stderr
    assert "learner.checkpoint_minutes. On disk: 0, 1." in refusal

    result = project.run(*training, "--steps", step + 1, *agent)
    assert "goes on from the weights of version 1" in result.stderr
    assert result.json["steps"][-1]["logprob_gap"] < 1e-3
    assert (project.run_dir / f"versions/{result.json['policy_version']}/optimiser.safetensors").exists()
