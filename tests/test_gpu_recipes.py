"""The recipes in examples/gpu, as far as they go without a GPU. The model is scripted, and the rows are our own."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_rl.commands.settings import resolve
from lightning_rl.commands.settings_files import read_file
from lightning_rl.engines import launch
from support.coding import harbor_task, install_coding_agents, require_bubblewrap, shell_user
from support.scripts import question

RECIPES = Path(__file__).parents[1] / "examples/gpu"
FILES = {"gsm8k/lightning-rl.toml": 1, "coding/lightning-rl.toml": 1, "one-gpu.toml": 1, "eight-gpus.toml": 8}
PROBLEMS = {  # each one's worked answer, and the model's reply
    "Ana has 5 boxes of 250 figs. How many figs?": (
        "5 * 250 = <<5*250=1250>>1250\n#### 1,250",
        "5 * 250\n#### 1250\nDone.",
    ),
    "Bo has 3 hats and loses 1. How many are left?": ("3 - 1 = <<3-1=2>>2\n#### 2", "He has 2, so\n#### 3"),
}


def test_every_recipe_is_tested():
    assert {str(file.relative_to(RECIPES)) for file in [*RECIPES.glob("*.toml"), *RECIPES.glob("*/*.toml")]} == {*FILES}


@pytest.mark.parametrize(("file", "gpus"), FILES.items())
def test_the_settings_are_accepted_and_use_all_their_gpus(file, gpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = resolve("train", read_file(RECIPES / file), {"vllm": {"command": sys.executable}})
    placement = launch.place(settings, True, list("01234567"))
    used = {gpu for process in (placement.learner, *placement.replicas) for gpu in process}
    assert (placement.kind, len(used)) == ("vllm", gpus)


def evaluate(project, engine, *flags):
    own = ["--engine", engine.url, "--model", engine.model, "--set", "learner.device=cpu"]
    return project.run("eval", "lightning-rl.toml", *own, "--json", *flags).json


def test_gsm8k_is_prepared_and_only_the_right_final_number_scores(project, engine):
    for name in ("agent.py", "prepare.py", "lightning-rl.toml"):
        shutil.copy(RECIPES / "gsm8k" / name, project.folder)
    rows = "".join(json.dumps({"question": text, "answer": worked}) + "\n" for text, (worked, _) in PROBLEMS.items())
    for name in ("train.jsonl", "test.jsonl"):
        project.write(f"source/{name}", rows)
    subprocess.run([sys.executable, "prepare.py", "--from", "source"], cwd=project.folder, check=True)
    engine.script = lambda body: PROBLEMS[question(body).partition("\n")[0]][1]
    assert evaluate(project, engine, "--eval-tasks", "test.jsonl")["scored"] == 2
    assert {each["task_id"]: each["reward"] for each in project.export("episodes")} == {"0": 1, "1": 0}
    assert {body["max_tokens"] for body in engine.requests} == {1024}


@pytest.mark.frameworks
def test_the_coding_agent_solves_a_task_folder_in_its_sandbox(project, engine):
    require_bubblewrap()
    install_coding_agents(project)
    shutil.copy(RECIPES / "coding/lightning-rl.toml", project.folder)
    for split in ("train", "dev"):
        harbor_task(project, folder=f"tasks/{split}")
    engine.script = shell_user("echo 42 > answer.txt")
    assert evaluate(project, engine)["reward"] == 1 and len(engine.requests) == 3
