"""Processes that hang, and trouble of the machine's own."""

import asyncio
import os
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as services

from lightning_rl.config import Settings
from lightning_rl.episodes import execution
from lightning_rl.episodes.remote.worker import _settings_here
from lightning_rl.gateway.tracing.exporter import Exporter
from lightning_rl.records import Span
from lightning_rl.system import machine, processes
from support.command import eventually
from support.scripted import Say


@pytest.fixture
def evaluation(project, engine):
    project.tasks(1)
    return ["eval", "--engine", engine.url, "--tasks", "tasks.jsonl", "--reward", "exact", "--json"]


def attempts(project):
    return [(line["status"], line["reward"]) for line in project.export("episodes")]


def test_a_frozen_agent_is_run_again_and_not_blamed(project, evaluation):
    body = """
        import signal
        if not os.path.exists("once"):
            open("once", "w").close()
            os.kill(os.getpid(), signal.SIGSTOP)
        print(ask("q"))
        """
    project.run(*evaluation, *project.agent(body))
    assert attempts(project) == [("outage", None), ("completed", 1)]


@pytest.mark.own_processes
def test_a_frozen_engine_is_replaced_and_a_frozen_gateway_is_named(project, tiny_model):
    with project.serve("--model", tiny_model(), "--engine", "embedded") as served:
        (engine,) = project.processes("lightning_rl.engines.embedded")
        engine.suspend()
        eventually(lambda: served.chat(max_tokens=1).status == 200, 150)
        (gateway,) = project.processes("lightning_rl.gateway")
        gateway.suspend()
        assert served.process.wait(150) == 1
        assert "error: The gateway was frozen" in served.process.log.read_text()


def test_an_engine_that_is_healthy_and_answers_no_call_is_replaced(project, tiny_model):
    project.write(
        "hooks/sitecustomize.py",
        """
        import os, sys, time
        if "lightning_rl.engines.embedded.server" in sys.orig_argv and not os.path.exists("once"):
            open("once", "w").close()
            from lightning_rl.engines.embedded.sampling import Sampler
            Sampler.__getattribute__ = lambda self, name: time.sleep(600)
            Sampler.__init__ = lambda *_: None
        """,
    )
    flags = ["--model", tiny_model(), "--engine", "embedded", "--set=engine_timeout=8"]
    with project.serve(*flags, env={"PYTHONPATH": str(project.folder / "hooks")}) as served:
        eventually(lambda: served.chat(max_tokens=1).status == 200, 150)
        assert "answered nothing for 8 s" in served.process.log.read_text()


def test_the_time_that_an_agent_leaves_a_stream_unread_is_its_own(project, engine, evaluation):
    engine.script = lambda body: Say("x" * 200_000)
    body = """
        import time
        data = json.dumps({"messages": [{"role": "user", "content": "Hi"}], "stream": True, "logprobs": True}).encode()
        headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
        url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
        reply = urllib.request.urlopen(urllib.request.Request(url, data, headers))
        time.sleep(600)
        """
    project.finish(project.start(*evaluation, "--timeout", 3, *project.agent(body)), 1, 120)
    assert attempts(project) == [("timed_out", 0)]


def test_few_open_files_mean_fewer_episodes_at_once(project, evaluation):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

    project.tasks(64)
    result = project.run(*evaluation, "--concurrency", 64, *project.agent(), preexec_fn=limit)
    assert (result.json["completed"], result.json["reward"]) == (64, 1) and "ulimit -n" in result.stderr


def test_a_full_disk_is_an_outage_unless_the_episode_filled_it(tmp_path, monkeypatch):
    assert not machine.is_full(tmp_path, tmp_path)
    disk = SimpleNamespace(f_bavail=0, f_frsize=4096, f_blocks=2048, f_favail=9, f_files=99)
    monkeypatch.setattr(os, "statvfs", lambda _: disk)
    assert machine.is_full(tmp_path, tmp_path)
    (tmp_path / "own").write_bytes(os.urandom(2**21))
    assert not machine.is_full(tmp_path, tmp_path)
    assert machine.is_full(tmp_path, tmp_path, copied_from=tmp_path)


@pytest.mark.parametrize("locked", ["one", "other"])
def test_a_folder_that_cannot_be_read_hides_no_other_from_the_disk_limit(tmp_path, monkeypatch, locked):
    for name in ("one", "other"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "data").write_bytes(os.urandom(2**20))
    scandir = os.scandir

    def refusing(path):  # permissions do not bind root
        if path == str(tmp_path / locked):
            raise PermissionError(path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    assert machine.bytes_in(tmp_path) // 2**20 == 1


def test_a_pause_of_the_machine_is_not_the_agents_time(monkeypatch):
    async def episode():
        ended = asyncio.get_running_loop().create_future()
        asyncio.get_running_loop().call_later(1.5, ended.set_result, None)
        return await execution._ends_in_time([ended], 60, lambda: asyncio.sleep(0, 0.0))

    hours = iter(range(0, 10**6, 3600))
    monkeypatch.setattr(execution, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + next(hours)))
    assert asyncio.run(episode())


def test_large_spans_reach_a_collector_with_grpcs_usual_limit(monkeypatch):
    arrived = []

    class Collector(services.TraceServiceServicer):
        def Export(self, request, context):
            arrived.extend(span for each in request.resource_spans for s in each.scope_spans for span in s.spans)
            return messages.ExportTraceServiceResponse()

    services.add_TraceServiceServicer_to_server(Collector(), server := grpc.server(ThreadPoolExecutor(1)))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    server.start()
    exporter = Exporter()
    for number in range(1, 101):
        ids = {"trace_id": "1" * 32, "span_id": f"{number:016x}", "parent_id": None}
        exporter.export(Span(**ids, name="tool", started=1.0, ended=2.0, attributes={"result": "x" * 100_000}))
    exporter.close()
    eventually(lambda: len(arrived) == 100)
    server.stop(0)


def test_a_worker_keeps_an_interpreter_that_was_not_shipped(tmp_path):
    (python := tmp_path / "ours/.venv/bin/python").parent.mkdir(parents=True)
    python.symlink_to(sys.executable)
    settings = Settings(directory=tmp_path / "ours", command=[str(python), str(tmp_path / "ours/agent.py")])
    work = SimpleNamespace(settings=settings.model_dump(mode="json", include={"directory", "command"}))
    work.score_unfinished, work.more_settings = False, {}
    assert _settings_here(work, tmp_path / "shipped", None).command == [str(python), str(tmp_path / "shipped/agent.py")]


def test_a_containers_limit_is_the_memory_that_there_is(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CONTAINER_MEMORY_LIMITS", [limit := tmp_path / "memory.max"])
    whole = machine.memory_bytes()
    for written, expected in (("max\n", whole), ("1048576\n", 2**20)):
        limit.write_text(written)
        assert machine.memory_bytes() == expected


def test_a_learner_that_is_killed_for_memory_names_the_settings(tmp_path, monkeypatch):
    (tmp_path / "log").touch()
    killed = SimpleNamespace(was_frozen=False, exit=SimpleNamespace(result=lambda: -9))
    monkeypatch.setattr(processes, "kills_for_memory", iter([3, 3, 4]).__next__)
    child = processes.Child("learner", killed, tmp_path / "log")
    assert ["learner.token_budget" in str(child.failure()) for _ in range(2)] == [False, True]
