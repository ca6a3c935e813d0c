"""Spans in, from the real OpenTelemetry SDK, and spans out."""

import contextlib
import json
import os
import re
import secrets
import shutil
import threading
from http.client import HTTPResponse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
from opentelemetry.trace import StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from lightning_rl.gateway.tracing import otlp
from lightning_rl.gateway.tracing.exporter import Exporter
from lightning_rl.records import Span
from support import require
from support.command import eventually, free_port, http
from support.gateway import TOOL, begin_request, episode_of, stored, stored_spans
from support.scripted import Say, prompt_ids
from support.viewer import Viewer

PROTOBUF = {"Content-Type": otlp.PROTOBUF}
TRACED_AGENT = """
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
tracer = provider.get_tracer("agent")
with tracer.start_as_current_span("plan"):
    ask(sys.argv[1])
    with tracer.start_as_current_span("execute_tool sql"):
        pass
    print(ask(sys.argv[1], "42", "Sure?"))
"""


@pytest.fixture
def collector():
    """Takes OTLP over HTTP into `spans`, while `awake` is set."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            server.awake.wait()
            server.sizes.append(len(body))
            server.spans += otlp.decode(body, as_json=False)
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.spans, server.sizes, server.awake = [], [], threading.Event()
        server.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        server.awake.set()
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.awake.set()
        server.shutdown()


def tracer(url, **options):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(f"{url}/v1/traces", **options)))
    return provider.get_tracer("agent")


def tree(spans, parent=None):
    children = sorted((span for span in spans if span.parent_id == parent), key=lambda span: span.name)
    return [(span.name, tree(spans, span.span_id)) for span in children]


@pytest.mark.parametrize("by", ["path", "header", "traceparent"])
def test_an_agents_own_spans_join_its_episode_even_before_its_first_call(served, by):
    name = secrets.token_hex(4)
    headers = {"x-lightning-episode": name} if by == "header" else {}
    own = tracer(served.url + f"/e/{name}" * (by == "path"), headers=dict(headers), compression=Compression.Gzip)
    with own.start_as_current_span("plan"):
        with own.start_as_current_span("execute_tool sql", attributes={"rows": [1, 2], "ok": False}) as tool:
            tool.set_status(StatusCode.ERROR, "no such table")
        TraceContextTextMapPropagator().inject(headers if by == "traceparent" else {})
        reply = served.chat(episode=name if by == "path" else None, headers=headers)

    spans = stored_spans(served.project, episode := stored(served.project, episode_of(reply)))
    assert tree(spans, episode.span_id) == [("plan", [("execute_tool sql", [])])]
    assert (spans[1].attributes, spans[1].error) == ({"rows": [1, 2], "ok": False}, "no such table")


def test_otlp_in_json_and_sent_twice(served):
    span = {
        "traceId": "5B8EFFF798038103D269B633813FC60C",
        "spanId": "EEE19B7EC3C1B174",
        "name": "lookup",
        "kind": 2,
        "startTimeUnixNano": "1544712660000000000",
        "endTimeUnixNano": 1544712661000000000,
        "status": {"code": 2},
        "attributes": [{"key": "rows", "value": {"intValue": "3"}}],
    }
    served.chat(episode="json-spans")
    for _ in range(2):
        reply = served.post("/e/json-spans/v1/traces", {"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]})
        assert (reply.status, reply.json) == (200, {})
    (kept,) = stored_spans(served.project, episode := stored(served.project, "json-spans"))
    assert (kept.span_id, kept.parent_id, kept.ended - kept.started) == ("eee19b7ec3c1b174", episode.span_id, 1)
    assert (kept.attributes, kept.error) == ({"rows": 3}, "")


def test_a_batch_of_more_than_4_mib_is_taken_whole(served):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{served.url}/e/large-batch/v1/traces")))
    for _ in range(6):
        provider.get_tracer("agent").start_span("read", attributes={"text": "A line of text.\n" * 2**16}).end()
    provider.shutdown()
    served.chat(episode="large-batch")
    spans = stored_spans(served.project, stored(served.project, "large-batch"))
    assert [len(span.attributes["text"]) for span in spans] == [2**20] * 6


def test_no_export_is_over_4_mib_and_no_span_is_lost_for_its_size(collector, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | collector.env)
    exporter, ids = Exporter(), {"trace_id": "a" * 32, "parent_id": None, "name": "s", "started": 1, "ended": 2}
    for number, size in enumerate([1, 1, 5, 1, 1, 1], 1):
        exporter.export(Span(**ids, span_id=f"{number:016}", attributes={"text": "é" * size * 2**19, "n": number}))
    eventually(lambda: exporter.close() or len(collector.spans) == 6)
    assert max(collector.sizes) < 4 * 2**20 < sum(collector.sizes)
    assert [span.attributes for span in collector.spans if "text" not in span.attributes] == [
        {"n": 3, "lightning_rl.too_large": ["text"]}
    ]


def test_an_agents_exporters_of_metrics_and_logs_succeed_and_are_told_that_nothing_is_kept(served):
    reader, root = InMemoryMetricReader(), f"{served.url}/e/signals/v1"
    meters = MeterProvider([reader], shutdown_on_exit=False)
    meters.get_meter("agent").create_counter("steps").add(1)
    assert OTLPMetricExporter(f"{root}/metrics").export(reader.get_metrics_data()).name == "SUCCESS"

    points = {"resourceMetrics": [{"scopeMetrics": [{"metrics": [{"gauge": {"dataPoints": [{}, {}]}}, {}]}]}]}
    told = {"errorMessage": otlp.NOT_KEPT}
    assert http(f"{root}/metrics", points).json == {"partialSuccess": {"rejectedDataPoints": "2", **told}}
    records = {"resourceLogs": [{"scopeLogs": [{"logRecords": [{"traceId": "a" * 32}]}]}]}
    assert served.post("/v1/logs", records).json == {"partialSuccess": {"rejectedLogRecords": "1", **told}}
    empty = served.post("/v1/logs", b"", PROTOBUF)
    assert (empty.status, empty.text, empty.headers["Content-Type"]) == (200, "", otlp.PROTOBUF)


@pytest.mark.parametrize("signal", ["traces", "metrics", "logs"])
def test_a_refused_export_gets_a_status_in_its_own_encoding(served, signal):
    reply = served.post(f"/v1/{signal}", b"[")
    assert reply.status == 400 and "not an OTLP" in reply.json["message"]
    with begin_request(served, f"/v1/{signal}", b"\xff", f"Content-Type: {otlp.PROTOBUF}") as connection:
        (reply := HTTPResponse(connection)).begin()
        assert (reply.status, reply.headers["Content-Type"]) == (400, otlp.PROTOBUF)
        assert "not an OTLP" in Status.FromString(reply.read()).message


@pytest.mark.parametrize("content", [False, True])
def test_a_calls_span_has_the_genai_attributes_and_its_text_only_on_request(project, engine, collector, content):
    env = collector.env | {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": str(content)}
    with project.serve("--engine", engine.url, env=env) as served:
        reply = served.chat("A private question", episode="e", temperature=0.5).json
        served.post("/e/e/v1/rewards", {"value": 1} | ({"response_id": reply["id"]} if content else {}))
        served.post("/v1/episodes/e/end", b"")
    assert tree(collector.spans) == [("invoke_agent", [("chat gpt-4o-mini", [])])]
    call, episode = (span.attributes for span in collector.spans)
    assert (call["gen_ai.response.id"], call["gen_ai.request.temperature"]) == (reply["id"], 0.5)
    assert (call["gen_ai.usage.output_tokens"], episode["lightning_rl.reward"]) == (3, 1)
    assert ("A private question" in json.dumps(call)) == content


@pytest.mark.parametrize(
    "setting", ["OTEL_ATTRIBUTE_COUNT_LIMIT=8", "OTEL_TRACES_SAMPLER=always_off", "OTEL_SDK_DISABLED=true"]
)
def test_no_tracing_setting_costs_training_data(project, engine, collector, setting):
    messages = [{"role": ("assistant", "user")[place % 2], "content": f"m{place}"} for place in range(200)]
    tools = [TOOL | {"function": {"name": f"t{place}"}} for place in range(100)]
    with project.serve("--engine", engine.url, env=collector.env | dict([setting.split("=")])) as served:
        served.chat(episode="e", messages=messages, tools=tools)
    (call,) = stored(project, "e").calls
    assert (call.messages, call.tools, call.skipped) == (messages, tools, None)
    assert (call.prompt_ids, call.response_ids) == (prompt_ids(engine.requests[0]), Say().token_ids)
    assert len(collector.spans) == ("LIMIT" in setting)


def test_spans_wait_for_a_stuck_collector_in_a_bounded_queue(collector, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | collector.env | {"OTEL_EXPORTER_OTLP_TIMEOUT": "600"})
    collector.awake.clear()
    exporter = Exporter()
    for number in range(1, 4001):
        exporter.export(Span(trace_id="a" * 32, span_id=f"{number:016}", parent_id=None, name="s", started=1, ended=2))
    collector.awake.set()
    eventually(lambda: exporter.close() or any(span.span_id.endswith("4000") for span in collector.spans))
    assert len(collector.spans) <= 2048 + 512  # the queue, and the batch that was on its way


@pytest.mark.parametrize("endpoint", ["http://127.0.0.1:{port}", "http://[127.0.0.1"])
def test_a_dead_or_misspelt_collector_holds_nothing_up(project, engine, endpoint):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint.format(port=free_port()), "OTEL_BSP_SCHEDULE_DELAY": "1"}
    with project.serve("--engine", engine.url, env=env) as served:
        assert {served.chat(episode="e").status for _ in range(5)} == {200}
    assert [call.skipped for call in stored(project, "e").calls] == [None] * 5


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_each_episode_is_one_tree_in_a_real_viewer(project, engine, protocol):
    require(program := shutil.which("otel-tui"), "otel-tui")
    project.tasks(2)
    with Viewer(program, project.folder) as viewer:
        port = viewer.grpc if protocol == "grpc" else viewer.http
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}", "OTEL_EXPORTER_OTLP_PROTOCOL": protocol}
        flags = ["--engine", engine.url, "--tasks", "tasks.jsonl", "--reward", "exact"]
        project.run("eval", *flags, *project.agent(TRACED_AGENT), env=env)

        def shown(pattern):
            return re.findall(pattern, viewer.screen())

        eventually(lambda: len(shown(r"lightning-rl +[\d.]+m?s ")) == 2)  # one row per trace
        spans = r"││( *└?)[▼ ](invoke_agent|plan|chat|execute_tool) "

        def opens_whole():
            """A busy viewer can miss the key, or open a trace before it has read all of it."""
            viewer.press("\r")
            with contextlib.suppress(AssertionError):
                return eventually(lambda: len(shown(spans)) == 5, 15)
            viewer.press("\x1b")  # back to the list
            viewer.screen()

        eventually(opens_whole)
        depths = sorted((len(indent), name) for indent, name in shown(spans))
    assert depths == [(0, "invoke_agent"), (1, "chat"), (1, "chat"), (1, "plan"), (2, "execute_tool")]
    assert [tree(otlp.decode(json.dumps(line).encode(), True)) for line in project.export("otlp")] == [
        [("invoke_agent", [("chat gpt-4o-mini", []), ("chat gpt-4o-mini", []), ("plan", [("execute_tool sql", [])])])]
    ] * 2
