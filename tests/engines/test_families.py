"""The templates of real model families, as TRL ships them: what goes into them, and what comes back."""

import json
import re
from importlib.resources import files
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer, GenerationConfig
from transformers.utils.chat_template_utils import render_jinja_template

from lightning_rl.engines.adaptation import adapted
from lightning_rl.engines.embedded.chat import Chat
from lightning_rl.engines.embedded.replies import Reply
from lightning_rl.engines.embedded.sampling import Draw
from lightning_rl.engines.embedded.tool_calls import FORMATS
from lightning_rl.engines.template import parsers
from lightning_rl.gateway.requests import for_engine

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}, "days": {"type": "integer"}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "tide_table", "description": "Tides", "parameters": SCHEMA}}]


def template_of(family):
    return adapted((files("trl") / "chat_templates" / f"{family}.jinja").read_text())


def render(template, messages, **options):
    return render_jinja_template([messages], TOOLS, chat_template=template, bos_token="", eos_token="", **options)[0][0]


def calling(*arguments):
    functions = [{"name": "tide_table", "arguments": each} for each in arguments]
    calls = [{"id": f"call_{n}", "type": "function", "function": each} for n, each in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


@pytest.mark.parametrize(
    "family",
    ["cohere", "deepseek_r1_distill", "gemma", "gemma3", "gptoss", "llama3_1", "mistral", "phi4_mini", "qwen3_5_think"],
)
def test_nothing_that_an_agent_sends_is_refused_or_lost(family):
    roles = ["system", "system", "assistant", "user", "user", "assistant", "assistant", "system", "user"]
    messages = [{"role": role, "content": f"word{n}"} for n, role in enumerate(roles)]
    messages += [calling({"port": "Brest"}, {"port": "Cork"})]
    messages += [{"role": "tool", "tool_call_id": f"call_{n}", "content": f"0{n}:40"} for n in range(2)]
    prompt = render(template_of(family), [*messages, {"role": "user", "content": "word9"}], add_generation_prompt=True)
    assert re.findall(r"word(\d)", prompt) == list("0123456789")
    assert [word for word in ("Tides", "Brest", "Cork", "00:40", "01:40") if word not in prompt] == []


def test_a_template_that_wants_short_call_ids_gets_them():
    strict = "{{ tools }}{% for m in messages %}{{ m }}{% if (m.tool_call_id or 'a' * 9) | length != 9 %}"
    template = adapted(strict + "{{ raise_exception('ids') }}{% endif %}{% endfor %}")
    result = {"role": "tool", "tool_call_id": "call_0", "content": "06:40"}
    assert render(template, [{"role": "user", "content": "Hi"}, calling({}), result]).count("0000call0") == 2


MARKUP = ["<tool_call>", "</tool_call>", "</function_calls>", "[TOOL_CALLS]", "<|tool_call_end|>", "<arg_key>", "12"]
TEXTS = st.lists(st.sampled_from([*MARKUP, *"a ;é\"'\\{}[]()\n"]), max_size=6).map("".join)


@pytest.mark.parametrize(
    "family", ["qwen2_5", "gemma", "qwen3_coder", "glm4moe", "llama3_1", "mistral_large_4", "olmo3_instruct"]
)
@settings(max_examples=30)
@given(port=TEXTS, piece=st.integers(1, 9))
def test_a_call_is_read_back_as_its_template_writes_it(family, port, piece):
    template, arguments = template_of(family), {"port": port, "days": 2}
    form = FORMATS[parsers(template)[0]]
    asked = [{"role": "user", "content": "When?"}]
    turn = render(template, [*asked, calling(arguments)]).partition("When?")[2]
    written = turn[turn.index(form.opening or "{") :]

    reply, deltas = Reply([], lambda text: form.parse(text, TOOLS), form.opening, None), []
    for start in range(0, len(written), piece):
        reply.add(written[start : start + piece])
        deltas.append(reply.delta(final=start + piece >= len(written)))
    assert not any(deltas[:-1])
    assert [json.loads(call["function"]["arguments"]) for call in deltas[-1]["tool_calls"]] == [arguments]


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("lfm2", "<|tool_call_start|>[tide_table(port='Brest', late=true)]<|tool_call_end|>"),
        ("mistral", '[TOOL_CALLS] [{"name": "tide_table", "arguments": {"port": "Brest", "late": true}}]'),
        (
            "deepseek_v3",
            "<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>".translate({124: 0xFF5C, 95: 0x2581})
            + 'tide_table\n```json\n{"port": "Brest", "late": true}\n```<|tool_call_end|>',
        ),
    ],
)
def test_other_ways_to_write_a_call(parser, text):
    call = {"name": "tide_table", "arguments": {"port": "Brest", "late": True}}
    assert FORMATS[parser].parse("Wait. " + text, TOOLS) == ("Wait. ", [call])


@given(st.sampled_from(sorted(FORMATS)), TEXTS)
def test_what_is_no_call_stays_text(parser, rest):
    text = FORMATS[parser].opening + "?" + rest
    assert FORMATS[parser].parse(text, TOOLS) == (text, [])


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_between_special_tokens_is_a_call(tiny_model, stream):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model())
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"], special_tokens=True)
    model = SimpleNamespace(config=SimpleNamespace(vocab_size=len(tokenizer)), generation_config=GenerationConfig())
    chat, sent = Chat(model, tokenizer, template_of("qwen2_5"), 1024), []
    [sequence] = chat.sequences({"tools": TOOLS, "stream": stream}, [1], None, sent.append)
    for token in [*tokenizer.encode('<tool_call>\n{"name": "tide_table"}\n</tool_call>'), tokenizer.eos_token_id]:
        sequence.on_token(Draw(token, 0.0, []))
    assert [list(each["delta"]) for each in sent if each["delta"]] == [["tool_calls"]]


def test_a_developers_message_is_shown_as_the_systems():
    messages = [{"role": "developer", "content": "Sail."}, {"role": "user", "content": "Left?"}]
    sent = for_engine({"messages": messages}, "", {})["messages"]
    assert "system\nSail." in render(template_of("qwen2_5"), sent)
