"""Real engines, real models and the real command."""

import json
import re
import shlex
import shutil
from contextlib import closing

import pytest
import torch
from transformers import AutoModelForCausalLM

from lightning_rl.observe.dashboard import views
from lightning_rl.store import Store
from support.engines import VLLM_ENV, vllm_flags
from support.reference import row_logprobs


def letters(text):
    """A random model also samples special tokens and parts of characters, which a reply leaves out or replaces."""
    return re.sub(r"<\|\w+\|>|[^a-zA-Z0-9]", "", text)


def gap(model, line):
    with torch.no_grad():
        expected = row_logprobs(model, line["prompt_ids"], line["response_ids"])
    return (expected - torch.tensor(line["logprobs"])).abs().max()


@pytest.mark.parametrize(
    ("engine_kind", "weights", "temperature"),
    [
        ("embedded", "lora", 0.6),
        ("embedded", "full", 1),
        pytest.param("vllm", "lora", 0.6, marks=[pytest.mark.vllm, pytest.mark.own_processes]),
        pytest.param("vllm", "full", 1, marks=[pytest.mark.vllm, pytest.mark.slow]),
    ],
)
def test_updates_reach_the_engine_and_the_gap_stays_near_zero(project, tiny_model, engine_kind, weights, temperature):
    model = shutil.copytree(tiny_model("tied"), project.folder / "model")
    shipped = {"do_sample": True, "top_k": 2, "temperature": 0.3, "repetition_penalty": 1.3, "eos_token_id": 257}
    (model / "generation_config.json").write_text(json.dumps(shipped))
    project.tasks(40)
    project.write("reward.py", "def low_ids(episode): return sum(i < 128 for i in episode.calls[0].response_ids) / 4")
    result = project.run(
        *("train", "--model", model, "--tasks", "tasks.jsonl", "--reward", "reward.py:low_ids", "--dtype", "float32"),
        *(vllm_flags() if engine_kind == "vllm" else ["--engine", "embedded"]),
        *("--steps", 10, "--batch-size", 4, "--max-tokens", 4, "--max-context", 512, "--json"),
        *(
            "--set",
            f"learner.weights={weights}",
            "--set",
            f"temperature={temperature}",
            "--set",
            "learner.learning_rate=3e-3",
        ),
        *project.agent("ask(sys.argv[1], temperature=0)"),
        env=VLLM_ENV,
    )
    steps, evals = result.json["steps"], result.json["evals"]
    # vLLM is not seeded. By chance a late step's rewards are all equal, and it then makes no version and has no gap.
    gaps = [step["logprob_gap"] for step in steps if step["groups_with_signal"]]
    assert len(gaps) >= 3 and max(gaps) < 1e-3
    assert all(step["tokens_packed"] < step["tokens_flat"] / 3 for step in steps)
    if engine_kind == "embedded":  # ten small unseeded steps are too noisy for a threshold
        assert len(gaps) == 10
        assert steps[-1]["reward"] > steps[0]["reward"] + 0.15
    assert [(entry["step"], entry["policy_version"]) for entry in evals] == [(0, 0), (10, len(gaps))]
    assert result.json["best"]["policy_version"] in (0, len(gaps)) and evals[-1]["interval"]
    assert (project.run_dir / "reward.png").read_bytes().startswith(b"\x89PNG")
    assert not project.processes()
    assert ("seed" in project.export()[0]["sampling"]) == (engine_kind == "embedded")

    # The dashboard's tokens are those that the engine sampled, with their text and their probabilities.
    with closing(Store(project.run_dir)) as store:
        for line in [line for line in project.export() if line["phase"] == "train"][:50]:
            shown = views.episode(store, {"id": line["episode_id"]})
            texts, logprobs = zip(*shown["episode"]["calls"][0]["tokens"], strict=True)
            assert shown["has_tokenizer"] and sum(logprobs) == pytest.approx(sum(line["logprobs"]))
            assert letters(line["response"]["content"] or "") in letters("".join(texts))

    # What is exported is the model that the engine last answered with, and that is no longer the base model.
    last = project.export()[-1]
    command = shlex.split(project.run("export", "run", "--format", "merged", "--out", "merged").stdout)
    assert command[:3] == ["vllm", "serve", str(project.folder / "merged")]
    assert gap(AutoModelForCausalLM.from_pretrained(project.folder / "merged"), last) < 1e-3
    assert gap(AutoModelForCausalLM.from_pretrained(model), last) > 0.1
    if (engine_kind, weights) == ("embedded", "lora"):
        assert "--lora-modules" in project.run("export", "run", "--format", "adapter", "--out", "adapter").stdout
        assert gap(AutoModelForCausalLM.from_pretrained(project.folder / "adapter"), last) < 1e-3
        with project.serve() as served:
            reply = served.chat(last["messages"][0]["content"], temperature=0, max_tokens=4, return_token_ids=True)
        assert reply.json["choices"][0]["token_ids"] == last["response_ids"]


def test_the_starter_agent_learns_on_held_out_tasks(project):
    project.run("init")
    evals = project.finish(project.start("train", "--steps", 8, "--json"), seconds=1500).json["evals"]
    assert evals[-1]["reward"] > evals[0]["reward"] + 0.1
    assert "already exists" in project.run("init", code=2).stderr
