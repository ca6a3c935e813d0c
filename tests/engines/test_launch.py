import itertools
import sys

import pytest

from lightning_rl import InputError
from lightning_rl.config import Settings
from lightning_rl.engines import launch, memory, template

EIGHT = list("01234567")
QWEN3_4B = {
    "hidden_size": 2560,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "intermediate_size": 9728,
    "vocab_size": 151936,
}


def with_vllm(**values):
    return Settings(model="m", **values | {"vllm": {"command": sys.executable, **values.get("vllm", {})}})


@pytest.mark.parametrize(
    ("settings", "gpus", "kind", "replicas", "learner"),
    [
        (with_vllm(), [], "embedded", [[]], []),
        (Settings(vllm={"command": "not-installed"}), ["0"], "embedded", [["0"]], ["0"]),
        (with_vllm(), ["0"], "vllm", [["0"]], ["0"]),
        (with_vllm(), EIGHT, "vllm", [[gpu] for gpu in "0123456"], ["7"]),
        (with_vllm(gpus="2,5"), EIGHT, "vllm", [["2"]], ["5"]),
        (with_vllm(gpus="5", vllm={"tensor_parallel": 2}), EIGHT, "vllm", [["0", "1"], ["2", "3"]], ["4"]),
        (with_vllm(engine="http://127.0.0.1:8000"), EIGHT, "attached", [], ["7"]),
    ],
)
def test_gpus_are_shared_out(settings, gpus, kind, replicas, learner):
    assert launch.place(settings, True, gpus) == launch.Placement(kind, replicas, learner)


def test_what_the_machine_lacks_is_refused():
    with pytest.raises(InputError, match="more than this machine has"):
        launch.place(with_vllm(gpus="2"), True, ["0"])
    with pytest.raises(InputError, match="would be no GPU"):
        launch.place(with_vllm(gpus="0"), True, ["0"])
    with pytest.raises(InputError, match="`vllm` extra"):
        launch.place(Settings(engine="vllm", vllm={"command": "not-installed"}), True, [])


def test_gpus_are_found_within_the_users_own_choice(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '0, GPU-a, 81920'; echo '1, GPU-b, 24576'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert launch.gpus() == {"0": 80, "1": 24}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-b")
    assert launch.gpus() == {"GPU-b": 24}


@pytest.mark.parametrize(
    ("weights", "gpus", "dtype"), [("lora", ["0"], "auto"), ("lora", [], "float32"), ("full", ["0"], "float32")]
)
def test_float32_never_reaches_vllms_lora_kernels_on_a_gpu(tmp_path, weights, gpus, dtype):
    (tmp_path / "template").write_text("")
    settings = with_vllm(engine="vllm", dtype="float32", learner={"weights": weights})
    command = launch.vllm_command(settings, launch.place(settings, True, gpus), tmp_path / "template", 1)
    assert command[command.index("--dtype") + 1] == dtype


def test_the_users_flags_override_ours_but_not_the_address(tmp_path):
    (tmp_path / "template").write_text("{{ tools }} <tool_call> <think> enable_thinking")
    settings = with_vllm(
        staleness=2, learner={"lora_rank": 24}, vllm={"args": ["--dtype", "half", "--host", "0.0.0.0"]}
    )
    command = launch.vllm_command(settings, launch.place(settings, True, ["0"]), tmp_path / "template", 1)
    last = dict(itertools.pairwise(command))
    expected = {
        "--dtype": "half",
        "--host": "127.0.0.1",
        "--max-lora-rank": "32",
        "--max-loras": "4",
        "--max-model-len": "auto",
        "--gpu-memory-utilization": "0.4",
        "--tool-call-parser": "hermes",
        "--reasoning-parser": "qwen3",
    }
    assert {flag: last[flag] for flag in expected} == expected


@pytest.mark.parametrize(
    ("family", "parsers"),
    [
        ("qwen2_5", ("hermes", None)),
        ("qwen3", ("hermes", "qwen3")),
        ("qwen3_5_think", ("qwen3_xml", "qwen3")),
        ("llama3_1", ("llama3_json", None)),
        ("llama3_2", ("llama3_json", None)),
        ("gptoss", ("openai", "openai_gptoss")),
    ],
)
def test_parsers_are_chosen_by_the_familys_real_template(family, parsers):
    from trl import chat_template_utils

    text = getattr(chat_template_utils, f"{family}_chat_template")
    assert template.parsers(text) == parsers
    assert template.parsers(template.adapted(text)) == parsers


def test_memory_is_estimated_from_the_configuration_alone():
    def estimate(**learner):
        settings = with_vllm(learner=learner)
        return memory.estimate(QWEN3_4B, settings, launch.place(settings, True, ["0"]), {"0": 40}, True)

    assert estimate().parameters == pytest.approx(4.02e9, rel=0.01)
    assert (estimate().fits, estimate(weights="full").fits) == (True, False)
