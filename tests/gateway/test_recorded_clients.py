"""Replays what real frameworks sent: a question, then the result of the tool `multiply`."""

import json
from itertools import pairwise
from pathlib import Path

import pytest

from support.gateway import validated
from support.scripted import Say, prompt_ids

RECORDED = [json.loads(line) for line in Path(__file__).with_name("recorded_requests.jsonl").read_bytes().splitlines()]


@pytest.mark.parametrize("recording", RECORDED, ids=lambda recording: recording["client"])
def test_each_recorded_request_gives_one_exact_transition(served, recording):
    served.say(Say("Let me compute. \n", [("multiply", '{"a": 6, "b": 7}')]), "42")
    previous = None
    for call in recording["calls"]:
        body = call["body"] | ({"previous_response_id": previous} if "previous_response_id" in call["body"] else {})
        reply = served.post(f"/e/{recording['client']}{call['path']}", body)
        previous = getattr(validated(call["path"], reply), "id", None)

    calls = served.calls(reply)
    assert [call.skipped for call in calls] == [None] * len(recording["calls"])
    assert [call.prompt_ids for call in calls] == list(map(prompt_ids, served.engine.requests))
    for messages in (request["messages"] for request in served.engine.requests):
        assert {message["role"] for message in messages} <= {"system", "user", "assistant", "tool"}
        for before, message in pairwise(messages):
            assert message["role"] != "tool" or before["tool_calls"]
