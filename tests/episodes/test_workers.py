"""Episodes on other machines: leases, lost workers, and lost gateways."""

import asyncio
import shutil
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.request import Request, urlopen

import pytest

from lightning_rl.config import Settings
from lightning_rl.episodes.command import Command
from lightning_rl.episodes.remote.worker import describe_work
from lightning_rl.episodes.scoring import Scorer
from lightning_rl.store import Store
from lightning_rl.store.state import Work
from support.command import eventually, free_port
from support.gateway import stored
from support.scripted import Say

KEY = {"LIGHTNING_RL_API_KEY": "the-key-of-the-run"}
REWARD = """
import os

def score(task, answer, workdir, episode):
    assert "LIGHTNING_RL_API_KEY" not in os.environ
    return len(episode.calls) * (answer == task["Answer"] == (workdir / "said").read_text())
"""


@pytest.fixture
def remote(project, engine):
    """The flags of an evaluation on workers, and its gateway's URL."""
    project.env |= KEY
    port = free_port()
    flags = ["eval", "--engine", engine.url, "--tasks", "tasks.jsonl", "--port", port, "--json"]
    return [*flags, "--set", "runner.backend=workers", "--set", "runner.lease_seconds=6"], f"http://127.0.0.1:{port}"


def hold(engine):
    """The engine answers nothing until the returned list has an item."""
    released = []

    async def script(_):
        while not released:
            await asyncio.sleep(0.02)
        return "42"

    engine.script = script
    return released


def test_a_worker_without_torch_has_the_data_scores_there_and_follows_the_next_run(project, remote):
    flags, url = remote
    project.tasks(6)
    project.write("reward.py", REWARD)
    body = "open(sys.argv[2] + '/said', 'w').write(said := ask(open('data').read())); print(said)"
    agent = [*project.agent(body), "{workdir}"]
    project.write("there/data", "Only the worker has this.")
    for name in ("agent.py", "reward.py"):
        shutil.copy(project.folder / name, project.folder / "there")
    for name in ("torch", "transformers", "numpy", "opentelemetry", "pyarrow", "openai", "rich", "uvloop"):
        project.write(f"absent/{name}.py", "raise ImportError")
    worker = project.start("worker", "--url", url, "--directory", "there", env={"PYTHONPATH": "absent"})
    result = project.run(*flags, "--reward", "reward.py:score", "--reward", "exact", *agent).json
    assert (result["reward"], result["scored"]) == (2, 6)
    assert {tuple(each["name"] for each in line["rewards"]) for line in project.export("episodes")} == {
        ("exact", "score")
    }

    project.write("agent.py", "print('mended, but only here')")
    waiting = project.start(*flags, *agent)
    assert "differs from the trainer's" in project.finish(worker, 2).stderr
    wrong = project.run("worker", "--url", url, env={"LIGHTNING_RL_API_KEY": "wrong"}, code=2)
    assert "refuses this worker" in wrong.stderr and "worker --url " + url in waiting.log.read_text()


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_lease_is_tried_again_and_counts_once(project, engine, remote, blow):
    flags, url = remote
    project.tasks(4)
    released = hold(engine)
    run, first = project.start(*flags, "--reward", "exact", *project.agent()), project.start("worker", "--url", url)
    eventually(lambda: engine.running == 4)
    first.send_signal(blow)
    project.start("worker", "--url", url)
    eventually(lambda: len(engine.requests) == 8)
    first.send_signal(signal.SIGCONT)  # it comes back, with results that are too late
    released.append(True)
    assert project.finish(run).json.items() >= {"reward": 1, "episodes": 4, "scored": 4}.items()
    episodes = project.export("episodes")
    assert Counter((each["status"], each["reward"]) for each in episodes) == {("outage", None): 4, ("completed", 1): 4}
    assert all("was lost" in each["error"] for each in episodes if each["status"] == "outage")


def test_an_episode_longer_than_its_lease_is_kept_and_waiting_is_not_its_time(project, engine, remote):
    flags, url = remote
    project.tasks(1)
    engine.script = lambda _: Say(delay=9)
    project.start("worker", "--url", url)
    assert project.run(*flags, "--timeout", 4, "--reward", "exact", *project.agent()).json["reward"] == 1
    assert len(engine.requests) == 1


@pytest.mark.parametrize("backend", ["local", "workers"])
@pytest.mark.own_processes
def test_a_gateway_that_dies_is_started_again_and_its_episodes_are_never_scored(project, engine, backend):
    project.env |= KEY
    project.tasks(16)
    released = hold(engine)
    flags = ["--engine", engine.url, "--tasks", "tasks.jsonl", "--reward", "exact", "--json", "--set", "gateways=2"]
    run = project.start("eval", *flags, "--set", f"runner.backend={backend}", *project.agent())
    if backend == "workers":
        told = eventually(lambda: run.log.read_text().partition("--url ")[2])
        project.start("worker", "--url", told.split()[0])
    eventually(lambda: engine.running == 16)
    project.processes("gateway.server")[0].kill()
    eventually(
        lambda: len(engine.requests) > 16 and engine.running == 16 and len(project.processes("gateway.server")) == 2
    )
    released.append(True)
    assert project.finish(run).json.items() >= {"reward": 1, "episodes": 16, "failed": 0}.items()
    assert {each["error"] for each in project.export("episodes")} == {None, "its gateway was lost"}


def test_what_workers_cannot_go_with(project, engine):
    project.tasks(2)
    flags = ["--engine", engine.url, "--tasks", "tasks.jsonl", "--set", "runner.backend=workers"]
    assert "Workers need a key" in project.run("eval", *flags, *project.agent(), code=2).stderr
    assert "redaction" in project.run("eval", *flags, "--set", "redaction=patterns", *project.agent(), code=2).stderr
    assert "http://" in project.run("worker", "--url", "trainer:8765", code=2).stderr
    assert "not a gateway" in project.run("worker", "--url", engine.url, env=KEY, code=2).stderr


def test_a_worker_and_a_run_of_different_releases_name_the_version_to_install(project, engine):
    project.env |= KEY
    with project.serve("--engine", engine.url) as served, closing(Store(project.run_dir)) as store:
        store.state.work = Work({"a_later_setting": 1}, "99.0", False, False, 30, {}, name="theirs")
        assert "has lightning-rl 99.0. Install" in project.run("worker", "--url", served.url, code=2).stderr

        store.state.work = describe_work(settings := Settings(command=["true"]), Command(settings), Scorer(settings))
        first_request = {"worker": "of the first release", "work": "", "count": 0}
        work = served.post("/v1/leases", first_request, {"x-api-key": KEY["LIGHTNING_RL_API_KEY"]}).json["work"]
        assert work["version"] != "0.1.0" and "score_unfinished" not in work["settings"]  # it would stop at that


def test_a_worker_on_which_the_agent_cannot_start_costs_no_episode_and_says_why(project, engine, remote):
    flags, url = remote
    project.tasks(12)
    agent = project.agent("import helper; print(ask('Hi'))")
    project.write("bare/agent.py", (project.folder / "agent.py").read_text())
    project.write("helper.py", "")
    run, broken = (
        project.start(*flags, "--reward", "exact", *agent),
        project.start("worker", "--url", url, "--directory", "bare"),
    )
    assert "No module named 'helper'" in project.finish(broken, 1).stderr
    project.start("worker", "--url", url)
    assert project.finish(run).json.items() >= {"reward": 1, "scored": 12}.items()


def test_one_gateway_neither_ends_nor_revives_an_episode_whose_call_is_at_another(project, engine):
    port = free_port(2)
    with project.serve("--engine", engine.url, "--port", port, "--set=gateways=2", "--set=idle_seconds=1") as served:
        served.chat("One", "long")
        engine.script = lambda _: Say(delay=3.5)
        served.chat("Two", "long")
        assert stored(project, "long").status == "running"

        released = hold(engine)
        with ThreadPoolExecutor() as pool:
            third = pool.submit(served.chat, "Three", "long")
            eventually(lambda: engine.running)
            urlopen(Request(f"http://127.0.0.1:{port + 1}/v1/episodes/long", method="DELETE")).close()
            released.append(True)
        assert (third.result().status, stored(project, "long")) == (200, None)
