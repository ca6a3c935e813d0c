import json

import pyarrow
import pyarrow.parquet
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from lightning_rl import InputError
from lightning_rl.learning.demonstrations import read
from lightning_rl.learning.learner.encoding import encoded


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def sharegpt(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


def examples(folder, *rows):
    (folder / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return read(folder / "chats.jsonl", None)


def taught(rows):
    return [([each["content"] for each in row["prompt"]], row["completion"][0]["content"]) for row in rows]


ASKED, PORT, WRONG = says("user", "Left?"), says("assistant", "Port"), says("assistant", "Aft")


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASKED, PORT]},
        {"messages": json.dumps([ASKED, PORT])},
        {"prompt": "Left?", "messages": [ASKED, PORT]},
        {"conversations": sharegpt(("human", "Left?"), ("gpt", "Port"))},
        {"conversations": sharegpt(("human", "Left?")), "chosen": {"from": "gpt", "value": "Port"}},
        {"prompt": [ASKED], "completion": [PORT], "label": True},
        {"prompt": "Left?", "chosen": "Port", "rejected": "Aft"},
        {"prompt": "Left?", "chosen": [ASKED, PORT], "rejected": [ASKED, WRONG]},
        {"input": {"messages": [ASKED]}, "preferred_output": [PORT], "non_preferred_output": [WRONG]},
        {"instruction": "Left?", "input": "", "output": "Port"},
        {"question": "Left?", "answer": "Port"},
        {"prompt": [ASKED], "extra_info": {"answer": "Port"}},
    ],
)
def test_every_layout_teaches_the_same(tmp_path, row):
    assert taught(examples(tmp_path, row)) == [(["Left?"], "Port")]


@pytest.mark.parametrize(
    ("row", "prompt", "reply"),
    [
        ({"instruction": "Be brief.", "question": "Left?", "answer": "Port"}, ["Be brief.\nLeft?"], "Port"),
        ({"instruction": "When?", "context": "At six.", "response": "Six"}, ["When?\nAt six."], "Six"),
        ({"system_prompt": "Sail.", "question": "Left?", "response": "Port"}, ["Sail.", "Left?"], "Port"),
        ({"messages": [ASKED, says("assistant", None, refusal="No.")]}, ["Left?"], "No."),
        *[({"prompt": "Left?", "completion": text}, ["Left?"], text) for text in ("[]", '{"from": "Cork"}')],
    ],
)
def test_no_part_of_a_row_is_lost_or_taken_for_a_message(tmp_path, row, prompt, reply):
    assert taught(examples(tmp_path, row)) == [(prompt, reply)]


@pytest.mark.parametrize("mark", [{"weight": 0}, {"train": False}, {"loss": False}])
def test_what_the_file_marks_as_bad_is_read_and_not_taught(tmp_path, mark):
    corrected = {"messages": [ASKED, WRONG | mark, says("user", "Again."), PORT | {"weight": 1}]}
    rows = examples(tmp_path, corrected, {"prompt": [ASKED], "completion": [WRONG], "label": False})
    assert taught(rows) == [(["Left?", "Aft", "Again."], "Port")]


def test_three_ways_to_write_a_tool_call_agree(tmp_path):
    tool, call = {"name": "tide", "parameters": {}}, {"name": "tide", "arguments": {"port": "Brest"}}
    turns = ("human", "Left?"), ("function_call", json.dumps(call)), ("observation", "06:40"), ("gpt", "Port")
    modern = [ASKED, says("assistant", None, tool_calls=[{"function": call}]), says("tool", "06:40"), PORT]
    legacy = [ASKED, says("assistant", None, function_call=call), says("function", "06:40"), PORT]
    rows = examples(
        tmp_path,
        {"system": "Sail.", "conversations": sharegpt(*turns), "tools": json.dumps([tool])},
        {"messages": [says("system", "Sail."), *modern], "tools": [{"type": "function", "function": tool}]},
        {"messages": [says("system", "Sail."), *legacy], "functions": [tool]},
    )
    assert rows[:2] == rows[2:4] == rows[4:]
    assert rows[0]["completion"][0]["tool_calls"][0]["function"] == call


def test_parquet_adds_no_arguments_to_a_call(tmp_path):
    calls = [{"name": "f", "arguments": {name: 1}} for name in "ab"]
    rows = [{"messages": [ASKED, says("assistant", "", tool_calls=[{"function": call}])]} for call in calls]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "t.parquet")
    assert [row["completion"][0]["tool_calls"][0]["function"] for row in read(tmp_path / "t.parquet", None)] == calls


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"text": "Left? Port"}, "has the fields text"),
        ({"question": "Left?", "choices": ["Port", "Aft"], "answer": 0}, "its choices"),
        ({"messages": [ASKED, PORT | {"weight": 0.5}]}, "0 or 1"),
        ({"messages": [ASKED, says("parrot", "Port")]}, "'parrot'"),
    ],
)
def test_an_unclear_row_is_refused(tmp_path, row, reason):
    with pytest.raises(InputError, match=f"example 1.*{reason}"):
        examples(tmp_path, row)


class Letters:
    """A tokenizer with an id for each character."""

    def apply_chat_template(self, messages, tools, tokenize, **options):
        return render_jinja_template([messages], tools, **options)[0][0]

    def encode(self, text, add_special_tokens):
        return list(map(ord, text))


CUTS = "{% for m in messages %}[{{ m.role }}]{{ m.content.split('</think>')[-1] }}[end]{% endfor %}"
OPENS = CUTS + "{% if add_generation_prompt %}[assistant]<think>\n{% endif %}"
PLAIN = CUTS + "{% if add_generation_prompt %}[assistant]{% endif %}"
THOUGHT = "count up\n</think>\n\n7[end]"


@pytest.mark.parametrize(
    ("template", "turns", "prompt_end", "reply"),
    [
        (OPENS, [says("assistant", "<think>\ncount up\n</think>\n\n7")], "<think>\n", THOUGHT),
        (OPENS, [says("assistant", "7", reasoning_content="count up")], "<think>\n", THOUGHT),
        (PLAIN, [says("assistant", "7", reasoning="count up")], "[assistant]", "<think>\n" + THOUGHT),
        (OPENS, [says("assistant", "<tag>")], "<think>\n", "\n</think>\n\n<tag>[end]"),
        (PLAIN, [says("assistant", "It is"), says("assistant", " 7")], "[assistant]It is", " 7[end]"),
        (PLAIN.replace("[end]", ""), [says("assistant", "7")], "[assistant]", "7["),
    ],
)
def test_the_reply_is_taught_as_the_model_would_write_it(tmp_path, template, turns, prompt_end, reply):
    [example] = examples(tmp_path, {"prompt": [ASKED, *turns[:-1]], "completion": turns[-1:]})
    sample = encoded(Letters(), template, example)
    assert "".join(map(chr, sample.prompt_ids)).endswith(prompt_end)
    assert "".join(map(chr, sample.response_ids)) == reply


def test_parallel_calls_are_refused_where_the_template_would_teach_only_the_first(tmp_path):
    calls = [{"name": name, "arguments": {}} for name in "ab"]
    [example] = examples(tmp_path, {"messages": [ASKED, says("assistant", "", tool_calls=calls)]})
    with pytest.raises(InputError, match="one tool call in a turn"):
        encoded(Letters(), PLAIN.replace("[end]", "{{ (m.tool_calls or [''])[0] }}[end]"), example)
