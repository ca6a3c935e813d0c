"""Crashes, a full disk, oversized input and more load than the gateway can hold."""

import gzip
import itertools
import resource
import socket
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPException

import psutil
import pytest

from support import require
from support.command import eventually
from support.gateway import CHAT, PATHS, begin_request, question, read_until, stored
from support.scripted import Say

MIB = 2**20
GZIP = {"Content-Encoding": "gzip"}
PROTOBUF = {"Content-Type": "application/x-protobuf"}


def gateway_process(project):
    (process,) = project.processes("lightning_rl.gateway.server")
    return process


def limit(process, kind, value):
    require(hasattr(psutil.Process, "rlimit"), "Linux, to limit a running process")
    process.rlimit(kind, (value, resource.RLIM_INFINITY))


@pytest.mark.own_processes
def test_what_was_acknowledged_survives_kill_9(project, engine):
    answered, rewarded = [], []

    def work(worker):
        with suppress(OSError, HTTPException):
            for turn in itertools.count():
                reply = served.chat(f"turn {turn}", episode=f"w{worker}", stream=turn % 2 == 1)
                if reply.events and "[DONE]" not in reply.text:
                    return
                answered.append(response_id := (reply.events or [reply.json])[0]["id"])
                assert served.post("/v1/rewards", {"response_id": response_id, "value": 1}).status == 200
                rewarded.append(response_id)

    with project.serve("--engine", engine.url) as served, ThreadPoolExecutor(8) as pool:
        victim, workers = gateway_process(project), pool.map(work, range(8))
        try:
            eventually(lambda: len(rewarded) > 100)
        finally:
            victim.kill()
        list(workers)
        assert served.process.wait(60) == 1
    lines = project.export()
    assert set(answered) <= {line["response_id"] for line in lines if line["skipped"] is None}
    assert set(rewarded) <= {line["response_id"] for line in lines if line["reward"] == 1}


def test_a_port_that_is_taken(project, engine):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = project.run("serve", "--engine", engine.url, "--port", port, code=2)
    assert f"port {port}" in result.stderr and "in use" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.own_processes
def test_nothing_is_acknowledged_while_the_disk_is_full(project, gateway):
    kept = [gateway.chat(episode="full").json["id"]]
    limit(process := gateway_process(project), resource.RLIMIT_FSIZE, 1)

    refused = gateway.chat(episode="full")
    assert refused.status == 503 and "disk is full" in refused.json["error"]["message"]
    for path in PATHS:
        text = gateway.post(f"/e/full{path}", question(path, stream=True)).text
        assert "disk is full" in text and not any(end in text for end in ("[DONE]", ".completed", "message_stop"))
    assert gateway.post("/v1/rewards", {"episode_id": "full", "value": 1}).status == 503
    assert gateway.post("/v1/episodes/full/end", b"").status == 503

    limit(process, resource.RLIMIT_FSIZE, resource.RLIM_INFINITY)
    kept.append(gateway.chat(episode="full").json["id"])
    episode = stored(project, "full")
    assert [(call.index, call.response_id) for call in episode.calls] == list(enumerate(kept))
    assert (episode.rewards, episode.status) == ([], "running")


@pytest.mark.own_processes
def test_oversized_input_is_refused_under_a_cap_on_memory(project, gateway):
    gateway.chat()
    process = gateway_process(project)
    limit(process, resource.RLIMIT_AS, process.memory_info().vms + 200 * MIB)
    bomb = gzip.compress(b" " * 40 * MIB, 1)
    many_lists = gzip.compress(b'{"messages": [' + b"[]," * 10 * MIB + b"[]]}", 1)
    many_resources = gzip.compress(b"\x0a\x00" * 15 * MIB, 1)
    deep = b'{"messages": ' + b"[" * 10_000 + b"]" * 10_000 + b"}"

    for path in (*PATHS, "/v1/traces", "/v1/rewards"):
        assert gateway.post(path, bomb, GZIP).status == 413
        assert gateway.post(path, deep).status == 400
        assert gateway.post(path, b"not gzip", GZIP).status == 400
    assert gateway.post(CHAT, b" " * 33 * MIB).status == 413
    assert gateway.post(CHAT, bomb * 10, GZIP).status == 413
    assert gateway.post(CHAT, many_lists, GZIP).status == 413
    assert gateway.post("/v1/traces", many_resources, GZIP | PROTOBUF).status == 413
    assert gateway.post("/v1/traces", b"\x13" * 10_000 + b"\x14" * 10_000, PROTOBUF).status == 400
    assert gateway.chat().status == 200


def test_bodies_beyond_what_it_can_hold_get_a_retryable_error(served):
    served.say(Say(delay=600))
    body = gzip.compress(b'{"messages": [{"role": "user", "content": "Hi"}]}'.ljust(30 * MIB), 1)
    with ExitStack() as waiting:
        for _ in range(8):
            waiting.enter_context(begin_request(served, CHAT, body, "Content-Encoding: gzip"))
        eventually(lambda: served.engine.running == 8)
        served.say("42")
        refused = served.post(CHAT, body, GZIP)
        assert (refused.status, refused.headers["retry-after"]) == (503, "1")
    eventually(lambda: served.post(CHAT, body, GZIP).status == 200)


@pytest.mark.parametrize("stream", [False, True])
def test_a_caller_waits_for_a_store_that_is_behind(served, stream):
    with closing(sqlite3.connect(served.project.run_dir / "store.sqlite")) as other:
        other.execute("BEGIN IMMEDIATE")
        connection = begin_request(served, CHAT, question(CHAT, stream=stream))
        eventually(lambda: served.engine.requests and not served.engine.running)
        assert served.post("/v1/messages/count_tokens", question(CHAT)).status == 200
        connection.setblocking(False)
        with suppress(BlockingIOError):
            assert b'"stop"' not in connection.recv(MIB)
    with connection:
        connection.settimeout(60)
        assert b'"stop"' in read_until(connection, b'"stop"')


@pytest.mark.own_processes
def test_a_shells_low_limit_on_open_files_does_not_limit_calls(project, engine):
    def lower():
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

    engine.script = lambda _: Say(delay=600)
    with project.serve("--engine", engine.url, preexec_fn=lower) as served, ExitStack() as waiting:
        for _ in range(80):
            waiting.enter_context(begin_request(served, CHAT, question(CHAT)))
        eventually(lambda: engine.running == 80)
