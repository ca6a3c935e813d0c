"""Anthropic's Messages API, through the real SDK."""

import anthropic
import pydantic
import pytest

from support.gateway import MESSAGES, NUMBERS, TOOL, question, validated
from support.scripted import Say, ScriptedEngine, prompt_ids, too_long

MULTIPLY = {"name": "multiply", "input_schema": NUMBERS}
THINKING = {"type": "adaptive"}
FULL = Say("Let me see. ", [("multiply", '{"a": 6, "b": 7}'), ("now", "")], reasoning="Six sevens.")


class Product(pydantic.BaseModel):
    value: int


@pytest.fixture
def client(served):
    with anthropic.Anthropic(base_url=served.url, api_key="unused", max_retries=0) as made:
        yield made


def contents(message):
    shown = {"type", "text", "thinking", "signature", "name", "input"}
    return [block.model_dump(include=shown) for block in message.content]


@pytest.mark.parametrize("say", [Say("42"), Say(""), FULL, Say(None, [("multiply", '{"a": 6,, ')])])
def test_every_event_has_the_sdks_type_and_they_add_up_to_the_unstreamed_reply(served, client, say):
    served.say(say)
    body = question(MESSAGES, tools=[MULTIPLY], thinking=THINKING)
    whole = validated(MESSAGES, served.post(MESSAGES, body))
    reply = served.post(MESSAGES, body | {"stream": True})
    events = validated(MESSAGES, reply)
    with client.messages.stream(**body) as stream:
        final = stream.get_final_message()

    assert contents(final) == contents(whole) and whole.content
    assert (final.stop_reason, final.usage) == (whole.stop_reason, whole.usage)
    assert whole.stop_reason == ("tool_use" if say.calls else "end_turn")
    edges = [(event.type, event.index) for event in events if event.type.endswith(("block_start", "block_stop"))]
    assert edges == [(f"content_block_{edge}", i) for i in range(len(whole.content)) for edge in ("start", "stop")]
    assert [line[7:] for line in reply.text.split("\n") if line.startswith("event: ")] == [e.type for e in events]


def test_an_echoed_reply_is_again_the_one_message_that_the_policy_wrote(served, client):
    served.say(FULL, "42")
    body = question(MESSAGES, tools=[MULTIPLY], thinking=THINKING, system=[{"type": "text", "text": "Be brief."}])
    first = client.messages.create(**body)
    results = [{"type": "tool_result", "tool_use_id": block.id, "content": "42"} for block in first.content[2:]]
    body["messages"] += [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [*results, {"type": "text", "text": "Go on."}]},
    ]
    one, two = served.calls(client.messages.with_raw_response.create(**body))
    assert [message["role"] for message in two.messages] == ["system", "user", "assistant", "tool", "tool", "user"]
    assert two.messages[2] == one.response
    assert served.engine.requests[0]["tools"] == [TOOL]


def test_reasoning_is_shown_only_to_an_agent_that_asked_and_always_recorded(served):
    served.say(Say("42", reasoning="Six sevens."))
    reply = served.post(MESSAGES, question(MESSAGES))
    assert reply.json["content"] == [{"type": "text", "text": "42"}]
    assert served.calls(reply)[0].response["reasoning"] == "Six sevens."
    assert "Six" not in served.post(MESSAGES, question(MESSAGES, stream=True, thinking={"type": "disabled"})).text
    assert served.engine.requests[-1]["chat_template_kwargs"] == {"enable_thinking": False}


def test_structured_output_by_parse_and_by_stream(served, client):
    served.say('{"value": 42}')
    assert client.messages.parse(**question(MESSAGES), output_format=Product).parsed_output.value == 42
    with client.messages.stream(**question(MESSAGES), output_format=Product) as stream:
        assert stream.get_final_message().parsed_output.value == 42
    for request in served.engine.requests:
        assert request["response_format"]["json_schema"]["schema"]["required"] == ["value"]


@pytest.mark.parametrize(
    ("choice", "sent"),
    [
        ({"type": "any", "disable_parallel_tool_use": True}, {"tool_choice": "required", "parallel_tool_calls": False}),
        ({"type": "tool", "name": "multiply"}, {"tool_choice": {"type": "function", "function": {"name": "multiply"}}}),
    ],
)
def test_tool_choice(served, choice, sent):
    served.post(MESSAGES, question(MESSAGES, tools=[MULTIPLY], tool_choice=choice))
    assert sent.items() <= served.engine.requests[0].items()


def test_stop_reasons(served, client):
    served.say(Say("4", finish="length"), Say("4", edit=lambda reply: reply["choices"][0].update(stop_reason="END")))
    assert client.messages.create(**question(MESSAGES)).stop_reason == "max_tokens"
    stopped = client.messages.create(**question(MESSAGES, stop_sequences=["END"]))
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "END")
    assert served.engine.requests[1]["stop"] == ["END"]


def test_errors_have_anthropics_shape(served, client):
    served.say(too_long(), Say("half a rep", finish="abort"))
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as refused:
        client.messages.create(**question(MESSAGES))
    anthropic.types.ErrorResponse.model_validate(refused.value.body)
    with pytest.raises(anthropic.APIStatusError, match="broke off"):
        list(client.messages.create(**question(MESSAGES, stream=True)))


def test_count_tokens_asks_the_engine_and_samples_nothing(served, client):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    counted = client.messages.count_tokens(model="any", messages=messages)
    assert counted.input_tokens == len(prompt_ids({"messages": messages}))
    assert not served.engine.requests


def test_count_tokens_is_a_marked_estimate_when_the_engine_cannot_count(project):
    class Bare(ScriptedEngine):
        async def _route(self, request):
            return await super()._route(request.clone(rel_url=request.path.replace("/tokenize", "/missing")))

    with Bare() as engine, project.serve("--engine", engine.url) as served:
        reply = served.post(f"{MESSAGES}/count_tokens", question(MESSAGES, "word " * 600))
    assert "/missing" in engine.paths
    assert reply.headers["x-lightning-estimate"] == "true" and 600 < reply.json["input_tokens"] < 1200


@pytest.mark.parametrize(
    ("more", "named"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"container": "c1"}, "container"),
        ({"messages": [{"role": "user", "content": [{"type": "document", "source": {"type": "url"}}]}]}, "document"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(served, client, more, named):
    with pytest.raises(anthropic.BadRequestError, match=named):
        client.messages.create(**question(MESSAGES, **more))
    assert not served.engine.requests
