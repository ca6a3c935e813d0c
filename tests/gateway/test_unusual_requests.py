"""Prefills, Claude Code's billing line, and arguments that a model wrote as a string."""

import json

import pytest

from lightning_rl.system.wire import Assembler
from support.gateway import CHAT, MESSAGES, TOOL, episode_of, question
from support.scripted import Say

OPEN_TURN = [{"role": "user", "content": "Pick one."}, {"role": "assistant", "content": "My pick is"}]


@pytest.mark.parametrize(("path", "more"), [(MESSAGES, {}), (CHAT, {"continue_final_message": True})])
def test_a_prefill_is_continued_and_the_whole_turn_is_recognised_later(served, path, more):
    served.say(f" {path}")
    reply = served.post(path, question(path) | {"messages": OPEN_TURN} | more)
    sent = served.engine.requests[-1]
    assert (sent["continue_final_message"], sent["add_generation_prompt"]) == (True, False)
    assert served.calls(reply)[0].response["content"] == f" {path}"
    later = [OPEN_TURN[0], {"role": "assistant", "content": f"My pick is {path}"}, {"role": "user", "content": "Why?"}]
    assert episode_of(served.post(path, question(path) | {"messages": later})) == episode_of(reply)


def test_the_billing_line_never_reaches_the_model(served):
    served.say("Aye")
    line, prompt = "x-anthropic-billing-header: cc_version=2; cch={};", "You are a ship pilot."
    systems = [[{"type": "text", "text": text} for text in (line.format(1), prompt)], f"{line.format(2)}\n{prompt}"]
    first, second = (served.calls(served.post(MESSAGES, question(MESSAGES, system=each)))[0] for each in systems)
    assert (first.messages[0]["content"], first.agent) == (prompt, "ship-pilot")
    assert first.prompt_ids == second.prompt_ids


@pytest.mark.parametrize("stream", [False, True])
def test_arguments_in_a_string_arrive_as_their_object(served, stream):
    served.say(Say(None, [("multiply", json.dumps('{"port": "Brest"}'))]))
    reply, whole = served.post(CHAT, question(CHAT, tools=[TOOL], stream=stream)), Assembler()
    for chunk in reply.events if stream else []:
        whole.add(chunk)
    message = (whole.completion() if stream else reply.json)["choices"][0]["message"]
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"port": "Brest"}
