"""A route to a provider of the agent's own protocol: the request and the reply go as they are, and are recorded."""

import json

import pytest
from aiohttp import web

from lightning_rl.gateway.additions import Insertion
from lightning_rl.gateway.native.anthropic import NativeMessages
from lightning_rl.gateway.native.openai import NativeResponses
from lightning_rl.system.wire import tool_call
from support.command import Project
from support.gateway import CHAT, MESSAGES, RESPONSES, Shared, question
from support.hosted import HostedModel
from support.scripted import ScriptedEngine, refusal

CACHED = {"type": "text", "text": "You are a pilot.", "cache_control": {"type": "ephemeral"}}
SEARCH = [
    {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "tides"}},
    {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []},
]
CLICK = {"type": "computer_call", "id": "cu_1", "call_id": "call_1", "action": {"type": "click", "x": 3}}
THOUGHT = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "opaque"}


class Provider(HostedModel):
    """Answers every route with `reply`: a body, a list of events or an HTTP response, or a function that gives one."""

    def __init__(self):
        super().__init__()
        self.env |= {"ANTHROPIC_BASE_URL": self.url, "ANTHROPIC_API_KEY": "sk-ant-the-providers-secret"}

    async def _route(self, request):
        self.requests.append(body := await request.json())
        self.headers.append(request.headers)
        reply = self.reply(body) if callable(self.reply) else self.reply
        if isinstance(reply, list):
            text = "".join(f"event: {each['type']}\r\ndata: {json.dumps(each)}\r\n\r\n" for each in reply)
            return web.Response(text=text, content_type="text/event-stream")
        return web.json_response(reply) if isinstance(reply, dict) else reply


@pytest.fixture(scope="module")
def provider():
    with Provider() as made:
        yield made


@pytest.fixture(scope="module")
def routed(tmp_path_factory, provider):
    project = Project(tmp_path_factory.mktemp("passed"))
    flags = ["--route", "gpt=openai/gpt-4o", "--route", "claude=anthropic/claude-sonnet-4-5"]
    with ScriptedEngine() as engine, project.serve("--engine", engine.url, *flags, env=provider.env) as served:
        yield Shared(served.url, served.process, project, engine)
    assert "Traceback" not in project.log("gateway")
    project.close()


def message(content, **more):
    usage = {"input_tokens": 5, "cache_read_input_tokens": 100, "output_tokens": 7}
    return {"id": "msg_theirs", "type": "message", "role": "assistant", "content": content, "usage": usage, **more}


def response(id, *output):
    return {"id": id, "status": "completed", "output": list(output), "usage": {"input_tokens": 9, "output_tokens": 4}}


def test_anthropic_gets_its_tools_cache_controls_and_signatures_and_the_agent_gets_its_citations(routed, provider):
    thought = {"type": "thinking", "thinking": "Hm", "signature": "theirs"}
    history = [{"role": "user", "content": "Tides?"}, {"role": "assistant", "content": [thought, *SEARCH]}]
    tools = [{"type": "web_search_20250305", "name": "web_search"}, {"type": "computer_20250124", "name": "computer"}]
    body = question(MESSAGES, model="claude", system=[CACHED], tools=tools)
    body["messages"] = history + body["messages"]
    provider.reply = message(content := [*SEARCH, {"type": "text", "text": "06:40", "citations": [{"url": "u"}]}])
    reply = routed.post(MESSAGES, body, {"anthropic-beta": "computer-use-2025-01-24", "x-api-key": "the agent's"})
    assert provider.requests[-1] == body | {"model": "claude-sonnet-4-5"}
    sent = provider.headers[-1]
    assert (sent["anthropic-beta"], sent["x-api-key"]) == ("computer-use-2025-01-24", "sk-ant-the-providers-secret")
    (call,) = routed.calls(reply)
    assert (reply.json["content"], reply.json["id"]) == (content, call.response_id)
    assert (call.response["content"], call.input_tokens, call.skipped) == ("06:40", 105, "hosted_model") and call.cost

    refused = routed.post(MESSAGES, body | {"model": "the policy"})
    assert (refused.status, refused.json["error"]["code"]) == (400, "unsupported")


def test_an_anthropic_stream_is_relayed_event_by_event_and_one_that_breaks_off_is_an_error(routed, provider):
    use = {"type": "tool_use", "id": "toolu_1", "name": "tide", "input": {}}
    pieces = ({"type": "input_json_delta", "partial_json": text} for text in ('{"port": ', '"Brest"}'))
    provider.reply = events = [
        {"type": "message_start", "message": message([])},
        {"type": "ping"},
        {"type": "content_block_start", "index": 0, "content_block": use},
        *({"type": "content_block_delta", "index": 0, "delta": piece} for piece in pieces),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 20}},
        {"type": "message_stop"},
    ]
    reply = routed.post(MESSAGES, question(MESSAGES, model="claude", stream=True))
    (call,) = routed.calls(reply)
    assert reply.events[1:] == events[1:] and "event: ping" in reply.text
    assert (call.response["tool_calls"], call.output_tokens) == (
        [tool_call("toolu_1", "tide", '{"port": "Brest"}')],
        20,
    )

    provider.reply = events[:4]
    reply = routed.post(MESSAGES, question(MESSAGES, model="claude", stream=True))
    assert (reply.events[-1]["type"], routed.calls(reply)[0].skipped) == ("error", "engine_error")


@pytest.mark.parametrize("stream", [False, True])
def test_responses_keep_their_reasoning_items_computer_use_and_the_providers_ids(routed, provider, stream):
    whole = response(first_id := f"resp_theirs_{stream}", THOUGHT, CLICK)
    provider.reply = [{"type": "response.completed", "response": whole}] if stream else whole
    tools = [{"type": "computer_use_preview"}, {"type": "web_search"}]
    body = question(RESPONSES, model="gpt", tools=tools, include=["reasoning.encrypted_content"], stream=stream)
    reply = routed.post(RESPONSES, body)
    got = reply.events[-1]["response"] if stream else reply.json
    assert (provider.requests[-1], got["id"], got["output"]) == (body | {"model": "gpt-4o"}, first_id, [THOUGHT, CLICK])

    provider.reply = response(f"{first_id}_next", {"type": "message", "role": "assistant", "content": "Done."})
    screen = {"type": "computer_call_output", "call_id": "call_1", "output": {"image_url": "data:,"}}
    body = {"model": "gpt", "previous_response_id": first_id, "input": [screen]}
    first, second = routed.calls(routed.post(RESPONSES, body))
    assert provider.requests[-1] == body | {"model": "gpt-4o"}
    assert (first.response["tool_calls"][0]["function"]["name"], second.response["content"]) == ("computer", "Done.")
    assert routed.post("/v1/rewards", {"response_id": first_id, "value": 1}).status == 200


def test_reading_a_cache_and_writing_it_for_minutes_or_an_hour_each_have_their_price(routed, provider):
    lifetimes = {"ephemeral_5m_input_tokens": 300, "ephemeral_1h_input_tokens": 500}
    provider.reply = said = message([{"type": "text", "text": "06:40"}])
    said["usage"] |= {"cache_creation_input_tokens": 800, "cache_creation": lifetimes}
    for path in (MESSAGES, CHAT):  # passed through, and translated
        provider.reply = said | {"model": "claude-sonnet-4-5", "stop_reason": "end_turn"}
        (call,) = routed.calls(routed.post(path, question(path, model="claude")))
        assert call.cost == pytest.approx((5 * 3 + 100 * 0.3 + 300 * 3.75 + 500 * 6 + 7 * 15) / 1e6)

    provider.reply = response("resp_cached", THOUGHT)
    provider.reply["usage"]["input_tokens_details"] = {"cached_tokens": 8}
    (call,) = routed.calls(routed.post(RESPONSES, question(RESPONSES, model="gpt")))
    assert call.cost == pytest.approx((1 * 2.5 + 8 * 1.25 + 4 * 10) / 1e6)


def test_an_item_that_the_provider_has_lost_fails_only_its_own_request(routed, provider):
    provider.reply = refusal(404, "Item with id 'rs_gone' not found.")
    assert routed.post(RESPONSES, question(RESPONSES, model="gpt")).status == 400
    provider.reply = response("resp_after_the_loss", THOUGHT)
    assert routed.post(RESPONSES, question(RESPONSES, model="gpt")).json["output"] == [THOUGHT]


def test_chat_keeps_its_web_search_and_is_translated_only_if_an_option_is_refused(routed, provider):
    said = {"role": "assistant", "content": "06:40", "annotations": [{"type": "url_citation"}]}
    provider.reply = whole = {"id": "theirs", "choices": [{"index": 0, "message": said, "finish_reason": "stop"}]}
    body = question(CHAT, model="gpt", web_search_options={}, prompt_cache_key="k")
    assert routed.post(CHAT, body).json["choices"] == whole["choices"]
    assert provider.requests[-1] == body | {"model": "gpt-4o"}

    provider.reply = lambda body: refusal(400, "No top_k here.") if "top_k" in body else whole
    assert routed.chat(model="gpt", top_k=3).json["choices"][0]["message"]["content"] == "06:40"


def test_additions_take_each_protocols_own_form():
    turns = [
        {"role": "user", "content": "Sum?"},
        {"role": "assistant", "content": None, "tool_calls": [tool_call("ex1", "add", '{"a": 1}')]},
        {"role": "tool", "tool_call_id": "ex1", "content": "1"},
        {"role": "assistant", "content": "One."},
    ]
    insertion, thinking = Insertion("Be brief.", turns), {"type": "enabled", "budget_tokens": 2000}
    asked = question(MESSAGES, system=[CACHED], thinking=thinking, max_tokens=9000)
    body = NativeMessages().request(asked, insertion, {"temperature": 0, "max_tokens": 100})
    assert body["system"] == [CACHED, {"type": "text", "text": "Be brief."}]
    assert [each["role"] for each in body["messages"]] == ["user", "assistant", "user", "assistant", "user"]
    assert body["messages"][1]["content"] == [{"type": "tool_use", "id": "ex1", "name": "add", "input": {"a": 1}}]
    assert (body["max_tokens"], "temperature" in body, len(asked["messages"])) == (2100, False, 1)

    body = NativeResponses().request(question(RESPONSES), insertion, {})
    kinds = [each.get("type") or each["role"] for each in body["input"]]
    assert kinds == ["user", "function_call", "function_call_output", "assistant", "user"]
    body = NativeResponses().request(question(RESPONSES, previous_response_id="resp_1"), insertion, {})
    assert (body["instructions"], body["input"]) == ("Be brief.", "Hi")
