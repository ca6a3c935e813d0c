"""Real Ray clusters on loopback."""

import pytest

from cluster_chaos import Run
from support.cluster import listening
from support.command import eventually

AGENT = """
import json, os, sys, time, urllib.request

body = json.dumps({"messages": [{"role": "user", "content": sys.argv[1]}]}).encode()
for _ in range(2):
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    answered = json.load(urllib.request.urlopen(request))["id"]
    with open(os.environ["LEDGER"], "a") as ledger:
        ledger.write(answered + " " + os.environ["OPENAI_BASE_URL"] + "\\n")
    time.sleep(1.5)
"""


@pytest.mark.own_processes
def test_a_local_cluster_gives_the_agents_folder_and_a_gpu_keeps_to_loopback_and_replaces_a_lost_worker(
    project, engine
):
    project.tasks(4)
    project.write(".gitignore", "data")
    project.write("data", "shipped")
    wait = f"while not os.path.exists({str(project.folder / 'go')!r}): __import__('time').sleep(0.05)"
    agent = project.agent(f"ask(open('data').read() + os.environ['CUDA_VISIBLE_DEVICES'])\n{wait}\nprint(os.getcwd())")
    flags = [f"--set=runner.{each}" for each in ("backend=ray", "workers=1", "lease_seconds=6", "gpus=1")]
    project.env |= {"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}', "CUDA_VISIBLE_DEVICES": "5,6"}  # Ray only counts them
    run = project.start("eval", "--engine", engine.url, "--tasks", "tasks.jsonl", "--json", *flags, *agent)
    eventually(lambda: len(engine.requests) == 4 or run.poll() is not None, 180)
    assert listening(project.processes()) == {"127.0.0.1"}, run.log.read_text()
    assert not project.processes("dashboard/dashboard.py")
    (worker,) = {each.parent() for each in project.processes("forkserver") if "ray::" in each.parent().cmdline()[0]}
    worker.kill()
    eventually(lambda: len(engine.requests) == 8, 120)
    project.write("go", "")
    assert project.finish(run).json["completed"] == 4
    assert {body["messages"][0]["content"] for body in engine.requests} == {"shipped5"}
    assert all("working_dir" in each["answer"] for each in project.export("episodes") if each["status"] == "completed")


@pytest.mark.own_processes
@pytest.mark.slow
def test_killing_a_node_and_a_gateway_loses_nothing(project, database, tiny_model):
    project.tasks(10)
    project.write("agent/agent.py", AGENT)
    project.write("agent/reward.py", "def score(episode): return episode.calls[0].response_ids[0] % 5")
    file = project.write("agent/run.toml", 'command = ["python", "agent.py", "{question}"]\nreward = "reward.py:score"')
    flags = ["--model", tiny_model(), "--engine", "embedded", "--dtype", "float32", "--max-tokens", 3, "--steps", 3]
    sizes = ["--tasks", "tasks.jsonl", "--batch-size", 4, "--group-size", 4, "--concurrency", 16]
    own = ["--set=learner.parallel=fsdp", "--set=runner.workers=3"]  # more than the node that survives has room for
    result = Run(project, database).train(file, *flags, *sizes, *own)
    assert result["trained_episodes"] == 48 and result["acknowledged_rewards"]
    assert result["tried_again"].keys() == {"its worker", "its gateway was lost"}
