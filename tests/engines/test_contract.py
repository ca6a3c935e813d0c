"""One suite for both engines. Each is started as `train` starts it, on the same tiny model."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_rl.gateway.requests import NEUTRAL
from lightning_rl.system.wire import Assembler
from support.command import eventually, http
from support.engines import KEY, real_engine
from support.reference import learner_for, row_logprobs
from support.tiny import END

SCHEMA = {
    "type": "object",
    "properties": {"unit": {"enum": ["km", "mi"]}, "round": {"type": "boolean"}},
    "required": ["unit", "round"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "convert", "parameters": SCHEMA, "strict": True}}]


class Server:
    def __init__(self, url, folder):
        self.url, self.folder = url, folder
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.model = AutoModelForCausalLM.from_pretrained(folder)

    def request(self, path, body=None):
        return http(self.url + path, body, {"Authorization": f"Bearer {KEY}"})

    def ask(self, text="Hello there", **more):
        body = {"model": str(self.folder), "messages": [{"role": "user", "content": text}], "max_tokens": 12, "seed": 1}
        return self.request(
            "/v1/chat/completions", body | NEUTRAL | {"logprobs": True, "return_token_ids": True} | more
        )

    def chat(self, text="Hello there", **more):
        reply = self.ask(text, **more)
        assert reply.status == 200, reply.text
        if not more.get("stream"):
            return reply.json
        whole = Assembler()
        for chunk in reply.events:
            whole.add(chunk)
        return whole.completion()


def gap(reply, model, temperature=1.0):
    """The largest difference from the model's own log-probabilities."""
    choice = reply["choices"][0]
    with torch.no_grad():
        expected = row_logprobs(model, reply["prompt_token_ids"], choice["token_ids"], temperature)
    return (expected - torch.tensor([entry["logprob"] for entry in choice["logprobs"]["content"]])).abs().max()


@pytest.fixture(scope="module", params=["embedded", pytest.param("vllm", marks=pytest.mark.vllm)])
def server(request, tiny_model, tmp_path_factory):
    with real_engine(request.param, tiny_model(), tmp_path_factory.mktemp("engine")) as url:
        yield Server(url, tiny_model())


def test_it_lists_its_model_and_wants_its_key(server):
    assert http(server.url + "/health").status == 200
    assert http(server.url + "/v1/models").status == 401
    model = server.request("/v1/models").json["data"][0]
    assert (model["root"], model["parent"], model["max_model_len"]) == (str(server.folder), None, 1024)
    assert server.ask(model="another").status == 404


@pytest.mark.parametrize("temperature", [0, 0.6, 1])
def test_ids_and_logprobs_are_the_models_own(server, temperature):
    reply = server.chat(temperature=temperature)
    messages = [{"role": "user", "content": "Hello there"}]
    assert (
        reply["prompt_token_ids"]
        == server.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )
    assert reply["usage"]["completion_tokens"] == len(reply["choices"][0]["token_ids"])
    assert gap(reply, server.model, temperature or 1) < 1e-3


def test_a_stream_adds_up_to_the_whole_reply(server):
    letters = {"logit_bias": dict.fromkeys(range(97, 123), 20)}
    whole, streamed = (
        server.chat(**letters),
        server.chat(**letters, stream=True, stream_options={"include_usage": True}),
    )
    assert streamed["prompt_token_ids"] == whole["prompt_token_ids"]
    assert streamed["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
    for read in (lambda c: c["token_ids"], lambda c: c["message"]["content"], lambda c: c["finish_reason"]):
        assert read(streamed["choices"][0]) == read(whole["choices"][0])


def test_a_seed_repeats_and_choices_differ(server):
    first, again, other = (server.chat(seed=seed)["choices"][0]["token_ids"] for seed in (5, 5, 99))
    assert first == again != other
    assert len({tuple(choice["token_ids"]) for choice in server.chat(n=3)["choices"]}) == 3


def test_the_end_token_is_in_the_ids_and_not_in_the_text(server):
    (choice,) = server.chat(logit_bias={END: 100})["choices"]
    assert (choice["token_ids"], choice["message"]["content"] or "", choice["finish_reason"]) == ([END], "", "stop")


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_cuts_the_text_and_not_the_ids(server, stream):
    (choice,) = server.chat(structured_outputs={"regex": "ab;;cd"}, stop=[";;"], stream=stream)["choices"]
    assert (choice["message"]["content"], choice["token_ids"]) == ("ab", list(b"ab;;"))
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", ";;")


def test_a_prompt_that_is_too_long_is_refused_in_known_words(server):
    reply = server.ask("x" * 1100)
    assert (reply.status, "maximum context length" in reply.json["error"]["message"]) == (400, True)


def test_many_calls_with_a_common_prefix_are_each_exact(server):
    """Without seeds, as a run sends them: vLLM's CPU server dies when it prefills a seeded prompt in chunks."""
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda n: server.chat("A shared start. " * 4 + str(n % 5), seed=None), range(32)))
    assert max(gap(reply, server.model) for reply in replies) < 1e-3


def test_a_schema_is_enforced(server):
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA, "strict": True}}
    text = server.chat(response_format=form, max_tokens=300)["choices"][0]["message"]["content"]
    assert json.loads(text).keys() == {"unit", "round"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "convert"}}])
def test_tools_reach_a_model_whose_template_drops_them_and_a_call_is_parsed(server, choice, stream):
    reply = server.chat(tools=TOOLS, tool_choice=choice, stream=stream, max_tokens=300, logit_bias={END: 100})
    assert '"name": "convert"' in server.tokenizer.decode(reply["prompt_token_ids"])
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert (bool(call["id"]), call["function"]["name"]) == (True, "convert")
    assert json.loads(call["function"]["arguments"])["unit"] in ("km", "mi")


def test_a_history_with_tool_calls_is_rendered_and_counted(server):
    call = {"id": "c1", "type": "function", "function": {"name": "convert", "arguments": '{"unit":"km"}'}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Convert"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "3.2"},
    ]
    ids = server.chat(messages=messages, tools=TOOLS)["prompt_token_ids"]
    assert server.tokenizer.decode(ids).endswith(
        "<|im_start|>user\nConvert<|im_end|>\n"
        '<|im_start|>assistant\n<tool_call>\n{"name": "convert", "arguments": {"unit": "km"}}\n</tool_call><|im_end|>\n'
        "<|im_start|>user\n<tool_response>\n3.2\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )
    counted = server.request("/tokenize", {"model": str(server.folder), "messages": messages, "tools": TOOLS})
    assert counted.json["count"] == len(ids)


def test_a_prefilled_turn_is_left_open(server):
    messages = [{"role": "user", "content": "Pick"}, {"role": "assistant", "content": "My pick is"}]
    prefill = {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
    reply = server.chat(**prefill, structured_outputs={"regex": " B"}, logit_bias={END: 100})
    assert server.tokenizer.decode(reply["prompt_token_ids"]).endswith("assistant\nMy pick is")
    assert reply["choices"][0]["message"]["content"] == " B"
    assert server.request("/tokenize", prefill).json["count"] == len(reply["prompt_token_ids"])


def test_several_system_messages_and_repeated_roles_all_reach_the_prompt(server):
    roles = ["system", "system", "user", "user", "assistant", "assistant", "system", "user"]
    reply = server.chat(messages=[{"role": role, "content": f"#{n}"} for n, role in enumerate(roles)])
    assert re.findall(r"#(\d)", server.tokenizer.decode(reply["prompt_token_ids"])) == list("01234567")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("text", ['a "b" {c}\n', "é, <think>", "\\"])
def test_any_text_survives_as_an_argument(server, text, stream):
    schema = SCHEMA | {"properties": {"text": {"const": text}}, "required": ["text"]}
    tools = [{"type": "function", "function": {"name": "say", "parameters": schema, "strict": True}}]
    reply = server.chat(tools=tools, tool_choice="required", stream=stream, max_tokens=300, logit_bias={END: 100})
    assert json.loads(reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"]) == {"text": text}


def test_adapters_are_loaded_by_name_and_share_no_cache(server, tmp_path):
    learner = learner_for(server.folder, tmp_path)
    learner.policy.save_adapter("policy", tmp_path)
    adapter = {"lora_name": "v1", "lora_path": str(tmp_path)}
    assert server.request("/v1/load_lora_adapter", adapter).status == 200
    assert server.request("/v1/load_lora_adapter", adapter).status == 400
    assert server.request("/v1/load_lora_adapter", {"lora_name": "v2", "lora_path": str(tmp_path / "no")}).status == 404
    assert "v1" in [model["id"] for model in server.request("/v1/models").json["data"] if model["parent"]]
    with ThreadPoolExecutor(2) as pool:
        plain, adapted = pool.map(
            lambda name: server.chat("Long enough to be cached " * 9, model=name), [str(server.folder), "v1"]
        )
    assert gap(plain, server.model) < 1e-3
    assert gap(adapted, learner.policy.model) < 1e-3 < 0.05 < gap(adapted, server.model)
    assert server.request("/v1/unload_lora_adapter", {"lora_name": "v1"}).status == 200
    assert server.request("/v1/unload_lora_adapter", {"lora_name": "v1"}).status == 404
    assert server.ask(model="v1").status == 404


def test_full_weights_are_replaced_and_the_cache_forgotten(server, tiny_model):
    def replace(folder, label):
        for path, body in [
            ("/pause?mode=wait", {}),
            ("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": os.fspath(folder)}}),
            ("/reset_prefix_cache", {}),
            ("/update_weight_version", {"new_version": label}),
            ("/resume", {}),
        ]:
            reply = server.request(path, body)
            assert (reply.status, reply.json.get("success", True)) == (200, True)
        eventually(lambda: server.request("/weight_info").json["weight_version"] == label)

    text, other = "Long enough to be cached " * 9, tiny_model(seed=1)
    server.chat(text)
    replace(other, "v1")
    assert gap(server.chat(text), AutoModelForCausalLM.from_pretrained(other)) < 1e-3
    replace(server.folder, "v2")
    assert gap(server.chat(text), server.model) < 1e-3
