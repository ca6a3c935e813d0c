"""Agents written for the hosted APIs run unchanged, in environments that know nothing of us."""

import asyncio
import json
import re
import shutil
import subprocess

import pytest

from support import require
from support.agents import CLIENTS, ROOT, calculator, evaluate, python, recorded
from support.scripted import Say, logprobs, prompt_ids

pytestmark = pytest.mark.frameworks

EPISODES = 16
BY_PROMPT = ["calculator"] * 2
EXPECTED = {  # the agent of each call, and the tools that have spans
    "anthropic_sdk": (BY_PROMPT, []),
    "anthropic_stream": (BY_PROMPT, []),
    "autogen_agent": (["calculator"] * 2, ["multiply"]),
    "autogen_team": (["solver", "checker", "solver", "checker"], ["multiply"]),
    "crewai_crew": (["Solver", "Solver", "Checker"], ["multiply"]),
    "dspy_react": (["react"] * 2, ["multiply", "submit"]),
    "langchain_agent": (["calculator"] * 2, ["multiply"]),
    "langchain_stream": (["calculator"] * 2, ["multiply"]),
    "langchain_structured": ([None], []),
    "langgraph_two_node": (["solver", "checker"], []),
    "litellm_async": (BY_PROMPT, []),
    "litellm_sdk": (BY_PROMPT, []),
    "openai_agents": (["Calculator"] * 2, ["multiply"]),
    "openai_agents_handoff": (["Triage", "Calculator", "Calculator"], ["multiply"]),
    "openai_agents_stream": (["Calculator"] * 2, ["multiply"]),
    "openai_async": (BY_PROMPT, []),
    "openai_parse": (BY_PROMPT, []),
    "openai_stream": (BY_PROMPT, []),
    "openai_sync": (BY_PROMPT, []),
    "pydantic_ai_agent": (["calculator"] * 2, ["multiply"]),
    "pydantic_ai_chat": (["calculator"] * 2, ["multiply"]),
    "smolagents_code": (["CodeAgent"], ["multiply", "final_answer"]),
    "smolagents_tool": (["ToolCallingAgent"] * 2, ["multiply", "final_answer"]),
}


def check(project, engine, command, agents, tools):
    everyone, exchanges = asyncio.Event(), []

    async def script(body):
        if len(engine.requests) >= EPISODES:  # no first call is answered until all are running
            everyone.set()
        await asyncio.wait_for(everyone.wait(), 300)
        say = calculator(body)
        ids = (Say(say) if isinstance(say, str) else say).token_ids
        exchanges.append((prompt_ids(body), ids, logprobs(ids)))
        return say

    engine.script = script
    tasks = [
        {"id": f"{i:02}", "question": f"What is 6 times 7? (task-{i:02})", "answer": "42"} for i in range(EPISODES)
    ]
    result = evaluate(project, engine, "--concurrency", EPISODES, "--", *command, "{question}", tasks=tasks)

    assert (result.json["reward"], result.json["scored"]) == (1, EPISODES), result.stderr
    assert "does not fit" not in result.stderr
    assert engine.most_running >= EPISODES
    episodes, spans = recorded(project.run_dir)
    calls = [call for episode in episodes for call in episode.calls]
    assert sorted((call.prompt_ids, call.response_ids, call.logprobs) for call in calls) == sorted(exchanges)
    assert not any(call.skipped for call in calls)
    for episode in episodes:
        assert [call.agent for call in episode.calls] == agents
        marks = re.findall(r"task-(\d\d)", json.dumps([call.messages for call in episode.calls]))
        assert set(marks) == {episode.task_id}
        assert [(span.name, span.error) for span in spans[episode.id]] == [(f"execute_tool {t}", None) for t in tools]
        issued = {each["id"] for call in episode.calls for each in call.response.get("tool_calls", [])}
        for span in spans[episode.id]:
            assert span.parent_id == episode.span_id
            assert span.attributes["gen_ai.operation.name"] == "execute_tool"
            knows_id = not re.search("dspy|smolagents", str(command[-1]))
            assert span.attributes.get("gen_ai.tool.call.id") in (issued if knows_id else {None})


def test_every_client_is_listed():
    assert {path.stem for path in CLIENTS.glob("*.py")} == set(EXPECTED)


@pytest.mark.parametrize("name", ["agents", "crewai"])
def test_the_agents_environment_lacks_lightning_rl(name, tmp_path):
    failed = subprocess.run([python(name), "-c", "import lightning_rl"], cwd=tmp_path, capture_output=True, text=True)
    assert "ModuleNotFoundError" in failed.stderr


@pytest.mark.parametrize("name", EXPECTED)
def test_a_client_runs_unchanged(project, engine, name):
    project.env["HOME"] = str(project.folder)
    check(project, engine, [python(name), CLIENTS / f"{name}.py"], *EXPECTED[name])


def test_an_agent_on_node_runs_unchanged(project, engine):
    modules = ROOT / ".venv-agents" / "node" / "node_modules"
    require(shutil.which("node") and modules.is_dir(), "Node, and the package of scripts/install-agents.sh")
    (project.folder / "node_modules").symlink_to(modules)
    shutil.copy(CLIENTS / "node_openai.mjs", project.folder)
    check(project, engine, ["node", "node_openai.mjs"], [None, None], [])
