"""The real coding agents, by their ordinary commands, in the sandbox."""

from itertools import pairwise

import pytest

from support.coding import (
    COMMANDS,
    evaluate_folder,
    harbor_task,
    install_coding_agents,
    require_bubblewrap,
    shell_user,
)

pytestmark = pytest.mark.frameworks
NAMES = {"codex": "codex", "claude": "claude-code", "opencode": "opencode", "mini": "mini-swe-agent"}


@pytest.fixture(autouse=True)
def task_folder(project):
    require_bubblewrap()
    install_coding_agents(project)
    harbor_task(project)


@pytest.mark.parametrize("program", COMMANDS)
def test_an_agent_solves_a_task_folder_with_every_call_trainable_and_its_history_shared(project, engine, program):
    engine.script = shell_user("echo 42 > answer.txt")
    result = evaluate_folder(project, engine, "--group-size", 2, "--", *COMMANDS[program])
    assert (result.json["reward"], result.json["completed"]) == (1, 2), result.stderr
    episodes, aside = {}, []
    for call in project.export():
        (aside if call["skipped"] else episodes.setdefault(call["episode_id"], [])).append(call)
    assert [(each["agent"], each["skipped"]) for each in aside] == [("opencode-title", "side_call")] * len(aside)
    assert len(aside) == (2 if program == "opencode" else 0)
    for calls in episodes.values():
        assert [call["agent"] for call in calls] == [NAMES[program]] * 3
        for earlier, later in pairwise(calls):
            assert later["prompt_ids"][: len(earlier["prompt_ids"])] == earlier["prompt_ids"]
            assert later["tools"] == earlier["tools"]
    one, other = (calls[0] for calls in episodes.values())
    assert (one["messages"], one["tools"]) == (other["messages"], other["tools"])


@pytest.mark.parametrize("model", ["gpt-6.3-astra", "gpt-5.5"])
def test_codex_works_with_the_tools_that_it_gives_to_openais_own_models(project, engine, model):
    engine.script = shell_user("echo 42 > answer.txt")
    result = evaluate_folder(project, engine, "--", *COMMANDS["codex"], "-m", model)
    assert result.json["reward"] == 1, result.stderr
    assert [call["skipped"] for call in project.export()] == [None] * 3


@pytest.mark.parametrize("program", ["codex", "claude", "opencode"])  # mini's is in the example's test
def test_a_tasks_own_solution_guides_an_agent(project, engine, scripted_training, program):
    engine.script = lambda body: "I cannot."
    start = scripted_training[: scripted_training.index("--tasks")]
    flags = ["--tasks", "tasks", "--reference", "solution", "--steps", 1, "--batch-size", 1, "--group-size", 1]
    project.run(*start, *flags, "--set", "learner.max_call_tokens=16", "--", *COMMANDS[program])
    assert [(each["guide"], each["reward"]) for each in project.export("episodes")] == [(None, 0), ("reference", 1)]


def test_mini_swe_agent_ends_at_the_limit_on_calls_and_is_scored_as_it_stands(project, engine):
    engine.script = shell_user("echo 42 > answer.txt")
    assert evaluate_folder(project, engine, "--max-calls", 2, "--", *COMMANDS["mini"]).json["reward"] == 1
    assert project.export("episodes")[0]["exit_code"] == 1
