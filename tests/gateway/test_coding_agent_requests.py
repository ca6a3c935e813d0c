"""The kinds of tool, item and header that coding agents send."""

import json

import pytest

from support.gateway import MESSAGES, NUMBERS, RESPONSES, episode_of, question, stored
from support.scripted import Say

FUNCTION = {"type": "function", "name": "add", "parameters": NUMBERS}
CUSTOM = {"type": "custom", "name": "edit", "format": {"type": "grammar", "syntax": "lark", "definition": "start: A"}}
GROUP = {"type": "namespace", "name": "group", "tools": [FUNCTION, CUSTOM]}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
USER = {"role": "user", "content": "Hi"}


def offered(served):
    return [tool["function"]["name"] for tool in served.engine.requests[-1]["tools"]]


@pytest.mark.parametrize("stream", [False, True])
def test_each_kind_of_tool_is_called_in_its_own_form_and_comes_back_as_the_policy_wrote_it(served, stream):
    calls = [("group__add", '{"a": 1}'), ("group__edit", '{"input": "é\\n"}'), ("tool_search", '{"query": "x"}')]
    served.say(Say(None, calls))
    given = [{"type": "additional_tools", "role": "developer", "tools": [GROUP]}, USER]
    body = {"input": given, "tools": [SEARCH, {"type": "web_search"}], "stream": stream}
    reply = served.post(RESPONSES, body)
    items = [e["item"] for e in reply.events if e["type"].endswith("item.done")] if stream else reply.json["output"]
    assert offered(served) == ["tool_search", "group__add", "group__edit"]
    assert "start: A" in json.dumps(served.engine.requests[-1]["tools"])
    assert [{k: v for k, v in item.items() if k not in ("id", "call_id", "status")} for item in items] == [
        {"type": "function_call", "namespace": "group", "name": "add", "arguments": '{"a": 1}'},
        {"type": "custom_tool_call", "namespace": "group", "name": "edit", "input": "é\n"},
        {"type": "tool_search_call", "execution": "client", "arguments": {"query": "x"}},
    ]

    shell = "Chunk ID: 5f2a\nWall time: 0.0123 seconds\nProcess exited with code 0"
    results = [
        {"type": "function_call_output", "output": shell},
        {"type": "custom_tool_call_output", "output": [{"type": "input_text", "text": "edited"}]},
        {"type": "tool_search_output", "execution": "client", "tools": [GROUP | {"name": "late", "tools": [FUNCTION]}]},
    ]
    results = [result | {"call_id": item["call_id"]} for result, item in zip(results, items, strict=True)]
    note = {"type": "agent_message", "author": "/root", "content": [{"type": "encrypted_content", "encrypted_content": "Go"}]}  # fmt: skip  # noqa: E501
    served.post(RESPONSES, body | {"input": [*given, *items, *results, note]})
    first, second = stored(served.project, episode_of(reply)).calls
    assert second.messages[1]["tool_calls"] == first.response["tool_calls"]
    said = ["Process exited with code 0", "edited", "You can now call: late__add", "From /root:\nGo"]
    assert [message["content"] for message in second.messages[2:]] == said
    assert offered(served)[-1] == "late__add" and first.sampling["tools_left_out"] == ["web_search"]


def test_claude_codes_search_for_tools_and_empty_system_message(served):
    found = {"type": "tool_result", "tool_use_id": "t", "content": [{"type": "tool_reference", "tool_name": "Later"}]}
    messages = [
        USER,
        {"role": "system", "content": []},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "ToolSearch", "input": {}}]},
        {"role": "user", "content": [found]},
    ]
    tools = [{"name": "Later", "input_schema": NUMBERS, "defer_loading": True}, {"type": "web_search_20250305"}]
    assert served.post(MESSAGES, question(MESSAGES, messages=messages, tools=tools)).status == 200
    sent = served.engine.requests[-1]["messages"]
    assert [message["role"] for message in sent] == ["user", "assistant", "tool"] and "Later" in sent[-1]["content"]
    assert offered(served) == ["Later"]


def codex(kind, **more):
    return {"session-id": "codex-run", "x-codex-turn-metadata": json.dumps({"request_kind": kind}), **more}


def claude(kind):
    return {"x-claude-code-session-id": "claude-run", "x-claude-code-request-class": kind}


@pytest.mark.parametrize(
    ("name", "main", "subagent", "summary"),
    [
        ("codex", codex("turn"), codex("turn", **{"x-openai-subagent": "a"}), codex("compaction")),
        ("claude-code", claude("main"), claude("subagent"), claude("compaction")),
        (
            "opencode",
            {"x-opencode-session-id": "open-run"},
            {"x-opencode-session-id": "child", "x-parent-session-id": "open-run"},
            {"x-opencode-session-id": "open-run"},
        ),
    ],
)
def test_a_session_is_one_episode_whose_side_calls_are_not_trained(served, name, main, subagent, summary):
    tools = [{"type": "function", "function": {"name": "add"}}]
    replies = [served.chat("a", headers=main, tools=tools), served.chat("b", headers=subagent, tools=tools)]
    (episode,) = {episode_of(each) for each in [*replies, served.chat("c", headers=summary)]}
    calls = [(call.agent, call.skipped) for call in stored(served.project, episode).calls]
    assert calls == [(name, None), (f"{name}-subagent", None), (f"{name}-summary", "side_call")]


def test_a_request_that_cannot_be_served_is_recorded(served):
    assert (
        served.post(RESPONSES, {"input": [{"type": "novelty"}]}, {"x-claude-code-session-id": "refused-run"}).status
        == 400
    )
    (call,) = stored(served.project, "refused-run").calls
    assert call.skipped == "refused_by_engine" and "novelty" in call.error


def test_episodes_that_begin_with_a_refusal_are_no_group(served):
    for name in ("one", "other"):
        assert served.post(f"/e/{name}{RESPONSES}", {"input": [{"type": "novelty"}]}).status == 400
    assert stored(served.project, "one").group_id != stored(served.project, "other").group_id


def test_another_clients_session_header_joins_no_conversations(served):
    assert len({episode_of(served.chat(text, headers={"x-session-id": "u", "session-id": "u"})) for text in "ab"}) == 2
