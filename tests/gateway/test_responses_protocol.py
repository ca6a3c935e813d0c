"""OpenAI's Responses API, through the real SDK."""

from unittest.mock import Mock

import openai
import pydantic
import pytest

from lightning_rl.gateway.protocols.responses import Responses
from support.gateway import NUMBERS, RESPONSES, TOOL, episode_of, question, stored, validated
from support.scripted import Say

FLAT_TOOL = {"type": "function", "name": "multiply", "parameters": NUMBERS}
ARGUMENTS = '{ "b":  7,"a":  6}'
FULL = Say("Let me see. ", [("multiply", ARGUMENTS), ("now", "")], reasoning="Six sevens.")


class Product(pydantic.BaseModel):
    value: int


@pytest.fixture
def client(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused", max_retries=0) as made:
        yield made


def contents(response):
    return [item.model_dump(exclude={"id", "call_id"}) for item in response.output]


@pytest.mark.parametrize("say", [Say("42"), Say(""), FULL, Say(None, [("now", "{}")]), Say(None, reasoning="Hm")])
def test_every_event_has_the_sdks_type_and_they_add_up_to_the_unstreamed_reply(served, say):
    served.say(say)
    whole = validated(RESPONSES, served.post(RESPONSES, question(RESPONSES, tools=[FLAT_TOOL])))
    events = validated(RESPONSES, served.post(RESPONSES, question(RESPONSES, tools=[FLAT_TOOL], stream=True)))

    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    final = events[-1].response
    assert contents(final) == contents(whole) and final.usage == whole.usage
    assert final.output == [event.item for event in events if event.type == "response.output_item.done"]
    for item in final.output:
        pieces = [event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id]
        assert "".join(pieces) == (item.arguments if item.type == "function_call" else item.content[0].text)


def test_an_echoed_reply_is_again_the_one_message_that_the_policy_wrote(served, client):
    served.say(FULL, "42")
    history = [{"role": "user", "content": "6 x 7?"}]
    with client.responses.stream(model="any", input=history, tools=[FLAT_TOOL]) as stream:
        first = stream.get_final_response()
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
    results = [{"type": "function_call_output", "call_id": item.call_id, "output": "42"} for item in first.output[2:]]
    raw = client.responses.with_raw_response.create(model="any", input=[*history, *first.output, *results])

    assert raw.parse().output_text == "42"
    one, two = served.calls(raw)
    assert two.messages[:2] == [*history, one.response]
    assert [message["role"] for message in two.messages[2:]] == ["tool", "tool"]
    assert served.engine.requests[0]["tools"] == [TOOL]


def test_of_many_echoed_replies_only_the_latest_is_read_from_the_store():
    items = [{"id": f"msg_{n:032x}_0", "role": "assistant", "content": "Hm."} for n in range(50)]
    request, find_reply = Responses({"input": items}), Mock()
    request.to_chat(find_reply)
    find_reply.assert_called_once_with(f"resp_{49:032x}")
    assert request.continues is find_reply.return_value


def test_structured_output_by_parse_and_by_stream(served, client):
    served.say('{"value": 42}')
    assert client.responses.parse(model="any", input="6 x 7?", text_format=Product).output_parsed.value == 42
    with client.responses.stream(model="any", input="6 x 7?", text_format=Product) as stream:
        assert stream.get_final_response().output_parsed.value == 42
    for request in served.engine.requests:
        assert request["response_format"]["json_schema"]["schema"]["required"] == ["value"]


def test_options_reach_the_engine_in_chat_form(served):
    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    body = question(
        RESPONSES,
        [{"role": "user", "content": [{"type": "input_text", "text": "Look"}, image]}],
        tools=[FLAT_TOOL],
        tool_choice={"type": "function", "name": "multiply"},
        parallel_tool_calls=False,
        max_output_tokens=7,
        temperature=0.5,
        reasoning={"effort": "low"},
        text={"format": {"type": "json_object"}},
    )
    validated(RESPONSES, served.post(RESPONSES, body))
    (sent,) = served.engine.requests
    assert sent["tool_choice"] == {"type": "function", "function": {"name": "multiply"}}
    assert (sent["max_tokens"], sent["temperature"], sent["reasoning_effort"]) == (7, 0.5, "low")
    assert (sent["parallel_tool_calls"], sent["response_format"]) == (False, {"type": "json_object"})
    assert sent["messages"][0]["content"][1] == {"type": "image_url", "image_url": {"url": image["image_url"]}}


def test_a_reply_cut_short_is_incomplete(served):
    served.say(Say("4", finish="length"))
    whole = validated(RESPONSES, served.post(RESPONSES, question(RESPONSES)))
    last = validated(RESPONSES, served.post(RESPONSES, question(RESPONSES, stream=True)))[-1]
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (last.type, last.response.output_text) == ("response.incomplete", "4")


def test_a_stream_that_breaks_makes_the_sdk_raise(served, client):
    served.say(Say("half a rep", finish="abort"))
    events = validated(RESPONSES, served.post(RESPONSES, question(RESPONSES, stream=True)))
    assert [event.type for event in events[-2:]] == ["error", "response.failed"]
    with pytest.raises(openai.APIError, match="broke off"):
        list(client.responses.create(model="any", input="Hi", stream=True))


def test_previous_response_id_outlives_a_restart_and_passes_on_no_instructions(project, engine):
    opening = [{"role": "system", "content": "Kept."}, {"role": "user", "content": "One"}]
    with project.serve("--engine", engine.url) as served:
        first = served.post(RESPONSES, question(RESPONSES, opening, instructions="Old."))
        second = served.post(RESPONSES, question(RESPONSES, "Two", previous_response_id=first.json["id"]))
    with project.serve("--engine", engine.url) as served:
        body = question(RESPONSES, "Three", previous_response_id=second.json["id"], instructions="New.")
        third = served.post(RESPONSES, body)

    texts = [message["content"] for message in engine.requests[-1]["messages"]]
    assert texts == ["New.", "Kept.", "One", "42", "Two", "42", "Three"]
    assert episode_of(third) == episode_of(first)
    assert [call.skipped for call in stored(project, episode_of(third)).calls] == [None] * 3


def test_item_references_are_looked_up(served):
    served.say(FULL, "42")
    first = served.post(RESPONSES, question(RESPONSES))
    references = [{"type": "item_reference", "id": item["id"]} for item in first.json["output"]]
    second = served.post(RESPONSES, question(RESPONSES, [*references, {"role": "user", "content": "And?"}]))
    one, two = served.calls(second)
    assert two.messages[0] == one.response


@pytest.mark.parametrize(
    ("more", "named"),
    [
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": [FLAT_TOOL], "tool_choice": {"type": "file_search"}}, "file_search"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"previous_response_id": "resp_gone"}, "resp_gone"),
        ({"input": [{"type": "item_reference", "id": "msg_gone"}]}, "msg_gone"),
        ({"input": [{"type": "computer_call_output"}]}, "computer_call_output"),
        ({"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}]}, "input_file"),
        ({"input": [{"type": "function_call_output", "output": "42"}]}, "call_id"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(served, client, more, named):
    with pytest.raises(openai.BadRequestError, match=named):
        client.responses.create(**question(RESPONSES, **more))
    assert not served.engine.requests
