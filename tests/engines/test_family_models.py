"""Each family, on a tiny random model: it is served, calls a tool, trains, and the engine follows the learner."""

import functools
import json
import math
import re
from pathlib import Path
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from lightning_rl.config import Settings
from lightning_rl.engines import families, template
from lightning_rl.engines.modeling.loading import load_model
from lightning_rl.errors import InputError
from lightning_rl.gateway.requests import NEUTRAL, for_engine
from lightning_rl.learning.learner import checkpoints
from lightning_rl.learning.learner.attention import cpu
from lightning_rl.learning.learner.learner import Learner
from lightning_rl.learning.learner.merge import write_merged
from lightning_rl.records import PolicyVersion, Sample
from lightning_rl.system.wire import Assembler
from support.command import http
from support.engines import KEY
from support.families import ARGUMENTS, FAMILIES, THOUGHT, TOOLS, write_family
from support.family_engines import embedded_engine, vllm_engine
from support.reference import learner_for, packed, relative_error, row_logprobs, totals, unpacked

QUESTION = [{"role": "system", "content": "Sail."}, {"role": "user", "content": "When is high water?"}]
HEALTHY_GAP = {"float32": 2e-4, "bfloat16": 0.1}
MOST_UNLIKE = ("qwen2.5", "qwen3.5-moe", "gpt-oss", "gemma4")
"""CI tries these on vLLM, and every family on the embedded engine."""


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return functools.cache(lambda name: write_family(tmp_path_factory.mktemp(name), FAMILIES[name]))


class Served:
    """An engine, as the gateway and the loop use it."""

    def __init__(self, url, model, run_dir):
        self._url, self._model, self._run_dir = url, str(model), run_dir

    def _post(self, path, body):
        reply = http(self._url + path, body, headers={"Authorization": f"Bearer {KEY}"})
        assert reply.status == 200, reply.text
        return reply.text

    def publish(self, version):
        [folder] = version.adapters.values()
        self._model = f"version-{version.number}"
        self._post("/v1/load_lora_adapter", {"lora_name": self._model, "lora_path": str(self._run_dir / folder)})

    def ask(self, messages, decoding, **chat):
        body = for_engine({"messages": messages} | chat, self._model, NEUTRAL | decoding)
        text = self._post("/v1/chat/completions", body)
        if not chat.get("stream"):
            return json.loads(text)
        assembler = Assembler()
        for chunk in re.findall(r"^data: (\{.*)", text, re.M):
            assembler.add(json.loads(chunk))
        return assembler.completion()

    def sample(self, role):
        """A group, whose prompt is longer than any window."""
        story = [{"role": "user", "content": "Tell of a lighthouse, its keeper, and a storm in the night."}]
        reply = self.ask(story, {"max_tokens": 12, "ignore_eos": True, "seed": 1}, n=4)
        return [
            Sample(
                prompt_ids=reply["prompt_token_ids"],
                response_ids=choice["token_ids"],
                logprobs=[entry["logprob"] for entry in choice["logprobs"]["content"]],
                advantage=choice["index"] - 1.5,
                weight=0.1,
                role=role,
            )
            for choice in reply["choices"]
        ]


def gap(learner, samples, role):
    return fmean(abs(a - b) for each in samples for a, b in zip(learner.score(each, role), each.logprobs, strict=True))


def teach(learner, sample):
    """Until greedy decoding must give the reply."""
    for _ in range(30):
        for _ in range(5):
            learner.imitate([sample])
        if min(learner.score(sample, sample.role)) > math.log(0.8):
            return
    pytest.fail("The adapter did not learn the call.")


def go_through_a_run(family, model, url, run_dir, dtype):
    settings = Settings(model=str(model), dtype="float32", learner={"device": "cpu", "learning_rate": 5e-3})
    learner, engine = Learner(settings, run_dir, PolicyVersion(0)), Served(url, model, run_dir)
    tokenizer, [role], healthy = AutoTokenizer.from_pretrained(model), settings.roles, HEALTHY_GAP[dtype]

    group = engine.sample(role)
    version, figures = learner.step(group, totals(group))
    assert figures["logprob_gap"] < healthy
    assert figures["tokens_packed"] <= len(group[0].prompt_ids) + 4 * 11
    engine.publish(version)
    group = engine.sample(role)
    adapted, ignored = gap(learner, group, role), gap(learner, group, None)
    assert adapted < healthy and ignored > max(0.1, 5 * adapted)

    # A random model writes a call once it has been taught to.
    options = {"tools": TOOLS, "reasoning_effort": "high"}
    prompt = engine.ask(QUESTION, {"max_tokens": 1}, **options)["prompt_token_ids"]
    written = tokenizer.encode(family.call, add_special_tokens=False)
    teach(learner, Sample(prompt_ids=prompt, response_ids=written, role=role))
    engine.publish(learner.save(2))
    for stream in (False, True):
        [choice] = engine.ask(QUESTION, {"temperature": 0, "max_tokens": 99}, stream=stream, **options)["choices"]
        message = choice["message"]
        assert (choice["token_ids"], choice["finish_reason"]) == (written, "tool_calls"), message
        [call] = message["tool_calls"]
        assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("tides", ARGUMENTS)
        assert (message.get("reasoning") or "").strip() == (THOUGHT if THOUGHT in family.call else "")
        assert not (message.get("content") or "").strip()

    later = [message, {"role": "tool", "tool_call_id": call["id"], "content": "06:40"}]
    later += [{"role": role, "content": f"word{n}"} for n, role in enumerate(["user", "developer", "user"])]
    shown = tokenizer.decode(engine.ask(QUESTION + later, {"max_tokens": 1}, **options)["prompt_token_ids"])
    assert re.search("Tides.*Brest.*06:40.*word0.*word1.*word2", shown, re.S)


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if not family.not_embedded])
def test_a_family_trains_on_the_embedded_engine(name, model_of, tmp_path):
    with embedded_engine(model_of(name)) as url:
        go_through_a_run(FAMILIES[name], model_of(name), url, tmp_path, "float32")


@pytest.mark.vllm
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in MOST_UNLIKE else [pytest.mark.slow]) for name in FAMILIES]
)
def test_a_family_trains_on_vllm(name, quick_starts, tmp_path):
    family = FAMILIES[name]
    model = write_family(tmp_path / "model", family, for_vllm=True)
    with vllm_engine(model, family, tmp_path, quick_starts) as url:
        go_through_a_run(family, model, url, tmp_path, family.vllm_dtype)


def branching_calls():
    """Two prompts. The longer forks twice on its way, and at its end."""
    trunk = [(7 * n) % 250 + 1 for n in range(90)]
    prompts = [trunk, trunk, trunk[:70], [*trunk[:20], 5], [9, 8]]
    return [
        Sample(prompt_ids=prompt, response_ids=[n + 1, 3, 4], logprobs=[-9.0] * 3, advantage=n - 1.5, weight=0.1)
        for n, prompt in enumerate(prompts)
    ]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_familys_tree_gives_the_gradient_of_its_own_rows_and_only_to_the_language_model(name, model_of, tmp_path):
    learner, samples = (
        learner_for(model_of(name), tmp_path, token_budget=32, gradient_checkpointing=True),
        branching_calls(),
    )
    assert learner.policy.kernel is cpu.kernel, learner.policy.unpacked_reason
    figures, gradient = packed(learner, samples)
    assert figures.tokens_packed == 90 + 1 + 2 + 5 * 2
    assert relative_error(gradient, unpacked(learner, samples)[1]) < 2e-4

    version = learner.save(1)
    [adapter] = version.adapters.values()
    names = list(load_file(tmp_path / adapter / "adapter_model.safetensors"))
    assert [name for name in names if re.search(r"expert|router|\.gate\.|vis|projector", name)] == []
    settings = Settings(model=str(model_of(name)), dtype="float32", learner={"device": "cpu"})
    assert Learner(settings, tmp_path, version).policy.parameters.keys() == learner.policy.parameters.keys()


@pytest.mark.parametrize("name", ["gpt-oss", "qwen3.5", "glm4.5", "mistral3"])
def test_a_merged_export_computes_as_the_adapter_does(name, model_of, tmp_path):
    learner, [sample, *_] = learner_for(model_of(name), tmp_path), branching_calls()
    [(role, adapter)] = learner.save(1).adapters.items()
    write_merged(str(model_of(name)), None, tmp_path / adapter, "", tmp_path / "merged")
    merged = load_model(str(tmp_path / "merged"), "cpu", torch.float32)
    expected = learner.score(sample, role)
    assert row_logprobs(merged, sample.prompt_ids, sample.response_ids).tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("weights", ["lora", "full"])
@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4"])
def test_a_family_trains_in_bfloat16(name, weights, model_of, tmp_path):
    exact, rough = (learner_for(model_of(name), tmp_path, dtype, weights=weights) for dtype in ("float32", "bfloat16"))
    assert rough.policy.kernel is cpu.kernel, rough.policy.unpacked_reason
    assert not any("vis" in name for name in rough.policy.parameters)
    expected = packed(exact, branching_calls())[1]
    as_tree, as_rows = (relative_error(way(rough, branching_calls())[1], expected) for way in (packed, unpacked))
    assert as_tree < 1.5 * as_rows


def test_weights_in_memory_keep_the_router_in_float32_and_a_pass_keeps_no_copies_of_weights(model_of, tmp_path):
    policy = learner_for(model_of("glm4.5"), tmp_path, "bfloat16", weights="full").policy
    version = checkpoints.put_in_memory(policy, tmp_path / "memory", 1)
    tensors = load_file(tmp_path / "memory" / version.weights / "model.safetensors")
    exact = {name.split(".mlp.")[-1] for name, tensor in tensors.items() if tensor.dtype == torch.float32}
    assert exact == {"gate.weight", "gate.e_score_correction_bias"}
    with policy.acting_as("policy"):
        assert not torch.is_autocast_cache_enabled()


def test_what_stops_a_family_is_said_with_the_way_out(model_of, tmp_path):
    with pytest.raises(InputError, match=r"linear attention.*--engine vllm"), embedded_engine(model_of("qwen3.5")):
        pass
    with pytest.raises(InputError, match=r"quantised.*LoRA"):
        learner_for(model_of("gpt-oss"), tmp_path, weights="full")
    with pytest.raises(InputError, match="--max-context above 64"):
        families.vllm_flags(str(model_of("phi4")), 64)


def test_the_manuals_table_is_that_of_these_tests():
    rows = [
        "| Family | Traits tested | Tool parser | Reasoning parser | Embedded engine | vLLM on a CPU |",
        "|---" * 6 + "|",
    ]
    for family in FAMILIES.values():
        parsers = [f"`{name}`" if name else "" for name in template.parsers(template.adapted(family.template_text))]
        on_vllm = "Passes" + (", in bfloat16" if family.vllm_dtype == "bfloat16" else "")
        cells = [family.title, family.traits, *parsers, family.not_embedded or "Passes", on_vllm]
        rows.append("| " + " | ".join(cells) + " |")
    table = "\n".join(rows)
    assert f"\n\n{table}\n\n" in (Path(__file__).parents[2] / "docs/models.md").read_text(), f"Write this:\n{table}"
