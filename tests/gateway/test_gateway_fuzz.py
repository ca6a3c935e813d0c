"""Valid requests and replies, damaged at random: never a 500, a hang or a traceback.

FUZZ_EXAMPLES raises the number of examples per test.
"""

import copy
import json
import os
import re
from pathlib import Path

import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from lightning_rl.gateway.tracing import otlp
from lightning_rl.records import Span
from support.command import http
from support.gateway import CHAT, MESSAGES, PATHS, RESPONSES, TOOL, begin_request, question, read_until, validated

fuzz = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 100)))

WORDS = [
    *("", "text", "function", "assistant", "tool", "system", "message", "reasoning", "function_call", "tool_use"),
    *("tool_result", "thinking", "image", "item_reference", "json_schema", "stop", "abort", "{", "\ud800", "\0"),
]
KEYS = [
    *("type", "role", "content", "text", "id", "name", "index", "stream", "n", "seed", "stop", "tools", "tool_calls"),
    *("function", "arguments", "source", "format", "previous_response_id", "logit_bias", "top_k", "error", "refusal"),
]
NUMBERS = [0, 1, -1, 2**31, 2**63, 2**64, 10**400, 0.5, 1e308, float("nan"), float("-inf")]
junk = st.recursive(
    st.sampled_from([None, True, False, *NUMBERS, *WORDS]) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=2),
    max_leaves=3,
)


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            if key not in ("parameters", "input_schema", "schema"):  # passed on unread
                yield from places(value[key])


@st.composite
def damaged(draw, originals):
    value = copy.deepcopy(draw(st.sampled_from(originals)))
    for _ in range(draw(st.integers(1, 3))):
        if found := list(places(value)):
            parent, key = found[draw(st.integers(0, len(found) - 1))]
            match draw(st.sampled_from(["replace", "delete", "add"])):
                case "replace":
                    parent[key] = draw(junk)
                case "add" if isinstance(parent, dict):
                    parent[draw(st.sampled_from(KEYS))] = draw(junk)
                case "add":
                    parent.append(copy.deepcopy(parent[key]))
                case "delete":
                    del parent[key]
    return value


@st.composite
def damaged_bytes(draw, original):
    start = draw(st.integers(0, len(original)))
    return original[:start] + draw(st.binary(max_size=3)) + original[start + draw(st.integers(0, 3)) :]


def requests_of(path):
    lines = Path(__file__).with_name("recorded_requests.jsonl").read_bytes().splitlines()
    recorded = [call["body"] for line in lines for call in json.loads(line)["calls"][1:] if call["path"] == path]
    form = {"type": "json_schema", "name": "n", "schema": {}}
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}
    thought = {"type": "reasoning", "id": f"rs_{'0' * 32}_0", "summary": [{"type": "summary_text", "text": "Hm"}]}
    thinking = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}]}
    options = {
        CHAT: {"response_format": form, "n": 2, "seed": 1, "stream_options": {"include_usage": True}},
        RESPONSES: {"text": {"format": form}, "reasoning": {"effort": "low"}, "input": [thought], "instructions": "Go"},
        MESSAGES: {
            "output_config": {"format": form},
            "thinking": {"type": "adaptive"},
            "tool_choice": {"type": "any"},
            "messages": [thinking, {"role": "user", "content": [image]}],
        },
    }
    return [question(path, stream=True, **options[path]), *recorded]


@pytest.mark.parametrize("route", [*PATHS, f"{MESSAGES}/count_tokens"])
def test_damaged_requests(served, route):
    @fuzz
    @given(damaged(requests_of(route.removesuffix("/count_tokens"))))
    def check(body):
        reply = served.post(route, body)
        assert reply.status == 200 or (reply.status == 400 and reply.json["error"]["message"]), reply.text
        served.engine.requests.clear()

    check()


def test_damaged_headers_and_paths(served):
    names = ["x-lightning-episode", "x-lightning-task", "x-lightning-agent", "traceparent", "baggage", "Origin"]
    names += ["Authorization", "Content-Type", "Content-Encoding", "Host"]
    starts = st.sampled_from(["", "%ff%00", "gen_ai.agent.name=", "Bearer lrl-episode-", "http://[", "00-" + "a" * 32])
    text = st.builds(
        str.__add__, starts, st.text(st.characters(codec="latin-1", exclude_characters="\r\n"), max_size=4)
    )
    routes = [f"/e/{{}}{CHAT}", "/e/{}/v1/traces", "/e/{}/v1/rewards", "/v1/episodes/{}/end", "/control/{}", CHAT]

    @fuzz
    @given(st.sampled_from(routes), text, st.sampled_from(names), text)
    def check(route, episode, name, value):
        body = {"value": 1} if "rewards" in route else question(CHAT)
        with begin_request(served, route.format(episode), body, f"{name}: {value}") as connection:
            assert re.match(rb"HTTP/1.[01] (200|4\d\d) ", read_until(connection, b"\r\n"))

    check()


def sampled(token):
    return {"token_ids": [token], "logprobs": {"content": [{"token": "t", "logprob": -1.0, "top_logprobs": []}]}}


CALL = {"index": 0, "id": "c", "type": "function", "function": {"name": "multiply", "arguments": "{}"}}
MESSAGE = {"role": "assistant", "reasoning": "Hm", "content": "42", "tool_calls": [CALL]}
HEAD = {"prompt_token_ids": [1, 2]}
USAGE = {"usage": {"prompt_tokens": 2, "completion_tokens": 1}}
WHOLE = HEAD | USAGE | {"choices": [{"index": 0, "message": MESSAGE, "finish_reason": "stop", **sampled(3)}]}
CHUNKS = [
    HEAD | {"choices": [{"index": 0, "delta": MESSAGE, **sampled(3)}]},
    {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop", "stop_reason": "END"}]},
    USAGE | {"choices": []},
]


def as_stream(chunks):
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode()


@pytest.mark.parametrize("stream", [False, True])
def test_damaged_replies_of_the_engine(served, stream):
    original, encode = (CHUNKS, as_stream) if stream else (WHOLE, lambda value: json.dumps(value).encode())

    @fuzz
    @given(st.sampled_from(PATHS), damaged([original]).map(encode) | damaged_bytes(encode(original)))
    def check(path, payload):
        served.say(web.Response(body=payload, content_type="text/event-stream" if stream else "application/json"))
        reply = served.post(path, question(path, stream=stream, **{"tools": [TOOL]} if path == CHAT else {}))
        assert reply.status in (200, 503), reply.text
        if reply.status == 200 and not (path != RESPONSES and stream and "error" in reply.events[-1]):
            validated(path, reply)
        for call in served.calls(reply):
            assert call.skipped or (call.prompt_ids and len(call.response_ids) == len(call.logprobs) > 0)

    check()


ATTRIBUTES = {"gen_ai.tool.name": "multiply", "n": 1, "x": 0.5, "ok": True, "list": ["a"]}
SPAN = Span(trace_id="a" * 32, span_id="b" * 16, parent_id="c" * 16, name="n", started=1, ended=2, error="no")
SPAN.attributes = ATTRIBUTES


def protobuf():
    request = ExportTraceServiceRequest()
    span = request.resource_spans.add().scope_spans.add().spans.add(trace_id=b"a" * 16, span_id=b"b" * 8, name="n")
    span.start_time_unix_nano, span.status.code = 2**64 - 1, 2
    span.attributes.add(key="map").value.kvlist_value.values.add(key="x").value.double_value = float("inf")
    span.attributes.add(key="list").value.array_value.values.add().bytes_value = b"\xff"
    return request.SerializeToString()


@pytest.mark.parametrize("kind", ["application/json", "application/x-protobuf"])
def test_damaged_otlp(served, kind):
    @fuzz
    @given(damaged([otlp.encode([SPAN])]) if "json" in kind else damaged_bytes(protobuf()))
    def check(body):
        assert http(f"{served.url}/e/fuzzed/v1/traces", body, {"Content-Type": kind}).status in (200, 400)

    served.chat(episode="fuzzed")
    check()
