"""`wrap`, `train`, `evaluate` and `episode`, from a script, a notebook and a service."""

import json
import signal
import subprocess
import sys
from functools import partial

import pytest

import lightning_rl
from support import loaded_by
from support.agents import calculator, evaluate, recorded
from support.command import ASK, eventually
from support.scripted import Say


def start(project, source, **env):
    project.write("main.py", source)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "main.py"], cwd=project.folder, env=project.env | env, **pipes)


def script(project, source, **env):
    stdout, stderr = (process := start(project, source, **env)).communicate(timeout=600)
    assert process.returncode == 0, stderr
    return stdout


def test_importing_the_package_loads_nothing_heavy():
    loaded = loaded_by("lightning_rl")
    assert "lightning_rl" in loaded
    assert not {"asyncio", "aiohttp", "pydantic", "torch", "rich", "lightning_rl_adapters"} & loaded


def test_wrap_returns_a_function_as_it_is_and_refuses_what_is_no_agent():
    assert lightning_rl.wrap(len) is len
    with pytest.raises(lightning_rl.InputError, match="str is neither"):
        lightning_rl.wrap("agent")


@pytest.mark.parametrize("given", [json.JSONDecoder, partial(json.JSONDecoder, strict=False)])
def test_a_class_is_refused_by_name(given):
    with pytest.raises(lightning_rl.InputError, match="JSONDecoder is a class"):
        lightning_rl.train(given, [{"question": "q"}], reward="exact")


def test_a_resumed_run_measures_again_only_after_its_agent_or_reward_was_edited(project, engine, tiny_model):
    source = f"""{ASK}
import lightning_rl
def agent(question): return int(ask(question)) + AGENT_BONUS
def reward(answer): return int(answer) + REWARD_BONUS
result = lightning_rl.train(
    agent, [{{"question": "a"}}], eval_tasks=[{{"question": "b"}}], reward=reward, steps=0, run_dir="run",
    engine="{engine.url}", model="{tiny_model()}", preflight=False)
print(result["evals"][-1]["reward"])
"""

    def score_and_calls(agent_bonus, reward_bonus):
        score = float(script(project, source.replace("AGENT_BONUS", agent_bonus).replace("REWARD_BONUS", reward_bonus)))
        return score, sum(len(episode.calls) for episode in recorded(project.folder / "run")[0])

    engine.script = lambda body: "42"
    bonuses = [("0", "0"), ("0", "0"), ("100", "0"), ("100", "100")]
    assert [score_and_calls(*each) for each in bonuses] == [(42, 1), (42, 1), (142, 2), (242, 3)]


def test_evaluate_a_function_with_one_process_per_episode(project, engine):
    source = f"""{ASK}
import atexit, concurrent.futures, numpy, lightning_rl
pool = concurrent.futures.ThreadPoolExecutor(1)
pool.submit(print, end="").result()
seen = []
atexit.register(print, "exits once")
print("buffered once")

def agent(question):
    seen.append(question)
    return f"{{pool.submit(ask, question).result()}} {{len(seen)}}"

async def reward(task, answer):
    return answer == f"{{task['expect']}} 1"

tasks = ({{"question": f"q{{i}}", "expect": numpy.int64(42)}} for i in range(4))
result = lightning_rl.evaluate(agent, tasks, reward=reward, engine="{engine.url}", run_dir="run", concurrency=1)
print(result["reward"], result["episodes"], seen)
for wrong in (dict(tasks=[{{"other": 1}}]), dict(concurency=1), dict(agent=lambda question: 1 / 0)):
    try:
        lightning_rl.evaluate(**dict(agent=agent, tasks=[{{"question": "q"}}], engine="{engine.url}") | wrong)
    except (lightning_rl.InputError, lightning_rl.RunError) as error:
        print(type(error).__name__, str(error)[:20])
"""
    assert script(project, source).splitlines() == [
        "buffered once",
        "1.0 4 []",
        "InputError The agent takes 'que",
        "InputError There is no setting ",
        "RunError No episode completed",
        "exits once",
    ]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_run_ends_with_its_caller(project, engine, number):
    engine.script = lambda body: Say(delay=600)
    source = (
        f"{ASK}\nimport lightning_rl\nlightning_rl.evaluate(lambda: ask('hi'), [{{'a': 1}}], engine='{engine.url}')"
    )
    process = start(project, source, TMPDIR=str(project.folder))
    eventually(lambda: engine.running, 120)
    process.send_signal(number)
    stderr = process.communicate(timeout=60)[1]
    assert ("KeyboardInterrupt" in stderr) == (number == signal.SIGINT)
    eventually(lambda: not project.processes())


@pytest.fixture
def notebook(project):
    """Runs a cell in a real kernel, and returns what it showed on stdout and stderr."""
    from jupyter_client import KernelManager

    manager = KernelManager(connection_file=str(project.folder / "kernel.json"))
    manager.start_kernel(cwd=str(project.folder), env=project.env | {"IPYTHONDIR": str(project.folder / "ipython")})
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(120)

    def cell(source):
        shown = {"stdout": "", "stderr": ""}

        def keep(message):
            if message["msg_type"] == "stream":
                shown[message["content"]["name"]] += message["content"]["text"]

        reply = client.execute_interactive(source, output_hook=keep, timeout=600)["content"]
        assert reply["status"] == "ok", shown["stderr"] + "\n".join(reply["traceback"])
        return shown

    yield cell
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_a_notebook_with_clients_that_are_already_in_use(provider, project, engine, notebook, tiny_model):
    engine.script = calculator
    notebook(f"""
import os, agents, lightning_rl, openai
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_ext.models.openai import OpenAIChatCompletionClient
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

agents.set_tracing_disabled(True)
own = dict(base_url=os.environ["PROVIDER"], api_key="own")
client, plain, llm = openai.AsyncOpenAI(**own), openai.OpenAI(**own), ChatOpenAI(model="gpt-4o-mini", **own)
autogen = OpenAIChatCompletionClient(model="gpt-4o-mini", **own)

async def embed():
    plain.embeddings.create(model="e", input="text")
    return (await client.embeddings.create(model="e", input="text")).data[0].embedding[0]

async def multiply(a: int, b: int, note: str) -> int:
    "Multiplies."
    return a * b * await embed() * 2

await embed(), await llm.ainvoke("hi")
members = [AssistantAgent("one", autogen, tools=[multiply]), AssistantAgent("two", autogen)]
team = RoundRobinGroupChat(members, max_turns=2)
graph = create_agent(llm, [multiply], name="graph")
model = agents.OpenAIResponsesModel("gpt-4o-mini", client)
sdk = agents.Agent("sdk", model=model, tools=[agents.function_tool(multiply)])
tasks = [{{"sum": f"{{i}} times 7", "other": "unused", "answer": "42"}} for i in range(2)]
usual = dict(engine="{engine.url}", reward=lambda task, answer: answer == task["answer"])
""")
    for name, callers in {"team": ["one", "two"], "graph": ["graph"] * 2, "sdk": ["sdk"] * 2}.items():
        provider.seen.clear()
        call = f"lightning_rl.evaluate(lightning_rl.wrap({name}, field='sum'), tasks, run_dir='{name}', **usual)"
        shown = notebook(f"print({call}['reward'])")
        assert shown["stdout"] == "1.0\n"
        assert "Reward 1.000 on 2 episodes" in shown["stderr"]
        episodes, spans = recorded(project.folder / name)
        assert [[call.agent for call in episode.calls] for episode in episodes] == [callers] * 2
        assert [span.error for episode in episodes for span in spans[episode.id]] == [None] * 2
        assert provider.seen == [("/embeddings", "own")] * 4

    answers = iter(range(10**6))
    engine.script = lambda body: str(41 + next(answers) % 2)
    shown = notebook(f"""
result = lightning_rl.train(
    lightning_rl.wrap(llm, "sum"), tasks, eval_tasks=tasks[:1], model="{tiny_model()}", preflight=False,
    steps=1, batch_size=2, group_size=4, learner={{"lora_rank": 2}}, **usual)
print(result["step"], result["policy_version"], (await llm.ainvoke("hi")).text, await embed())
""")
    assert shown["stdout"] == "1 1 hosted 0.5\n"


def test_episodes_in_a_service_with_threads_and_tasks(project, engine):
    source = """
        import asyncio, json, threading
        from concurrent.futures import ThreadPoolExecutor
        import openai, lightning_rl
        from langchain_core.tools import tool

        client, waits, pool, ids = openai.OpenAI(), openai.AsyncOpenAI(), ThreadPoolExecutor(2), {}

        def ask(text, client=client):
            return client.chat.completions.create(model="m", messages=[{"role": "user", "content": text}])

        @tool
        def lookup(text: str):
            "Asks."
            return ask(text).id

        def handle(name):
            with lightning_rl.episode(task="é\\n") as episode:
                reply = pool.submit(lookup.invoke, name).result()
                thread = threading.Thread(target=ask, args=[name])
                thread.start(), thread.join()
                episode.reward(0.5, "first", response_id=reply)
            episode.reward(int(name[1:]))
            ids[name] = episode.id

        async def serve(name):
            with lightning_rl.episode() as episode:
                await asyncio.gather(ask(name, waits), asyncio.to_thread(lookup.invoke, name))
                episode.reward(int(name[1:]))
            ids[name] = episode.id

        async def main():
            await asyncio.gather(*(serve(f"a{i}") for i in range(4)))

        list(ThreadPoolExecutor(4).map(handle, [f"t{i}" for i in range(4)]))
        asyncio.run(main())
        pool.submit(ask, "outside").result()
        for _ in range(2):
            with lightning_rl.episode("chat/1"):
                lookup.invoke("continued")
        with lightning_rl.episode() as empty:
            try:
                empty.reward(1)
            except lightning_rl.RunError as error:
                print(json.dumps([ids, str(error)]))
    """
    with project.serve("--engine", engine.url, env={"LIGHTNING_RL_API_KEY": "private"}) as gateway:
        ids, error = json.loads(script(project, source, OPENAI_BASE_URL=f"{gateway.url}/v1", OPENAI_API_KEY="private"))
    assert "There is no episode" in error
    found, spans = recorded(project.run_dir)
    episodes = {episode.id: episode for episode in found}
    assert len(ids) == 8
    for name, id in ids.items():
        episode = episodes.pop(id)
        assert [call.messages[0]["content"] for call in episode.calls] == [name] * 2
        assert (episode.status, episode.reward) == ("completed", int(name[1:]))
        assert [span.name for span in spans[id]] == ["execute_tool lookup"]
        if name.startswith("t"):
            assert episode.task_id == "%C3%A9%0A"
            assert episode.total({}, response_id=episode.calls[0].response_id) == 0.5
    continued = episodes.pop("chat/1")
    assert (continued.status, len(continued.calls), len(spans["chat/1"])) == ("running", 2, 2)
    assert [len(episode.calls) for episode in episodes.values()] == [1]


def test_a_services_code_cannot_reward_itself_under_the_runner(project, engine):
    agent = project.agent("import lightning_rl\nwith lightning_rl.episode() as e:\n print(ask('hi')); e.reward(9)")
    result = evaluate(project, engine, *agent)
    assert result.json["reward"] == 1
    assert "cannot reward itself" in result.stderr
