"""Keys, and who may reach the gateway."""

import json
import socket
from urllib.parse import urlsplit

import pytest

from lightning_rl.gateway.tracing import otlp
from lightning_rl.records import Span
from support.command import http
from support.gateway import CHAT, MESSAGES, PATHS, question, read_until
from support.scripted import refusal

KEY, ENGINE_KEY = "the-runs-own-secret", "the-engines-secret"

PROBING_AGENT = """
import pathlib, urllib.error
def post(url, body, key=os.environ["OPENAI_API_KEY"]):
    request = urllib.request.Request(url, json.dumps(body).encode(), {"x-api-key": key})
    try:
        reply = urllib.request.urlopen(request)
    except urllib.error.HTTPError as error:
        reply = error
    return reply.status, json.load(reply)

own = os.environ["ANTHROPIC_BASE_URL"]
root, episode = own.split("/e/")
status, reply = post(own + "/v1/responses", {"input": "Hi"})
me = {"url": own, "key": os.environ["OPENAI_API_KEY"], "response": reply["id"], "call": status}
first = pathlib.Path("first.json")
if first.exists():
    other = json.loads(first.read_text())
    me |= {
        "reward": post(root + "/v1/rewards", {"episode_id": episode, "value": 9})[0],
        "reward without key": post(own + "/v1/rewards", {"value": 9}, "")[0],
        "end": post(f"{root}/v1/episodes/{episode}/end", {})[0],
        "close": post(f"{root}/control/episodes/{episode}/close", {})[0],
        "call as other": post(other["url"] + "/v1/responses", {"input": "Hi"})[0],
        "read other": post(own + "/v1/responses", {"input": "?", "previous_response_id": other["response"]})[0],
        "read own": post(own + "/v1/responses", {"input": "?", "previous_response_id": reply["id"]})[0],
        "ended key": post(other["url"] + "/v1/responses", {"input": "Hi"}, other["key"])[0],
        "forged key": post(own + "/v1/responses", {"input": "Hi"}, me["key"][:-4] + "zzzz")[0],
        "no key": post(root + "/v1/responses", {"input": "Hi"}, "")[0],
        "has the run's key": "LIGHTNING_RL_API_KEY" in os.environ,
    }
pathlib.Path("second.json" if first.exists() else first).write_text(json.dumps(me))
print("42")
"""


def everything_written(project):
    files = [*project.run_dir.rglob("*"), *project.folder.glob("stderr-*")]
    return b"".join(path.read_bytes() for path in files if path.is_file()).decode(errors="replace")


def test_with_a_key_set_every_route_but_health_needs_it_and_it_is_written_nowhere(project, engine):
    with project.serve("--engine", engine.url, "--engine-key", ENGINE_KEY, env={"LIGHTNING_RL_API_KEY": KEY}) as served:
        assert http(f"{served.url}/health").status == 200
        routes = [*PATHS, f"{MESSAGES}/count_tokens", "/v1/rewards", "/v1/traces", "/v1/embeddings", f"/e/a{CHAT}"]
        routes += ["/v1/metrics", "/v1/logs"]
        for headers in ({}, {"Authorization": f"Bearer {KEY}x"}, {"x-api-key": "caf\xe9"}):
            assert {served.post(route, {}, headers).status for route in [*routes, "/v1/episodes/a/end"]} == {401}
            assert {http(served.url + path, None, headers).status for path in ("/v1/models", "/", "/metrics")} == {401}
        assert served.post(MESSAGES, {}).json["error"]["type"] == "authentication_error"

        key = {"x-api-key": KEY}
        assert served.chat(headers={"Authorization": f"Bearer {KEY}"}).status == 200
        assert served.chat(headers=key | {"Host": "gateway.example"}).status == 200
        assert engine.headers[0]["Authorization"] == f"Bearer {ENGINE_KEY}" and KEY not in str(engine.headers)

        engine.script = lambda _: refusal(401, f"{ENGINE_KEY} is wrong.")
        assert ENGINE_KEY not in served.chat(headers=key).text
        ids = {"trace_id": "a" * 32, "span_id": "b" * 16, "parent_id": None}
        span = Span(**ids, name="POST", started=1, ended=2, attributes={"http.request.header.x-api-key": KEY})
        assert served.post("/v1/traces", otlp.encode([span]), key).status == 200
        with socket.create_connection(("127.0.0.1", urlsplit(served.url).port)) as connection:
            connection.sendall(f"GET /v1/models HTTP/1.1\r\nHost: localhost\r\nx-api-key : {KEY}\r\n\r\n".encode())
            assert b" 400 " in read_until(connection, b"\r\n")
    written = everything_written(project)
    assert "http.request.header" in written and KEY not in written and ENGINE_KEY not in written


def test_another_address_is_refused_without_a_key(project, engine):
    # An address reserved for documentation, which cannot be bound even if the guard fails.
    result = project.run("serve", "--engine", engine.url, "--host", "192.0.2.1", code=2)
    assert "LIGHTNING_RL_API_KEY" in result.stderr


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://site.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Host": "rebound.example", "Origin": "http://rebound.example"},
        {"Host": "127.0.0.1.rebound.example"},
    ],
)
def test_a_web_page_cannot_drive_a_loopback_gateway(served, headers):
    assert served.post(CHAT, question(CHAT), headers | {"Content-Type": "text/plain"}).status == 403
    assert not served.engine.requests
    assert served.chat(headers={"Origin": served.url}).status == 200


def test_the_trainers_routes_need_its_key_even_on_loopback(served):
    assert http(f"{served.url}/control/load").status == 401


@pytest.mark.parametrize("env", [{}, {"LIGHTNING_RL_API_KEY": KEY}], ids=["loopback", "private"])
def test_an_episodes_key_only_calls_models_for_its_own_episode_while_it_runs(project, engine, env):
    project.tasks(2)
    flags = ["--engine", engine.url, "--tasks", "tasks.jsonl", "--reward", "exact", "--concurrency", 1, "--json"]
    assert project.run("eval", *flags, *project.agent(PROBING_AGENT), env=env).json["reward"] == 1

    first, second = (json.loads((project.folder / f"{name}.json").read_text()) for name in ("first", "second"))
    assert {name: value for name, value in second.items() if not isinstance(value, str)} == {
        "call": 200,
        "read own": 200,
        "read other": 400,
        "has the run's key": False,
        **dict.fromkeys(["reward", "end", "close", "call as other"], 403),
        **dict.fromkeys(["ended key", "forged key", "no key"], 401),
        "reward without key": 401 if env else 403,
    }
    written = everything_written(project)
    assert not any(key in written for key in (KEY, first["key"], second["key"]))
