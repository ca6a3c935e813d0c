import fcntl
import json
import os
import re
import subprocess
import sys
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from lightning_rl import Call, Episode, InputError, Reward
from lightning_rl.engines.adaptation import adapted
from lightning_rl.learning import demonstrations
from lightning_rl.learning.learner.encoding import encoded
from lightning_rl.learning.warm_start import split
from lightning_rl.records import Phase, Status
from lightning_rl.store import Store
from support.command import eventually
from support.scripted import Say
from support.scripts import in_turn
from support.tiny import END, TEMPLATE

TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]


def test_a_teachers_best_replies_are_imitated_and_training_starts_from_them(project, engine, tiny_model):
    engine.script = in_turn("42", "no")
    project.tasks(4)
    common = ["--tasks", "tasks.jsonl", "--reward", "exact", "--json", *project.agent()]
    project.run("eval", "--engine", engine.url, "--group-size", 2, *common)
    model = ["--model", tiny_model(), "--dtype", "float32"]
    tuning = ["--epochs", 30, "--set", "sft.learning_rate=5e-3", "--set", "learner.lora_rank=8"]
    assert project.run("sft", *model, "--data", "run", "--out", "warm", *tuning, "--json").json["examples"] == 4
    assert "already exists" in project.run("sft", *model, "--data", "run", "--out", "warm", code=2).stderr

    project.run_dir = project.folder / "student"
    status = project.run("train", *model, "--start-from", "warm", "--steps", 1, "--max-tokens", 4, *common).json
    assert status["evals"][0]["reward"] == 1
    assert status["steps"][0]["logprob_gap"] < 1e-3
    held_out = {line["task_id"] for line in project.export("episodes") if line["phase"] == "eval"}
    assert {f"q{task}" for task in held_out}.isdisjoint(row["prompt"][0]["content"] for row in project.export("sft"))


def test_a_killed_warm_start_resumes_on_two_ranks_to_the_same_adapter_and_reports_a_held_out_loss(project, tiny_model):
    project.tasks([{"prompt": f"q{number}", "completion": "42"} for number in range(100)])
    flags = ["--model", tiny_model(), "--dtype", "float32", "--data", "tasks.jsonl", "--json", "--epochs", 2]
    whole = project.run("sft", *flags, "--out", "whole")
    first, last = map(float, re.findall(r"Held-out loss at step (?:0|48): (.*)", whole.stderr))
    assert (whole.json["steps"], whole.json["held_out_loss"]) == (48, pytest.approx(last, abs=1e-3)) and last < first

    # A full pipe holds the command at some step, however fast the machine is.
    reading, writing = os.pipe()
    fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 4096)
    os.write(writing, b" " * 3400)
    argv = [sys.executable, "-m", "lightning_rl", "sft", *map(str, flags), "--out", "resumed"]
    with subprocess.Popen(argv, cwd=project.folder, env=project.env, stderr=writing) as process:
        eventually((project.folder / "resumed.unfinished/checkpoint.json").exists)
        process.kill()
    os.close(reading)
    os.close(writing)
    assert "other settings" in project.run("sft", *flags, "--out", "resumed", "--seed", 1, code=2).stderr
    assert "Resuming after step" in project.run("sft", *flags, "--out", "resumed", "--set=learner.ranks=2").stderr
    one, other = (load_file(project.folder / name / "adapter_model.safetensors") for name in ("whole", "resumed"))
    assert all(torch.allclose(one[name], other[name], atol=1e-3) for name in one)
    assert not list(project.folder.glob("*.unfinished"))


def test_a_conversation_is_one_batch_and_only_its_turns_past_the_limit_are_left_out(project, tiny_model):
    turns = [{"role": ("user", "assistant")[place % 2], "content": f"{place:30}"} for place in range(40)]
    flags = ["--model", tiny_model(), "--data", project.tasks([{"messages": turns}]), "--epochs", 1, "--json"]
    ran = project.run("sft", *flags, "--set", "learner.max_call_tokens=1500")
    assert ran.json["steps"] == 1
    assert "2 of the examples are longer than the 1,500 tokens of learner.max_call_tokens" in ran.stderr


def test_the_turns_of_a_conversation_are_held_out_together():
    def turn(*questions):
        return {"prompt": [{"role": "user", "content": text} for text in ("a worked example", *questions)]}

    examples = [each for number in range(120) for each in (turn(f"q{number}"), turn(f"q{number}", "Sure?"))]
    training, held_out = split(examples, 0.05, seed=0)
    assert (len(training), len({place // 2 for place in held_out}), len(held_out)) == (228, 6, 12)
    assert split(examples[:100], 0.05, seed=0) == (list(range(100)), [])


def test_trl_loads_the_sft_and_dpo_exports(project, engine, tiny_model):
    import datasets
    import trl

    engine.script = in_turn(Say("42", [("f", '{"a": 1}')]), "no")
    project.tasks(2)
    agent = project.agent(f"print(ask(sys.argv[1], tools={TOOLS}))")
    project.run(
        "eval", "--engine", engine.url, "--group-size", 2, "--tasks", "tasks.jsonl", "--reward", "exact", *agent
    )
    assert [(row["chosen"][0]["content"], row["rejected"][0]["content"]) for row in project.export("dpo")] == [
        ("42", "no")
    ] * 2
    assert len(project.export("sft", "--min-reward", 0)) == 4

    tokenizer = AutoTokenizer.from_pretrained(tiny_model(), chat_template=adapted(TEMPLATE))
    for form, trainer, config, column in [
        ("sft", trl.SFTTrainer, trl.SFTConfig, "input_ids"),
        ("dpo", trl.DPOTrainer, trl.DPOConfig, "chosen_ids"),
    ]:
        project.run("export", "run", "--format", form, "--out", f"{form}.jsonl")
        rows = datasets.Dataset.from_json(str(project.folder / f"{form}.jsonl"), cache_dir=project.folder)
        arguments = config(project.folder / "out", use_cpu=True, bf16=False, report_to=[])
        prepared = trainer(
            str(tiny_model()), args=arguments, train_dataset=rows, processing_class=tokenizer
        ).train_dataset
        assert '42<tool_call>\n{"name": "f", "arguments": {"a": 1}}' in tokenizer.decode(prepared[0][column])


def test_where_some_episodes_were_rated_the_unrated_are_not_imitated(project, gateway):
    for episode in ("good", "bad", "unrated"):
        gateway.chat(episode, episode)
    assert len(project.export("sft")) == 3
    for episode, value in (("good", 1), ("bad", 0)):
        gateway.post("/v1/rewards", {"episode_id": episode, "value": value})
    assert [row["prompt"][0]["content"] for row in project.export("sft")] == ["good"]


def test_a_file_gives_an_example_per_assistant_turn_and_only_replies_are_labels(project, tiny_model):
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    examples = demonstrations.read(project.tasks([{"messages": turns}, {"prompt": "e", "completion": "f"}]), None)
    tokenizer = AutoTokenizer.from_pretrained(tiny_model())
    labels = [encoded(tokenizer, TEMPLATE, each).response_ids for each in examples]
    assert labels == [[ord(reply), END] for reply in "bdf"]
    assert json.loads(examples[0]["tools"]) == []
    with pytest.raises(InputError, match="example 2"):
        demonstrations.read(project.tasks([{"messages": turns}, {"text": "plain"}]), None)


@pytest.fixture
def store(tmp_path):
    with closing(Store(tmp_path, True)) as opened:
        yield opened


def record(store, rewards, *replies, task="t"):
    """An episode in which each of the (agent, text) replies answered the same question."""
    episode = Episode(task_id=task, group_id=task, phase=Phase.TRAIN, status=Status.COMPLETED)
    store.add_episode(episode)
    for agent, text in replies:
        asked, response = [{"role": "user", "content": "q"}], {"role": "assistant", "content": text}
        call = Call(
            episode_id=episode.id, response_id=episode.id + text, messages=asked, response=response, agent=agent
        )
        store.add_calls([call])
    store.put_rewards(episode.id, rewards)


def imitated(store, min_reward=None):
    return [row["completion"][0]["content"] for row in demonstrations.best_calls(store, min_reward)]


def pairs(store):
    return [(row["chosen"][0]["content"], row["rejected"][0]["content"]) for row in demonstrations.preferences(store)]


def test_shaping_makes_no_wrong_answer_worth_imitating_or_preferring(store):
    for number, bonus in enumerate([0.1, 0.1, 0.1, -0.1]):
        record(store, [Reward(0), Reward(bonus, "tool-errors", shaped=True)], (None, f"wrong {number}"))
    assert imitated(store) == imitated(store, 0.05) == pairs(store) == []
    record(store, [Reward(1), Reward(-1, "overlong", shaped=True)], (None, "right"))
    assert imitated(store) == imitated(store, 1) == ["right"]
    assert pairs(store) == [("right", "wrong 0")]


@pytest.mark.parametrize("caller", ["writer", None])
def test_a_reward_that_names_the_only_agent_gives_replies_to_imitate(store, caller):
    for task in "ab":
        record(store, [Reward(1, "right", agent="writer")], (caller, task), task=task)
    assert imitated(store) == ["a", "b"]


def test_each_agent_of_a_team_is_imitated_where_it_did_well(store):
    for number, (writer, critic) in enumerate([(1, 0), (0, 1)]):
        rewards = [Reward(writer, agent="writer"), Reward(critic, agent="critic")]
        record(store, rewards, ("writer", f"w{number}"), ("critic", f"c{number}"), ("unrated", f"u{number}"))
    assert imitated(store) == ["c1", "w0"]
    assert pairs(store) == [("c1", "c0"), ("w0", "w1")]


def test_min_reward_chooses_among_a_files_rows_and_needs_a_reward_in_each(project):
    rows = [{"prompt": "q", "completion": str(n), "reward": value} for n, value in enumerate([1, "1", 0, 0])]
    assert [row["completion"][0]["content"] for row in demonstrations.read(project.tasks(rows), 0.5)] == ["0", "1"]
    for lacking in ({}, {"reward": None}, {"reward": "good"}):
        with pytest.raises(InputError, match="example 5: --min-reward needs a number"):
            demonstrations.read(project.tasks([*rows, {"prompt": "q", "completion": "a"} | lacking]), 0.5)
