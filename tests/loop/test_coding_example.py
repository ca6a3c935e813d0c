"""examples/coding: its tasks are sound, and mini-swe-agent trains on them against a real vLLM."""

import shutil

import pytest

from support.coding import EXAMPLE, evaluate_folder, example_tasks, install_coding_agents, require_bubblewrap
from support.engines import VLLM_ENV, vllm_flags


@pytest.mark.parametrize(("command", "reward"), [("{solution}", 1), ("true", 0)])
def test_each_task_fails_as_it_is_and_passes_with_its_solution(project, engine, command, reward):
    require_bubblewrap()
    for split, count in {"train": 5, "test": 5, "new-bug": 2}.items():
        example_tasks(project.folder / "tasks" / split, split, count)
    result = evaluate_folder(project, engine, "--", "sh", "-c", command).json
    assert (result["scored"], result["reward"]) == (12, reward)


@pytest.mark.vllm
@pytest.mark.slow
def test_mini_swe_agent_trains_in_the_sandbox_against_vllm(project, tiny_model):
    require_bubblewrap()
    install_coding_agents(project)
    for name in ("lightning-rl.toml", "prompt.yaml"):
        shutil.copy(EXAMPLE / name, project.folder)
    for split in ("train", "dev"):
        example_tasks(project.folder / "tasks" / split, split, 1)
    small = ["--steps", 1, "--batch-size", 1, "--group-size", 2, "--max-tokens", 4, "--max-calls", 2]
    engine = [*vllm_flags(), "--model", tiny_model(), "--max-context", 4096, "--dtype", "float32"]
    result = project.run("train", *small, *engine, "--json", env=VLLM_ENV).json
    assert (result["policy_version"], result["steps"][0]["guided"], result["calls"]["skipped"]) == (1, 1, {})
    sampled = [call for call in project.export() if call["logprobs"]]
    assert {call["policy_version"] for call in sampled} == {0, 1} and all(call["prompt_ids"] for call in sampled)
    assert [each["reward"] for each in project.export("episodes") if each["guide"]] == [1]
