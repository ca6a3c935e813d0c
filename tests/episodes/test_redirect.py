"""Agents that fight the environment: their model calls reach us, and all else reaches their own provider."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.agents import evaluate, python, recorded
from support.scripted import Say

START = """
import asyncio, os, sys
import openai
PROVIDER = os.environ.get("PROVIDER")
HI = [{"role": "user", "content": "hi"}]

def use(client, embeds=True):
    if embeds:
        assert client.embeddings.create(model="embedder", input="text").data[0].embedding == [0.5]
    print(client.chat.completions.create(model="gpt-4o-mini", messages=HI).choices[0].message.content)
"""
AGENT = ["--", sys.executable, "agent.py"]


def run(project, engine, source, *flags, command=AGENT, calls=1, **env):
    project.write("agent.py", START + source)
    result = evaluate(project, engine, *flags, *command, env=env, code=None)
    assert result.json["reward"] == 1, result.stderr
    assert "does not fit" not in result.stderr
    (episode,), _ = recorded(project.run_dir)
    assert [call.skipped for call in episode.calls] == [None] * calls
    return episode


@pytest.mark.parametrize(
    "command",
    [
        AGENT,
        ["--set", "fork=false", *AGENT],
        ["--", "sh", "-c", f"cd . && {sys.executable} agent.py"],
        ["--", "python", "-c", "import subprocess, sys; subprocess.run([sys.executable, 'agent.py'], check=True)"],
    ],
    ids=["forked", "spawned", "shell", "subprocess"],
)
def test_a_hard_coded_base_url(project, engine, provider, command):
    source = 'use(openai.OpenAI(base_url=PROVIDER + "/v1"))'
    run(project, engine, source, command=command, OPENAI_API_KEY="own", LIGHTNING_RL_API_KEY="private")
    assert provider.seen == [("/v1/embeddings", "own")]


def test_embeddings_go_where_the_users_shell_said(project, engine, provider):
    run(project, engine, "use(openai.OpenAI())", OPENAI_API_KEY="own", OPENAI_BASE_URL=f"{provider.url}/mine/v1/")
    assert provider.seen == [("/mine/v1/embeddings", "own")]


def test_embeddings_without_a_provider_are_refused_with_the_remedy(project, engine):
    project.write("agent.py", START + "use(openai.OpenAI())")
    assert "--route embeddings=" in evaluate(project, engine, *AGENT, code=1).stderr


def test_a_route_for_embeddings_comes_before_the_users_provider(project, engine, provider):
    env = {"OPENAI_API_KEY": "own", "OPENAI_BASE_URL": f"{provider.url}/v1", "HOSTED_VLLM_API_KEY": "routed"}
    env["HOSTED_VLLM_API_BASE"] = f"{provider.url}/routed/v1"
    run(project, engine, "use(openai.OpenAI())", "--route", "embeddings=hosted_vllm/e", **env)
    assert provider.seen == [("/routed/v1/embeddings", "routed")]


@pytest.mark.parametrize(
    "load",
    [
        "import dotenv; dotenv.load_dotenv()",
        "import dotenv; dotenv.load_dotenv(override=True)",
        "os.environ.update(line.strip().split('=') for line in open('.env'))",
    ],
    ids=["beneath", "over", "by hand"],
)
def test_a_dotenv_file(project, engine, provider, load):
    project.write(".env", f"OPENAI_API_KEY=from-file\nOPENAI_BASE_URL={provider.url}/v1\nOTHER=loaded\n")
    run(project, engine, f"{load}\nassert os.environ['OTHER'] == 'loaded'\nuse(openai.OpenAI())")
    assert provider.seen == [("/v1/embeddings", "from-file")]


def test_every_sdk_client_and_http_library(project, engine, provider):
    source = """
import anthropic, httpx, httpx2
from langchain_openai import AzureChatOpenAI, AzureOpenAIEmbeddings
azure = dict(azure_endpoint=PROVIDER, api_version="2025-01-01", azure_deployment="mine")
use(openai.AzureOpenAI(api_key="azure", **azure))
use(openai.AzureOpenAI(azure_ad_token_provider=lambda: "token", **azure))
assert AzureChatOpenAI(api_key="azure", **azure).invoke("hi").text == "42"
AzureOpenAIEmbeddings(api_key="azure", check_embedding_ctx_length=False, **azure).embed_query("text")

through_proxy = httpx2.Client(proxy=PROVIDER)
use(openai.OpenAI(base_url=PROVIDER, api_key="written", http_client=through_proxy), embeds=False)
assert asyncio.run(openai.AsyncOpenAI(base_url=PROVIDER).responses.create(model="m", input="hi")).output_text == "42"

claude = anthropic.Anthropic(base_url=PROVIDER, api_key="written")
assert claude.messages.count_tokens(model="m", messages=HI).input_tokens > 0
assert claude.messages.create(model="m", max_tokens=9, messages=HI).content[0].text == "42"

for path in ("/forms/1/responses", "/v1/messages"):
    httpx.post(PROVIDER + path, json={"text": "a tool's own request"})
reply = httpx.post(PROVIDER + "/v1/chat/completions", json={"model": "m", "messages": HI})
print(reply.json()["choices"][0]["message"]["content"])
"""
    run(project, engine, source, calls=7, LIGHTNING_RL_API_KEY="private")
    embeddings = [("/openai/deployments/mine/embeddings", key) for key in ("azure", "token", "azure")]
    assert provider.seen == [*embeddings, ("/forms/1/responses", ""), ("/v1/messages", "")]


@pytest.mark.frameworks
def test_dspy_and_litellm_with_a_hard_coded_base_url(project, engine, provider):
    source = """
import dspy, litellm
lm = dspy.LM("openai/gpt-4o-mini", api_base=PROVIDER + "/v1", api_key="written")
lm("one"), asyncio.run(lm.acall("two"))
reply = litellm.acompletion(model="anthropic/claude-haiku-4-5", api_base=PROVIDER, messages=HI)
print(asyncio.run(reply).choices[0].message.content)
"""
    run(project, engine, source, command=["--", python(), "agent.py"], calls=3, HOME=str(project.folder))
    assert provider.seen == []


def test_an_mcp_server_ends_with_its_episode(project, engine, provider):
    project.write(
        "server.py",
        """
        import os, time
        from mcp.server.mcpserver import MCPServer
        server = MCPServer("tools")

        @server.tool()
        def group() -> int:
            return os.getpgrp()

        server.run()
        time.sleep(10**6)  # as a server does that ignores the end of its input
        """,
    )
    source = """
from agents import Agent, Runner
from agents.mcp import MCPServerStdio

async def main():
    env = {"TEST_PROJECT": os.environ["TEST_PROJECT"]}
    server = MCPServerStdio({"command": sys.executable, "args": ["server.py"], "env": env},
                            client_session_timeout_seconds=120)
    await server.connect()
    assert int((await server.call_tool("group", {})).content[0].text) != os.getpgrp()
    print((await Runner.run(Agent("user", mcp_servers=[server]), "hi")).final_output, flush=True)
    os._exit(0)

asyncio.run(main())
"""
    engine.script = lambda body: Say(None, [("group", "{}")]) if len(body["messages"]) == 1 else "42"
    episode = run(project, engine, source, calls=2)
    assert [span.name for span in recorded(project.run_dir)[1][episode.id]] == ["execute_tool group"]
    assert not project.processes()


def test_the_oldest_python(project, engine):
    """Runs the fork server, --agent and an adapter."""
    places = [*Path.home().glob(".pyenv/versions/3.9*/bin/python"), "python3.9"]
    probes = (subprocess.run(["sh", "-c", '"$0" -V', place], capture_output=True) for place in places)
    old = next((probe.args[-1] for probe in probes if probe.returncode == 0), None)
    if not old:
        pytest.skip("needs Python 3.9")
    project.write("site/smolagents/__init__.py", "")
    project.write("site/smolagents/tools.py", "class Tool:\n name = 'old'\n def __call__(self): return 42")
    project.write("agent.py", "import ssl\nfrom smolagents.tools import Tool\ndef solve(question): return Tool()()")
    result = evaluate(project, engine, "--agent", "agent.py:solve", "--python", old, env={"PYTHONPATH": "site"})
    assert result.json["reward"] == 1
    assert [span.name for spans in recorded(project.run_dir)[1].values() for span in spans] == ["execute_tool old"]
