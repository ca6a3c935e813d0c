"""The templates of real model families, as TRL ships them: what goes into them, and what comes back."""

import json
import re
from importlib.resources import files
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from lightning_rl.engines.adaptation import adapted
from lightning_rl.engines.embedded.chat import Chat
from lightning_rl.engines.embedded.reasoning import REASONINGS
from lightning_rl.engines.embedded.replies import Reply
from lightning_rl.engines.embedded.sampling import Draw
from lightning_rl.engines.embedded.tool_calls import FORMATS
from lightning_rl.engines.template import parsers
from lightning_rl.gateway.requests import for_engine
from support.families import FAMILIES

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
    sorted({"cohere", "deepseek_r1_distill", "gemma", "mistral", *(each.template for each in FAMILIES.values())}),
)
def test_nothing_that_an_agent_sends_is_refused_or_lost(family):
    roles = ["system", "system", "assistant", "user", "user", "assistant", "assistant", "system", "user"]
    messages = [{"role": role, "content": f"word{n}"} for n, role in enumerate(roles)]
    messages += [calling({"port": "Brest"}, {"port": "Cork"})]
    messages += [{"role": "tool", "tool_call_id": f"call_{n}", "content": f"0{n}:40"} for n in range(2)]
    prompt = render(template_of(family), [*messages, {"role": "user", "content": "word9"}], add_generation_prompt=True)
    assert re.findall(r"word(\d)", prompt) == list("0123456789")
    assert [word for word in ("Tides", "Brest", "Cork", "00:40", "01:40") if word not in prompt] == []


@pytest.mark.parametrize("family", sorted({each.template for each in FAMILIES.values()}))
def test_an_empty_reply_and_a_tool_with_only_a_name_are_taken(family):
    messages = [
        {"role": role, "content": text} for role, text in [("user", "Hi"), ("assistant", ""), ("user", "Well?")]
    ]
    tools = [{"type": "function", "function": {"name": "ring"}}]
    options = {"chat_template": template_of(family), "bos_token": "", "eos_token": ""}
    assert re.search("ring.*Well", render_jinja_template([messages], tools, **options)[0][0], re.S)


@pytest.mark.parametrize(
    ("family", "asked", "shown"),
    [
        ("gptoss", {"reasoning_effort": "none"}, "Reasoning: low"),
        ("gptoss", {"reasoning_effort": "xhigh"}, "Reasoning: high"),
        ("gptoss", {}, "Reasoning: medium"),
        ("mistral_medium_3_5", {"reasoning_effort": "medium"}, '"reasoning_effort": "high"'),
    ],
)
def test_a_reasoning_effort_becomes_the_nearest_that_the_model_knows(family, asked, shown):
    assert shown in render(template_of(family), [{"role": "user", "content": "Hi"}], **asked)


def test_gpt_oss_sees_the_reasoning_that_led_to_its_call():
    call = calling({}) | {"reasoning_content": "Look it up.", "content": "One moment."}
    messages = [{"role": "user", "content": "Hi"}, call, {"role": "tool", "tool_call_id": "call_0", "content": "06:40"}]
    assert "analysis<|message|>Look it up.\n\nOne moment." in render(template_of("gptoss"), messages)


_ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("parsers", "text", "reasoning", "content", "arguments"),
    [
        ("openai openai_gptoss", _ANALYSIS + "<|channel|>final<|message|>Six.", "Hm.", "Six.", []),
        (
            "openai openai_gptoss",
            ' to=functions.tide_table<|channel|>commentary json<|message|>{"days": 1}',
            "",
            "",
            [{"days": 1}],
        ),
        (
            "openai openai_gptoss",
            f"{_ANALYSIS}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.tide_table <|constrain|>json<|message|>{}",
            *("Hm.", "Wait.", [{}]),
        ),
        ("openai openai_gptoss", '{"forced": true}', "", '{"forced": true}', []),
        (
            "gemma4 gemma4",
            '<|channel>thought\nHm.<channel|><|tool_call>call:tide_table{a:[1,{b:<|"|>x,}<|"|>}],c:null,d:{}}<tool_call|>',
            *("Hm.", "", [{"a": [1, {"b": "x,}"}], "c": None, "d": {}}]),
        ),
        ("mistral mistral", "[THINK]Hm.[/THINK]Six.", "Hm.", "Six.", []),
        ("glm45 glm45", "\n<think>Hm.</think>Six.", "Hm.", "Six.", []),
    ],
)
@pytest.mark.parametrize("piece", [1, 4, 999])
def test_reasoning_is_told_from_the_answer_however_the_text_arrives(
    parsers, text, reasoning, content, arguments, piece
):
    form, thoughts = FORMATS[parsers.split()[0]], REASONINGS[parsers.split()[1]]
    reply, deltas = Reply([], lambda text: form.parse(text, TOOLS), form.opening, False, thoughts), []
    for start in range(0, len(text), piece):
        reply.add(text[start : start + piece])
        deltas.append(reply.delta(final=start + piece >= len(text)))
    assert ["".join(each.get(key, "") for each in deltas) for key in ("reasoning", "content")] == [reasoning, content]
    assert [json.loads(call["function"]["arguments"]) for call in deltas[-1].get("tool_calls", [])] == arguments


def test_a_template_that_wants_short_call_ids_gets_them():
    strict = "{{ tools }}{% for m in messages %}{{ m }}{% if (m.tool_call_id or 'a' * 9) | length != 9 %}"
    template = adapted(strict + "{{ raise_exception('ids') }}{% endif %}{% endfor %}")
    result = {"role": "tool", "tool_call_id": "call_0", "content": "06:40"}
    assert render(template, [{"role": "user", "content": "Hi"}, calling({}), result]).count("0000call0") == 2


MARKUP = ["<tool_call>", "</tool_call>", "</function_calls>", "[TOOL_CALLS]", "<|tool_call_end|>", "<arg_key>", "12"]
TEXTS = st.lists(st.sampled_from([*MARKUP, *"a ;é\"'\\{}[]()\n"]), max_size=6).map("".join)


@pytest.mark.parametrize(
    "family", ["qwen2_5", "gemma", "qwen3_coder", "glm4moe", "llama3_1", "mistral_large_4", "olmo3_instruct", "gemma4"]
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


CALL = '<tool_call>\n{"name": "tide_table", "arguments": {}}\n</tool_call>'


def deltas_of(tokenizer, family, body, reply):
    """What the engine sends if its model samples `reply`, which any grammar must allow."""
    config = SimpleNamespace(vocab_size=len(tokenizer))
    model = SimpleNamespace(config=config, generation_config=GenerationConfig(), vision=None)
    chat, sent = Chat(model, tokenizer, template_of(family), 4096), []
    body = {"messages": [{"role": "user", "content": "When?"}]} | body
    [sequence] = chat.sequences(body, chat.prompt(body), None, sent.append)
    for token in [*(tokenizer.encode(reply) if isinstance(reply, str) else reply), tokenizer.eos_token_id]:
        if constraint := sequence.sampler.constraint:
            assert not constraint.forbidden()[token], tokenizer.decode(token)
            constraint.advance(token)
        sequence.on_token(Draw(token, 0.0, []))
    return [each["delta"] for each in sent if each["delta"]]


@pytest.fixture
def tokenizer(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model())


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_between_special_tokens_is_a_call(tokenizer, stream):
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"], special_tokens=True)
    deltas = deltas_of(tokenizer, "qwen2_5", {"tools": TOOLS, "stream": stream}, CALL)
    assert list(map(list, deltas)) == [["tool_calls"]]


@pytest.mark.parametrize("call_tags", [[], ["<tool_call>", "</tool_call>"]])
@pytest.mark.parametrize("answer", [CALL, "At six."])
def test_a_strict_tool_leaves_room_to_reason(tokenizer, call_tags, answer):
    tokenizer.add_tokens(["<think>", "</think>", *call_tags])
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    (delta,) = deltas_of(tokenizer, "qwen3", {"tools": strict}, f"<think>Hm.</think>{answer}")
    assert (delta["reasoning"], "tool_calls" in delta) == ("Hm.", answer == CALL)


def test_an_answer_under_a_schema_is_content_even_if_the_template_always_opens_reasoning(tokenizer):
    body = {"response_format": {"type": "json_object"}}
    assert deltas_of(tokenizer, "deepseek_r1_distill", body, '{"hour": 6}') == [{"content": '{"hour": 6}'}]


@pytest.mark.parametrize(("parallel", "calls"), [(None, 2), (True, 2), (False, 1)])
def test_a_request_can_allow_only_one_call(tokenizer, parallel, calls):
    (delta,) = deltas_of(tokenizer, "qwen2_5", {"tools": TOOLS, "parallel_tool_calls": parallel}, f"{CALL}\n{CALL}")
    assert len(delta["tool_calls"]) == calls


def test_a_stray_byte_spoils_only_itself():
    backend = Tokenizer(models.BPE({"<0x0A>": 0, "<0xF0>": 1, "a": 2, "</s>": 3}, []))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    assert deltas_of(tokenizer, "qwen2_5", {}, [2, 0, 1, 2, 2]) == [{"content": "a\n\ufffdaa"}]


def test_a_schema_may_have_a_choice_that_is_only_true():
    tools = [
        {"function": {"name": "ring", "parameters": {"properties": {"n": {"anyOf": [True, {"type": "integer"}]}}}}}
    ]
    text = "<tool_call>ring<arg_key>n</arg_key><arg_value>2</arg_value></tool_call>"
    assert FORMATS["glm45"].parse(text, tools) == ("", [{"name": "ring", "arguments": {"n": 2}}])


def test_a_developers_message_is_shown_as_the_systems():
    messages = [{"role": "developer", "content": "Sail."}, {"role": "user", "content": "Left?"}]
    sent = for_engine({"messages": messages}, "", {})["messages"]
    assert "system\nSail." in render(template_of("qwen2_5"), sent)
