"""An exported GGUF, in llama.cpp's server and in Ollama, against what our own engine said."""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from lightning_rl.commands.arguments import parse
from lightning_rl.commands.export import export
from lightning_rl.commands.gguf.folder import CONVERTER
from lightning_rl.commands.gguf.jinja import for_llama_cpp
from lightning_rl.commands.gguf.ollama import ollama_template
from lightning_rl.engines import adaptation
from lightning_rl.engines.template import renderable
from lightning_rl.errors import InputError
from lightning_rl.records import Call, Episode, Phase
from lightning_rl.store import Store
from support import require
from support.command import Project, free_port, http, wait_for_answer
from support.tiny import TEMPLATE
from support.vision import picture, saying

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # the converter takes only those that it knows
NUMBER = {"type": "integer", "description": 'A number, such as "3: três"'}
PARAMETERS = {"type": "object", "properties": {"a": NUMBER, "b": NUMBER}, "required": ["a", "b"]}
TOOLS = [
    {"type": "function", "function": {"name": n, "description": "Sums", "parameters": PARAMETERS}}
    for n in ("add", "sub")
]
CALL = {"id": "call_1", "type": "function", "function": {"name": "add", "arguments": '{"a": 2, "b": 3}'}}
ASKED = [{"role": "system", "content": "Use tools."}, {"role": "user", "content": "What is 2 + 3?"}]
CALLED = [*ASKED, {"role": "assistant", "content": "", "tool_calls": [CALL]}]
ANSWERED = [*CALLED, {"role": "tool", "tool_call_id": "call_1", "content": "5"}]
LESSONS = [
    ({"messages": [{"role": "user", "content": "Hello"}]}, "Good morning to you."),
    ({"messages": ASKED, "tools": TOOLS}, '<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": 3}}\n</tool_call>'),
    ({"messages": ANSWERED, "tools": TOOLS}, "The sum is 5."),
    *(({"messages": [{"role": "user", "content": "Toss"}]}, side) for side in ("left", "right")),
]
AGENT = f"""
for request in {[request for request, _ in LESSONS[:3]]!r}:
    ask(**request)
print(ask("Toss"))
"""


def write_taught_model(folder):
    """A tiny one that knows the lessons by heart, and leaves the last to chance."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    template, rows = adaptation.adapted(tokenizer.chat_template), []
    for request, reply in LESSONS:
        options = {"chat_template": template, "add_generation_prompt": True, "tokenize": False}
        prompt = tokenizer.apply_chat_template(
            list(map(renderable, request["messages"])), request.get("tools"), **options
        )
        rows.append([tokenizer.encode(text) for text in (prompt, reply + tokenizer.eos_token)])
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes)
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    used = torch.tensor(sorted({token for _, reply in rows for token in reply}))
    head = model.lm_head.weight.data[used].clone().requires_grad_()  # the other rows stay small, and would be slow
    optimiser = torch.optim.Adam([{"params": model.model.layers.parameters(), "lr": 2e-3}, {"params": [head]}], 2e-2)
    for _ in range(120):
        for prompt, reply in rows:
            states = model.model(torch.tensor([prompt + reply[:-1]])).last_hidden_state[0, -len(reply) :]
            logits = torch.nn.functional.pad(states @ head.T, (0, 1), value=11)  # for all of those together
            torch.nn.functional.cross_entropy(logits, torch.searchsorted(used, torch.tensor(reply))).backward()
        optimiser.step()
        optimiser.zero_grad()
    model.lm_head.weight.data[used] = head.data
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The project, the commands that `export` printed, and our engine's greedy calls under each version."""
    require(shutil.which(CONVERTER) and find_spec("gguf"), "llama.cpp's converter, and the gguf extra")
    with contextlib.closing(Project(tmp_path_factory.mktemp("gguf"))) as project:
        project.tasks([{"question": n, "answer": "left"} for n in range(3)])
        project.run(
            *("train", "--model", write_taught_model(project.folder / "model"), "--dtype", "float32"),
            *("--tasks", "tasks.jsonl", "--reward", "exact", "--max-tokens", 40, "--set", "preflight=false"),
            *("--steps", 1, "--batch-size", 1, "--set", "learner.learning_rate=2e-3", *project.agent(AGENT)),
        )
        printed = project.run("export", "run", "--format", "gguf", "--out", "gguf").stdout
        calls = [line for line in project.export() if line["phase"] == "eval"]
        yield project, list(map(shlex.split, printed.splitlines())), calls[:4], calls[4:]


@contextlib.contextmanager
def serving(command, url, env=None):
    with subprocess.Popen(command, env=os.environ | (env or {})) as process:
        try:
            wait_for_answer(process, url)
            yield
        finally:
            process.terminate()


def ask_again(url, line, **more):
    body = {
        "model": "policy",
        "messages": line["messages"],
        "temperature": 0,
        "max_tokens": len(line["response_ids"]) + 2 * (line["finish_reason"] != "length"),
    }
    reply = http(f"{url}/v1/chat/completions", body | ({"tools": line["tools"]} if line["tools"] else {}) | more)
    assert reply.status == 200, reply.text
    return reply.json


def said(message):
    functions = [call["function"] for call in message.get("tool_calls") or []]
    return message.get("content") or "", [(each["name"], json.loads(each["arguments"])) for each in functions]


def test_llama_cpp_gives_the_prompts_and_replies_of_our_engine(exported):
    project, (server, _), untrained, trained = exported
    assert sorted(os.listdir(project.folder / "gguf")) == ["Modelfile", "chat_template.jinja", "model.gguf"]
    assert said(trained[1]["response"]) == ("", [("add", {"a": 2, "b": 3})])
    url = f"http://127.0.0.1:{(port := free_port())}"
    with serving([*server, "--port", str(port), "--threads", "1"], f"{url}/health"):
        for line in trained:
            prompt = http(f"{url}/apply-template", {name: line[name] or [] for name in ("messages", "tools")}).json
            assert http(f"{url}/tokenize", {"content": prompt["prompt"]}).json["tokens"] == line["prompt_ids"], prompt
            assert said(ask_again(url, line)["choices"][0]["message"]) == said(line["response"])
        theirs = ask_again(url, trained[3], logprobs=True)["choices"][0]["logprobs"]["content"][0]["logprob"]
    to_trained, to_untrained = (abs(theirs - lines[3]["logprobs"][0]) for lines in (trained, untrained))
    assert to_trained < 0.01 < to_untrained / 3


def test_ollama_gives_the_prompts_and_replies_of_our_engine(exported):
    from transformers import AutoTokenizer

    require(shutil.which("ollama"), "ollama")
    project, (_, create), _, trained = exported
    url, tokenizer = f"http://127.0.0.1:{free_port()}", AutoTokenizer.from_pretrained(project.folder / "model")
    env = {"OLLAMA_HOST": url, "OLLAMA_NO_CLOUD": "1", "HOME": str(project.folder)}
    with serving(["ollama", "serve"], f"{url}/api/version", env):
        with (project.folder / "gguf/Modelfile").open("a") as file:
            file.write("PARAMETER num_thread 1\n")  # other tests share the cores
        subprocess.run(create, env=os.environ | env, check=True)
        for line in trained:
            rendered = ask_again(url, line, _debug_render_only=True)["_debug_info"]["rendered_template"]
            assert rendered == tokenizer.decode(line["prompt_ids"])
            reply = ask_again(url, line)
            assert said(reply["choices"][0]["message"]) == said(line["response"])
            assert reply["usage"]["prompt_tokens"] == len(line["prompt_ids"])
        unknown = http(f"{url}/v1/chat/completions", {"model": "policy", "messages": ANSWERED[-1:]})
        assert unknown.status == 500 and "for messages in this order" in unknown.text


SHOWS_ALL = (
    "{% for m in messages %}[{{ m.role }}|{{ m.content or '' }}|{{ m.tool_call_id or '' }}|"
    "{{ 1 if 'tool_calls' in m else 0 }}"
    "{% for call in m.tool_calls or [] %}|{{ call.id }}|{{ call.function.name }}|{{ call.function.arguments | tojson }}"
    "{% endfor %}]{% endfor %}{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
)
SECOND_CALL = {"id": "call_2", "type": "function", "function": {"name": "sub", "arguments": '{"a": 1, "b": 1}'}}
AWKWARD = [
    *(
        {"role": role, "content": f"{role} {n}"}
        for n, role in enumerate(["system", "system", "assistant", "user", "user"])
    ),
    {"role": "assistant", "content": "Both.", "tool_calls": [CALL, SECOND_CALL]},
    *({"role": "tool", "tool_call_id": f"call_{n}", "content": f"result {n}"} for n in (1, 2)),
    *({"role": role, "content": f"a late {role}"} for role in ("user", "system", "user")),
]


@pytest.mark.parametrize("name", sorted({name for name, *_ in adaptation._TRIALS}))
def test_llama_cpp_renders_each_prelude_as_we_do(exported, tmp_path, name):
    template, (_, (server, _), *_) = adaptation.prelude(name) + SHOWS_ALL, exported
    (tmp_path / "template").write_text(for_llama_cpp(template))
    ours = adaptation._compiled(template).render(messages=list(map(renderable, AWKWARD)), tools=TOOLS)
    url = f"http://127.0.0.1:{(port := free_port())}"
    flags = ["--port", str(port), "--chat-template-file", tmp_path / "template", "--no-warmup", "--threads", "1"]
    with serving([*server, *flags], f"{url}/health"):
        assert http(f"{url}/apply-template", {"messages": AWKWARD, "tools": TOOLS}).json == {"prompt": ours}


def rewritten(template):
    def render(messages, tools):
        return adaptation._compiled(template).render(messages=messages, tools=tools, add_generation_prompt=True)

    return ollama_template(render, has_tagged_calls=True)


def test_what_ollama_cannot_render_as_it_was_trained_is_left_out():
    assert rewritten(adaptation.adapted(TEMPLATE)).has_tools
    numbered = "{% for message in messages %}{{ loop.index }}: {{ message.content }}{% endfor %}"
    assert rewritten(numbered) is None
    indented = rewritten(adaptation.adapted(TEMPLATE).replace("} | tojson -}}", "} | tojson(indent=4) -}}"))
    assert not indented.has_tools and ".Tools" not in indented.text


def test_without_the_converter_the_error_says_how_to_get_it(project):
    shutil.copytree(Path(__file__).parents[1] / "compatibility/format-1/run", project.run_dir)
    result = project.run("export", "run", "--format", "gguf", "--out", "gguf", env={"PATH": ""}, code=2)
    assert CONVERTER in result.stderr and "conda-forge" in result.stderr
    assert not (project.folder / "gguf").exists()


def test_the_loss_of_vision_is_said_and_is_refused_after_training_on_images(tmp_path, monkeypatch, capsys):
    run_dir = shutil.copytree(Path(__file__).parents[1] / "compatibility/format-1/run", tmp_path / "run")
    (tmp_path / "config.json").write_text('{"vision_config": {"patch_size": 8}}')
    monkeypatch.setattr("lightning_rl.commands.export_model.find_converter", lambda: CONVERTER)
    monkeypatch.setattr("lightning_rl.commands.export_model._write_gguf", lambda *_: [])

    def export_with_image(name, **facts):
        with contextlib.closing(Store(run_dir)) as store:
            store.state.settings |= {"model": str(tmp_path)}
            store.add_episode(Episode(id=name, task_id="1", **facts))
            messages = [saying("Look:", picture(1)), saying("What is it?")]
            store.add_calls([Call(episode_id=name, response_id=name, messages=messages)])
        return export(parse(["export", str(run_dir), "--format", "gguf", "--out", str(tmp_path / "gguf")]))

    assert export_with_image("seen", phase=Phase.EVAL) == 0 and "takes text only" in capsys.readouterr().err
    with pytest.raises(InputError, match="was trained on calls with images"):
        export_with_image("trained", phase=Phase.TRAIN, trained_step=1)
