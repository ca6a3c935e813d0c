"""Chunks that reach the gateway together are passed on as one, and nothing of the reply changes."""

from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_rl.system.wire import Assembler, joined


def chunk(token, delta, index=0, finish=None):
    entries = {"content": [{"logprob": -token}]}
    part = {"index": index, "delta": delta, "token_ids": [token], "logprobs": entries, "finish_reason": finish}
    return {"id": "reply", "choices": [part]}


def assembled(chunks):
    assembler = Assembler()
    for each in chunks:
        assembler.add(each)
    return assembler.completion()


def test_a_run_of_text_becomes_one_chunk():
    texts = [chunk(1, {"content": "a"}), chunk(2, {"content": "b", "reasoning": None})]
    (first, last) = joined([*texts, chunk(3, {"content": "c"}, finish="stop")])
    assert (first["choices"][0]["delta"], first["choices"][0]["token_ids"]) == ({"content": "ab"}, [1, 2])
    assert last["choices"][0]["finish_reason"] == "stop"


DELTAS = [
    {"content": "a"},
    {"content": "b"},
    {"content": ""},
    {"reasoning": "r"},
    {"content": "c", "reasoning": "s"},
    {"role": "assistant"},
    {"tool_calls": [{"index": 0, "function": {"arguments": "{"}}]},
]
SAMPLED = st.builds(
    chunk, st.integers(1, 99), st.sampled_from(DELTAS), st.integers(0, 1), st.sampled_from([None, None, "stop"])
)
OTHERS = [{"choices": [], "usage": {"prompt_tokens": 2}}, chunk(7, {"content": "p"}) | {"prompt_token_ids": [4, 5]}]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(SAMPLED | st.sampled_from(OTHERS), max_size=12))
def test_joining_leaves_the_reply_as_it_was(chunks):
    assert assembled(joined(chunks)) == assembled(chunks)
