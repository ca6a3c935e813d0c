"""The plan of memory, from a model's configuration and the length of its calls."""

import json
import sys

import pytest

from lightning_rl.config import Settings
from lightning_rl.engines import launch, memory

ATTENTION = {"num_attention_heads": 32, "head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 131072}
QWEN3_4B = ATTENTION | {
    "hidden_size": 2560,
    "num_hidden_layers": 36,
    "num_key_value_heads": 8,
    "intermediate_size": 9728,
}
QWEN3_8B = QWEN3_4B | {"hidden_size": 4096, "intermediate_size": 12288, "tie_word_embeddings": False}
QWEN3_30B_A3B = QWEN3_8B | {"hidden_size": 2048, "num_hidden_layers": 48, "num_key_value_heads": 4}
QWEN3_30B_A3B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
H100 = {"0": 79.6}


def with_vllm(**values):
    return Settings(model="m", **values | {"vllm": {"command": sys.executable, **values.get("vllm", {})}})


def planned(config, longest_seen=0, gpus=H100, **values):
    settings = with_vllm(**values)
    return memory.estimate(config, settings, launch.place(settings, True, list(gpus)), gpus, True, longest_seen)


@pytest.mark.parametrize(("config", "published"), [(QWEN3_4B, 4.02e9), (QWEN3_8B, 8.19e9), (QWEN3_30B_A3B, 30.5e9)])
def test_parameters_are_counted_from_the_configuration_alone(config, published):
    assert planned(config).parameters == pytest.approx(published, rel=0.01)


def test_taking_turns_fits_a_model_that_does_not_fit_side_by_side():
    assert planned(QWEN3_30B_A3B).fits
    assert not planned(QWEN3_30B_A3B, staleness=1).fits


def test_the_longest_call_so_far_decides_the_plan():
    short, long, too_long = (planned(QWEN3_8B, length, {"0": 24}) for length in (2000, 14_000, 100_000))
    assert (short.fits, long.fits, too_long.fits) == (True, True, False)
    assert long.token_budget < short.token_budget and long.longest_call >= 14_000
    assert planned(QWEN3_8B, 14_000, {"0": 24}, learner={"token_budget": 16384}).token_budget == 16384
    assert planned(QWEN3_8B, 100_000, max_context=4096).length == 4096


def test_a_call_that_is_skipped_anyway_costs_the_others_nothing():
    usual = planned(QWEN3_8B, 8000, {"0": 24})
    assert planned(QWEN3_8B, 14_000, {"0": 24}, learner={"max_call_tokens": 8000}).token_budget == usual.token_budget
    too_long = planned(QWEN3_8B, 130_000, {"0": 24})
    assert (too_long.token_budget, too_long.is_hopeless) == (usual.token_budget, False)
    assert planned(QWEN3_30B_A3B, gpus={"0": 24}).is_hopeless


def test_sizes_that_gemma_3_leaves_out_and_latent_attention_are_known():
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    assert planned({"text_config": text}).parameters == pytest.approx(3.88e9, rel=0.01)
    latent = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 192, "v_head_dim": 256}
    shape = memory.Shape.of(QWEN3_8B | latent)
    assert (shape.cached, shape.cached_by_vllm) == (36 * 32 * 512, 36 * 576)


def test_an_engine_on_a_node_must_fit_too():
    settings, gpus = with_vllm(learner={"ranks": 8, "parallel": "fsdp"}), dict.fromkeys("01234567", 40)
    placement = launch.place(settings, True, list(gpus), [launch.Machine(["0"], True)])
    found = memory.estimate(QWEN3_30B_A3B, settings, placement, gpus, True)
    assert found.learner < found.learner_room and found.engine > found.engine_room


def test_each_remedy_is_one_that_makes_it_fit():
    def remedies(config, **values):
        return memory.remedies(config, with_vllm(**values), True, planned(config, **values), H100)

    assert remedies(QWEN3_8B, learner={"weights": "full"}) == [
        "--set learner.weights=lora",
        "3 such GPUs with learner.ranks=2, learner.parallel=fsdp",
    ]
    assert [words.split(" with")[0] for words in remedies(QWEN3_30B_A3B, staleness=1)] == [
        "--staleness 0",
        "2 such GPUs",
    ]


def test_doctor_says_what_to_change_before_it_needs_any_weights(project):
    project.write("model/config.json", json.dumps(QWEN3_8B))
    project.write("model/chat_template.jinja", "{% for m in messages %}{{ m.role }}{{ m.content }}{% endfor %}")
    project.write("bin/nvidia-smi", "#!/bin/sh\necho '0, GPU-a, 81559'").chmod(0o755)
    flags = ["--model", "model", "--set", f"vllm.command={sys.executable}", "--set", "learner.weights=full"]
    env = {"PATH": f"{project.folder}/bin:{project.env['PATH']}", "CUDA_VISIBLE_DEVICES": "0"}
    said = project.run("doctor", *flags, env=env, code=2).stderr
    assert "8.2B parameters" in said and "learner.weights=lora" in said and "3 such GPUs" in said
