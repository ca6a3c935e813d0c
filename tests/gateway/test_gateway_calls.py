"""Chat completions through `serve`: what the agent gets, and what is recorded."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from aiohttp import web

from lightning_rl.system.wire import Assembler
from support.command import eventually, http
from support.gateway import CHAT, PATHS, TOOL, begin_request, episode_of, question, read_until, stored, validated
from support.scripted import Say, logprobs, prompt_ids, refusal, too_long
from support.vision import picture, saying

SCHEMA = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "object"}}}
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def without_ids(message):
    return message | {"tool_calls": [call["function"] for call in message.get("tool_calls", [])]}


def message_of(reply):
    """What the agent has once the reply is over."""
    if not reply.events:
        return reply.json["choices"][0]["message"]
    assembler = Assembler()
    for chunk in reply.events:
        assembler.add(chunk)
    return assembler.completion()["choices"][0]["message"]


def in_choices(change):
    return lambda reply: [change(choice) for choice in reply["choices"]]


@pytest.mark.parametrize(
    ("say", "more"),
    [
        (Say("forty-two \u00d7"), {}),
        (Say(None, [("multiply", '{ "b": 7,"a":  6}')]), {"tools": [TOOL]}),
        (Say('{"value": 42}'), {"response_format": SCHEMA}),
        (Say(None, reasoning="Let me th", finish="length"), {}),
    ],
)
def test_one_exact_transition_streamed_or_not(served, say, more):
    served.say(say)
    replies = [served.chat(stream=stream, **more) for stream in (False, True)]
    (whole,), (streamed,) = map(served.calls, replies)
    for call, reply, request in zip((whole, streamed), replies, served.engine.requests, strict=True):
        validated(CHAT, reply)
        assert (call.prompt_ids, call.response_ids) == (prompt_ids(request), say.token_ids)
        assert (call.logprobs, call.skipped) == (logprobs(say.token_ids), None)
        assert call.response == message_of(reply)
        assert call.constrained == ("response_format" in more)
        assert "token_ids" not in reply.text
    assert without_ids(whole.response) == without_ids(streamed.response)


def test_token_ids_and_logprobs_reach_an_agent_that_asks(served):
    (choice,) = served.chat(return_token_ids=True, logprobs=True).json["choices"]
    assert choice["token_ids"] == Say().token_ids
    assert [entry["logprob"] for entry in choice["logprobs"]["content"]] == logprobs(Say().token_ids)


@both_ways
@pytest.mark.parametrize(
    "edit", [lambda reply: reply.pop("prompt_token_ids", None), in_choices(lambda c: c.pop("token_ids", None))]
)
def test_serve_goes_on_without_token_ids(served, stream, edit):
    served.say(Say(edit=edit))
    reply = served.chat(stream=stream)
    assert message_of(reply)["content"] == "42"
    assert [call.skipped for call in served.calls(reply)] == ["no_token_ids"]


def test_fewer_streamed_ids_than_usage(served):
    served.say(Say(edit=in_choices(lambda choice: choice["delta"].get("content") and choice.pop("token_ids"))))
    assert [call.skipped for call in served.calls(served.chat(stream=True))] == ["incomplete_token_ids"]


@both_ways
@pytest.mark.parametrize("value", [None, float("nan"), float("-inf"), -9999.0])
def test_a_logprob_that_is_no_number(served, stream, value):
    served.say(Say(edit=in_choices(lambda c: "logprobs" in c and c["logprobs"]["content"][0].update(logprob=value))))
    reply = served.chat(stream=stream, logprobs=True)
    assert message_of(reply)["content"] == "42"
    assert "NaN" not in reply.text and "Infinity" not in reply.text
    assert [(call.skipped, call.logprobs) for call in served.calls(reply)] == [("bad_logprobs", [])]


def test_cut_off_arguments_in_the_history(served):
    served.say(Say(None, [("multiply", '{"a": 6, "b')]), "sorry")
    broken = message_of(served.chat("row 9", tools=[TOOL]))
    result = {"role": "tool", "tool_call_id": broken["tool_calls"][0]["id"], "content": "bad JSON"}
    reply = served.chat(messages=[{"role": "user", "content": "row 9"}, broken, result], tools=[TOOL])

    assert broken["tool_calls"][0]["function"]["arguments"] == '{"a": 6, "b'
    assert [call.skipped for call in served.calls(reply)] == [None, None]
    sent = served.engine.requests[1]["messages"][1]["tool_calls"][0]["function"]["arguments"]
    assert json.loads(sent) == {"invalid_json": '{"a": 6, "b'}


@both_ways
def test_no_empty_tool_calls(served, stream):
    served.say(Say(edit=in_choices(lambda choice: choice.get("delta", {}).update(tool_calls=[]))))
    reply = served.chat(stream=stream, tools=[TOOL])
    assert reply.status == 200 and "tool_calls" not in reply.text


@pytest.mark.parametrize("engine_gives_ids", [True, False])
def test_streamed_tool_calls_add_up(served, engine_gives_ids):
    drop = in_choices(lambda c: [call.pop("id", None) for call in (c.get("delta") or {}).get("tool_calls", [])])
    served.say(Say("First this.", [("now", ""), ("multiply", '{"a": 6}')], edit=None if engine_gives_ids else drop))
    with (
        openai.OpenAI(base_url=f"{served.url}/e/row11-{engine_gives_ids}/v1", api_key="unused") as client,
        client.chat.completions.stream(**question(CHAT, tools=[TOOL])) as stream,
    ):
        streamed = stream.get_final_completion().choices[0].message
    whole = message_of(served.chat(tools=[TOOL]))

    assert streamed.content == whole["content"]
    functions = [call.function.model_dump(include={"name", "arguments"}) for call in streamed.tool_calls]
    assert functions == [call["function"] for call in whole["tool_calls"]] and functions[0]["arguments"] == "{}"
    (recorded,) = stored(served.project, f"row11-{engine_gives_ids}").calls
    ids = [call["id"] for call in recorded.response["tool_calls"]]
    assert [(call.index, call.id) for call in streamed.tool_calls] == list(enumerate(ids)) and len(set(ids)) == 2


@both_ways
def test_a_prompt_over_the_limit(served, stream):
    served.say("42", too_long())
    with openai.OpenAI(base_url=f"{served.url}/e/row12-{stream}/v1", api_key="unused") as client:
        client.chat.completions.create(**question(CHAT))
        with pytest.raises(openai.BadRequestError) as refused:
            client.chat.completions.create(**question(CHAT, stream=stream))
    assert refused.value.code == "context_length_exceeded" and len(served.engine.requests) == 2
    kept, lost = served.calls(refused.value.response)
    assert (kept.skipped, lost.skipped, lost.prompt_ids) == (None, "context_length_exceeded", [])


@pytest.mark.parametrize(
    ("asked", "limit"),
    [
        ({"max_tokens": 7}, 7),
        ({"max_completion_tokens": 8}, 8),
        ({"max_tokens": 9, "max_completion_tokens": 5}, 5),
        ({"max_completion_tokens": 9000}, 500),
        ({}, 500),
    ],
)
def test_the_lowest_token_limit_holds(served, asked, limit):
    served.chat(**asked)
    assert served.engine.requests[0]["max_tokens"] == limit
    assert "max_completion_tokens" not in served.engine.requests[0]


@both_ways
def test_a_client_that_hangs_up_and_retries(served, stream):
    served.say(Say("slow", pause=600) if stream else Say("slow", delay=600), "42")
    name = f"row17-{stream}"
    with begin_request(served, f"/e/{name}{CHAT}", question(CHAT, stream=stream)):
        eventually(lambda: served.engine.running)
    eventually(lambda: served.engine.cancelled and stored(served.project, name))
    calls = served.calls(served.chat(episode=name, stream=stream))
    assert [call.skipped for call in calls] == ["client_hung_up", None]


@both_ways
def test_every_choice_and_both_calls_are_recorded(served, stream):
    served.say(["a", "bb", "ccc"])
    replies = [served.chat(episode=f"row18-{stream}", n=3, stream=stream) for _ in range(2)]
    calls = served.calls(replies[0])
    assert [(call.index, call.choice, call.skipped) for call in calls] == [(i, i % 3, None) for i in range(6)]
    assert [call.response_ids for call in calls] == [Say(text).token_ids for text in ("a", "bb", "ccc")] * 2


@pytest.mark.parametrize(
    ("part", "skipped"),
    [
        ({"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}, None),
        ({"type": "image_url", "image_url": {"url": "http://127.0.0.1/screen.png"}}, "image_by_url"),
        ({"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}, "not_text"),
    ],
)
def test_any_part_is_passed_on_and_only_an_image_with_its_data_is_trainable(served, part, skipped):
    content = [{"type": "text", "text": "Look"}, part]
    (call,) = served.calls(served.chat(content))
    assert served.engine.requests[0]["messages"][0]["content"] == call.messages[0]["content"] == content
    assert call.skipped == skipped


def test_conversations_that_differ_only_in_their_screenshots_stay_apart(served):
    def episode_of(*messages):
        return served.post("/v1/chat/completions", {"messages": messages}).headers["x-lightning-episode"]

    openings = [saying("Where is the button?", picture(seed)) for seed in (1, 2)]
    episodes = list(map(episode_of, openings))
    later = [episode_of(each, {"role": "assistant", "content": "42"}, saying("Sure?")) for each in openings]
    assert later == episodes and len(set(episodes)) == 2


def test_calls_at_once_and_one_after_connections_were_closed(served):
    everyone = asyncio.Barrier(128)

    async def together(_):
        await asyncio.wait_for(everyone.wait(), 60)
        return "42"

    served.engine.script = together
    with ThreadPoolExecutor(128) as pool:
        replies = list(pool.map(served.chat, map(str, range(128))))
    assert {reply.status for reply in replies} == {200} and len(set(map(episode_of, replies))) == 128
    served.say("42")
    served.engine.drop_connections()
    assert [call.skipped for call in served.calls(served.chat())] == [None]


@both_ways
def test_an_aborted_reply_is_an_error_and_never_trained(served, stream):
    served.say(Say("half a rep", finish="abort"))
    reply = served.chat(stream=stream)
    if stream:
        assert reply.events[-1]["error"]["code"] == "engine_unavailable" and "[DONE]" not in reply.text
    else:
        assert (reply.status, reply.headers["retry-after"]) == (503, "1")
    assert [(call.skipped, call.response_ids) for call in served.calls(reply)] == [("engine_error", [])]


@pytest.mark.parametrize("path", PATHS)
def test_the_first_token_arrives_before_the_engine_finishes(served, path):
    say = Say("abcdef")
    say.edit = lambda chunk: "abc" in str(chunk) and setattr(say, "pause", 600)
    served.say(say)
    with begin_request(served, path, question(path, stream=True)) as connection:
        read_until(connection, b'"abc"')
        assert served.engine.running == 1
    eventually(lambda: served.engine.cancelled)


@pytest.mark.parametrize(
    ("answer", "status", "reason"),
    [
        (lambda: refusal(400, "No such grammar."), 400, "refused_by_engine"),
        (lambda: refusal(500, "Out of memory."), 503, "engine_error"),
        (lambda: web.Response(text="<html>Proxy</html>"), 503, "engine_error"),
        (lambda: web.json_response({"choices": [{"message": {}, "finish_reason": "stop"}]}), 503, "engine_error"),
    ],
)
def test_a_stream_that_fails_before_any_content_is_a_plain_error(served, answer, status, reason):
    served.say(answer())
    reply = served.chat(stream=True)
    assert reply.status == status and reply.json["error"]["message"]
    assert [call.skipped for call in served.calls(reply)] == [reason]


@both_ways
def test_a_reasoning_effort_that_vllm_refuses_for_gpt_oss_becomes_the_nearest(served, stream):
    served.say(refusal(400, "Harmony does not support reasoning_effort='none'"), Say("Six."))
    reply = served.chat(stream=stream, reasoning_effort="none")
    assert message_of(reply)["content"] == "Six." and len(served.calls(reply)) == 1
    assert [body["reasoning_effort"] for body in served.engine.requests[-2:]] == ["none", "low"]


def test_models_health_and_a_wrong_base_url(served):
    assert [model["id"] for model in http(f"{served.url}/v1/models").json["data"]] == ["scripted"]
    assert http(f"{served.url}/health").status == 200
    lost = served.post("/chat/completions", question(CHAT))
    assert lost.status == 404 and "/v1" in lost.json["error"]["message"]
