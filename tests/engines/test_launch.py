import itertools
import sys

import pytest

from lightning_rl import InputError
from lightning_rl.config import Settings
from lightning_rl.engines import launch, template

EIGHT = list("01234567")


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
    placement = launch.place(settings, True, gpus)
    assert (placement.kind, placement.replicas, placement.learner) == (kind, replicas, learner)


def test_the_learner_fills_machines_in_order_and_engines_take_the_rest():
    def layout(gpus, nodes, learns=True, **values):
        placement = launch.place(with_vllm(**values), learns, gpus, [launch.Machine(own, True) for own in nodes])
        return [(placement.learner, placement.replicas), *((each.learner, each.replicas) for each in placement.nodes)]

    two = ["0", "1"]
    assert layout(two, [two, two], learner={"ranks": 3}) == [(two, []), (["1"], [["0"]]), ([], [["0"], ["1"]])]
    assert layout(two, [two], vllm={"tensor_parallel": 2}) == [(["1"], []), ([], [two])]
    assert layout(two, [two], learner={"ranks": 4}) == [(two, [["0"], ["1"]]), (two, [])]
    assert layout([], [two], learns=False) == [([], []), ([], [["0"], ["1"]])]
    with pytest.raises(InputError, match="only 4 GPUs"):
        layout(two, [two], learner={"ranks": 5})
    with pytest.raises(InputError, match="first rank"):
        layout([], [two])
    with pytest.raises(InputError, match="not installed on http://gpu2:8770"):
        launch.place(with_vllm(nodes="http://gpu2:8770"), True, ["0"], [launch.Machine(two, False)])


@pytest.mark.parametrize(
    ("values", "share", "sleeps"),
    [({}, "0.85", True), ({"staleness": 1}, "0.4", False), ({"vllm": {"shared_memory_fraction": 0.3}}, "0.3", False)],
)
def test_on_one_gpu_vllm_sleeps_only_in_a_synchronous_run(tmp_path, values, share, sleeps):
    (tmp_path / "template").write_text("")
    settings = with_vllm(**values)
    command = launch.vllm_command(settings, launch.place(settings, True, ["0"]), tmp_path / "template", 1)
    assert command[command.index("--gpu-memory-utilization") + 1] == share
    assert ("--enable-sleep-mode" in command) == sleeps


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
