"""Engines and ranks on other machines, which are namespaces that share no loopback and no folder with the run."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lightning_rl.store import Store, exists
from support.command import eventually, free_port, http
from support.namespaces import KEY, Network
from support.reference import relative_error

REWARD = "def low_ids(episode): return sum(i < 128 for i in episode.calls[0].response_ids) / 4"


@pytest.fixture
def network(project):
    with contextlib.closing(Network()) as made:
        project.prefix, project.env["LIGHTNING_RL_API_KEY"] = made.trainer, KEY
        yield made


@pytest.fixture
def training(project, tiny_model):

    shutil.copytree(tiny_model("tied"), project.folder / "model")
    project.tasks(12)
    project.write("reward.py", REWARD)

    def command(*flags):
        return [
            *("train", "--model", "model", "--tasks", "tasks.jsonl", "--reward", "reward.py:low_ids", "--json"),
            *("--dtype", "float32", "--batch-size", 2, "--group-size", 4, "--max-tokens", 4, "--max-context", 512),
            *flags,
            *project.agent(),
        ]

    return command


def steps_taken(run_dir):
    if not exists(run_dir):
        return 0
    with contextlib.closing(Store(run_dir)) as store:
        return len(store.state.steps.read())


def weights(folder):
    tensors = load_file(folder / "model.safetensors")
    return torch.cat([tensors[name].flatten() for name in sorted(tensors) if name != "lm_head.weight"])


@pytest.mark.slow
def test_ranks_in_two_namespaces_make_one_ranks_update_and_a_third_serves_it(project, network, training):
    nodes = [network.start_node(network.add_machine(), [project.folder], project.env) for _ in range(2)]
    full = ["--steps", 3, "--set=learner.weights=full", "--set=learner.learning_rate=1e-3"]
    spread = ["--set=learner.ranks=2", "--set=learner.parallel=fsdp", "--set=learner.checkpoint_minutes=60"]
    result = project.run(*training(*full, *spread, *(f"--nodes={node.url}" for node in nodes)))
    assert f"On {nodes[0].url}: 1 of the learner's ranks, and 0 engines" in result.stderr
    assert f"On {nodes[1].url}: 0 of the learner's ranks, and 1 engines" in result.stderr
    assert result.json["policy_version"] == 3 and max(step["logprob_gap"] for step in result.json["steps"]) < 1e-3
    # The second version reached the engine without any disk.
    assert sorted(os.listdir(project.run_dir / "versions")) == ["1", "3"]
    eventually(lambda: not any(Path(node.folder, "copies").exists() for node in nodes))

    project.run(*training(*full, "--run-dir", "alone"))
    start, alone = weights(project.folder / "model"), weights(project.folder / "alone/versions/3/weights")
    assert relative_error(weights(project.run_dir / "versions/3/weights") - start, alone - start) < 1e-3


@pytest.mark.slow
def test_a_run_outlives_an_engines_node_and_resumes_without_a_ranks(project, network, training):
    nodes = [network.start_node(network.add_machine(), [project.folder], project.env) for _ in range(3)]
    run = project.start(*training("--steps", 10_000, "--set=learner.ranks=2", *(f"--nodes={n.url}" for n in nodes)))

    def goes_on(steps):
        wanted = steps_taken(project.run_dir) + steps
        eventually(lambda: run.poll() is not None or steps_taken(project.run_dir) >= wanted, 600)
        assert run.poll() is None, run.log.read_text()

    goes_on(1)
    nodes[2].kill()
    eventually(lambda: f"on {nodes[2].url} is lost with its node" in run.log.read_text())
    goes_on(2)

    network.pull_cable(1)
    said = project.finish(run, code=1).stderr
    assert f"The node at {nodes[0].url} does not answer" in said and "lower learner.ranks" in said

    taken = steps_taken(project.run_dir)
    status = project.run(*training("--steps", taken + 1, "--set=learner.ranks=1", f"--nodes={nodes[1].url}")).json
    assert [step["step"] for step in status["steps"]] == list(range(1, taken + 2))
    assert max(step["logprob_gap"] or 0 for step in status["steps"]) < 1e-3


def test_a_node_wants_its_key_and_a_run_names_one_that_it_cannot_use(project, tiny_model):
    assert "LIGHTNING_RL_API_KEY" in project.run("node", code=2).stderr
    url = f"http://127.0.0.1:{free_port()}"
    project.tasks(1)
    command = ["eval", "--model", tiny_model(), "--tasks", "tasks.jsonl", "--nodes", url, *project.agent()]
    assert "Nodes need a key" in project.run(*command, code=2).stderr
    assert (
        "needs an idle `lightning-rl node`" in project.run(*command, env={"LIGHTNING_RL_API_KEY": KEY}, code=1).stderr
    )

    node = project.start("node", "--port", url.rpartition(":")[2], env={"LIGHTNING_RL_API_KEY": KEY})
    eventually(lambda: "waits at" in node.log.read_text())
    assert "the same LIGHTNING_RL_API_KEY" in project.run(*command, env={"LIGHTNING_RL_API_KEY": "x"}, code=2).stderr
    assert http(f"{url}/runs/any/ranks", json.dumps({}).encode()).status == 401
