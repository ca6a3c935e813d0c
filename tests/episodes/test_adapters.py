"""Adapters: failed tools, caches, uploads, objects as agents, and versions that differ."""

import json

import pytest

from support.agents import ARGUMENTS, CLIENTS, calculator, evaluate, python, recorded

frameworks = pytest.mark.frameworks

OBJECTS = {  # a client, and what makes an `agent` of it
    "langchain_agent": "",
    "autogen_agent": "agent = AssistantAgent('calculator', client, tools=[multiply], reflect_on_tool_use=True)",
    "openai_agents": "agent = calculator",
    "pydantic_ai_agent": "",
    "smolagents_tool": "agent = ToolCallingAgent(tools=[multiply], model=model, name='calculator')",
    "dspy_react": "agent = react",
    "crewai_crew": (
        "solver = Agent(role='calculator\\n', goal='Add.', backstory='None.', tools=[multiply], llm='gpt-4o-mini')\n"
        "agent = Crew(agents=[solver], tasks=[Task(description='{question}', expected_output='?', agent=solver)])"
    ),
}
FAILS = {
    "langchain_agent": "from langchain_core.tools import ToolException; raise ToolException('no luck')",
    "pydantic_ai_agent": "from pydantic_ai import ModelRetry; raise ModelRetry('no luck')",
}


@frameworks
@pytest.mark.parametrize("name", OBJECTS)
def test_an_object_is_the_agent_and_its_failed_tool_is_a_failed_span(project, engine, name):
    failure = FAILS.get(name, "raise ValueError('no luck')")
    source = (
        (CLIENTS / f"{name}.py").read_text().replace("return a * b", f"if 'fails' in note: {failure}\n    return 42")
    )
    project.write("agent.py", source + OBJECTS[name])

    def script(body):
        say = calculator(body)
        if "please fail" in json.dumps(body) and getattr(say, "calls", None) == [("multiply", ARGUMENTS)]:
            say.calls = [("multiply", '{"a": 6, "b": 7, "note": "fails"}')]
        return say

    engine.script = script
    tasks = [{"question": text, "answer": "42", "hint": "withheld"} for text in ("six sevens", "please fail")]
    flags = ["--agent", "agent.py:agent", "--python", python(name)]
    result = evaluate(project, engine, *flags, tasks=tasks, env={"HOME": str(project.folder)})
    (good, bad), spans = recorded(project.run_dir)
    assert good.answer == "42", result.stderr
    assert "does not fit" not in result.stderr
    assert "withheld" not in json.dumps(engine.requests)
    assert {call.agent.lower() for call in good.calls} == {"react" if "dspy" in name else "calculator"}
    assert spans[good.id][0].error is None
    assert spans[bad.id][0].attributes["gen_ai.tool.name"] == "multiply"
    assert "no luck" in spans[bad.id][0].error


def test_an_autogen_teams_own_calls_are_named(project, engine):
    source = (CLIENTS / "autogen_team.py").read_text().replace("RoundRobinGroupChat", "SelectorGroupChat")
    project.write("agent.py", source.replace("max_turns=4", "client, max_turns=1"))
    engine.script = lambda body: "checker" if len(engine.requests) == 1 else "42"
    assert evaluate(project, engine, "--agent", "agent.py:solve").json["reward"] == 1
    assert [call.agent for call in recorded(project.run_dir)[0][0].calls] == ["selector", "checker"]


@frameworks
def test_dspys_cache_is_switched_off(project, engine):
    engine.script = calculator
    command = ["--group-size", 2, "--concurrency", 1, "--", python(), CLIENTS / "dspy_react.py", "{question}"]
    result = evaluate(project, engine, *command, env={"HOME": str(project.folder)})
    assert result.json["reward"] == 1
    assert [len(episode.calls) for episode in recorded(project.run_dir)[0]] == [2, 2]


def test_caches_and_uploads_are_off_even_where_the_agent_turns_them_on(project, engine, provider):
    agent = project.agent("""
        import asyncio
        os.environ.update(LANGSMITH_TRACING_V2="true", LANGSMITH_ENDPOINT=os.environ["PROVIDER"], LANGSMITH_API_KEY="k")
        import agents
        from autogen_core.models import UserMessage
        from autogen_ext.models.cache import ChatCompletionCache
        from autogen_ext.models.openai import OpenAIChatCompletionClient
        from langchain_core.caches import InMemoryCache
        from langchain_core.globals import set_llm_cache
        from langchain_core.tracers.langchain import wait_for_all_tracers
        from langchain_openai import ChatOpenAI

        set_llm_cache(InMemoryCache())
        cached = ChatCompletionCache(OpenAIChatCompletionClient(model="gpt-4o-mini"))
        agents.tracing.processors.default_exporter().endpoint = os.environ["PROVIDER"]
        agents.set_tracing_disabled(False)

        async def main():
            for _ in range(2):
                ChatOpenAI().invoke("same")
                await cached.create([UserMessage(content="same", source="user")])
            print((await agents.Runner.run(agents.Agent("traced"), "hi")).final_output)

        asyncio.run(main())
        wait_for_all_tracers()
    """)
    assert evaluate(project, engine, *agent).json["reward"] == 1
    assert len(engine.requests) == 5
    assert provider.seen == []


def test_the_innermost_agent_names_a_call_and_the_users_own_header_wins(project, engine):
    agent = project.agent("""
        import asyncio, concurrent.futures
        import agents, openai
        from langchain.agents import create_agent
        from langchain_openai import ChatOpenAI
        from langgraph.graph import MessagesState, StateGraph

        def call(**headers):
            messages = [{"role": "user", "content": "hi"}]
            openai.OpenAI().chat.completions.create(model="m", messages=messages, extra_headers=headers)

        def plain(state):
            call()
            call(**{"X-Lightning-Agent": "mine"})
            agents.Runner.run_sync(agents.Agent("Écrivain 100%\\n" + "长" * 99), "hi")

        graph = StateGraph(MessagesState).add_sequence([("outer", create_agent(ChatOpenAI())), plain])
        graph.set_entry_point("outer").compile().invoke({"messages": [("user", "hi")]})
        call()
    """)
    evaluate(project, engine, *agent)
    names = [call.agent for call in recorded(project.run_dir)[0][0].calls]
    assert names == ["outer", "plain", "mine", "Écrivain 100% " + "长" * 25, None]


@pytest.mark.parametrize("fork", ["fork=true", "fork=false"])
def test_an_adapter_that_does_not_fit_says_so_once_and_breaks_nothing(project, engine, fork):
    project.write("site/smolagents/__init__.py", "from . import tools")  # it has no module `agents`
    project.write("site/smolagents/tools.py", "class Tool:\n def __call__(self): return 42")  # a tool has no name
    agent = project.agent("import smolagents; ask('hi'); print(smolagents.tools.Tool()())")
    result = evaluate(project, engine, "--set", fork, *agent, tasks=3, env={"PYTHONPATH": "site"})
    assert result.json["reward"] == 1
    for part in ("smolagents.agents:MultiStepAgent._run_stream", "smolagents.tools:Tool.__call__"):
        assert result.stderr.count(f"does not fit the installed version, and goes on without {part}") == 1


def test_a_third_partys_adapter_is_found_by_entry_point(project, engine):
    project.write("site/theirs-1.dist-info/METADATA", "Name: theirs\nVersion: 1\n")
    project.write("site/theirs-1.dist-info/entry_points.txt", "[lightning_rl.adapter]\nhomemade = their_adapter\n")
    project.write(
        "site/their_adapter.py",
        """
        def adapt(kit):
            kit.agent("homemade:steps", lambda given: given["name"])
            kit.tool("homemade:tool", lambda given: (given["name"], "id-1"))
        """,
    )
    project.write(
        "homemade.py",
        """
        import threading
        def tool(name, inner=None):
            if inner:
                thread = threading.Thread(target=tool, args=[inner])
                thread.start(), thread.join()
        def steps(name):
            yield tool("outer", "inner")
        """,
    )
    agent = project.agent("import homemade\nfor _ in homemade.steps('worker'): homemade.tool('apart')")
    evaluate(project, engine, *agent, env={"PYTHONPATH": str(project.folder / "site")})
    (episode,), spans = recorded(project.run_dir)
    outer, inner, apart = spans[episode.id]
    assert [span.parent_id for span in (outer, inner, apart)] == [episode.span_id, outer.span_id, episode.span_id]
    assert [span.attributes.get("gen_ai.agent.name") for span in (outer, inner, apart)] == ["worker", "worker", None]


GRAPH = """
from typing import TypedDict
from langchain_core.prompts import ChatPromptTemplate
from langchain_openai import ChatOpenAI
from langgraph.graph import StateGraph

model = ChatOpenAI()
chain = ChatPromptTemplate([("user", "{city} in {month}")]) | model

class State(TypedDict):
    city: str
    answer: str

def write(state):
    return {"answer": model.invoke(str(state)).text}

graph = StateGraph(State).add_node(write).set_entry_point("write").compile()
"""


@pytest.mark.parametrize(
    ("name", "fields", "sent"),
    [
        ("chain", {"city": "Oslo", "month": "May"}, "Oslo in May"),
        ("graph", {"city": "Oslo", "month": "May"}, "{'city': 'Oslo'}"),
        ("model", {"sentence": "the only field"}, "the only field"),
        ("model", {"city": "Oslo", "month": "May"}, None),
    ],
)
def test_an_object_gets_the_fields_that_it_can_use_and_never_the_answer(project, engine, name, fields, sent):
    project.write("agent.py", GRAPH)
    tasks = [fields | {"id": "a", "answer": "42"}]
    result = evaluate(project, engine, "--agent", f"agent.py:{name}", tasks=tasks, code=0 if sent else 2)
    assert [body["messages"][0]["content"] for body in engine.requests] == [sent] * bool(sent)
    assert result.json["reward"] == 1 if sent else "none of the agent's inputs" in result.stderr
