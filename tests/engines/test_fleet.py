"""Engines that are several, that die, that lie, or whose weights are replaced under the agents."""

import asyncio
import contextlib
import shutil
from contextlib import closing

import pytest
from aiohttp import web

from lightning_rl.config import Settings
from lightning_rl.engines.fleet import Fleet
from lightning_rl.engines.launch import Placement
from lightning_rl.records import PolicyVersion
from lightning_rl.store import Store
from support.command import eventually, http
from support.engines import KEY, real_engine
from support.scripted import Say, ScriptedEngine
from support.scripts import in_turn, question


def test_an_attached_engine_that_dies_ends_the_run_and_is_never_reward_0(project, engine, scripted_training):
    answer = in_turn("42", "no")
    engine.script = lambda body: Say(delay=600) if engine.adapters and len(engine.requests) < 9 else answer(body)
    project.tasks(1)
    command = [*scripted_training, "--batch-size", 1, "--steps", 2, "--set", "engine_wait=1", *project.agent()]
    trainer = project.start(*command)
    eventually(lambda: len(engine.requests) == 8)
    engine.stop()
    assert engine.url in project.finish(trainer, 1).stderr
    assert {line["reward"] for line in project.export("episodes") if line["step"] is None} == {None}

    engine.start()
    assert [step["reward"] for step in project.run(*command[:1], "--json", *command[1:]).json["steps"]] == [0.5, 0.5]
    assert {body["model"][-5:] for body in engine.requests[8:]} == {"-v1-0"}


@pytest.mark.parametrize("has_version", [True, False])
@pytest.mark.own_processes
def test_an_engine_of_ours_is_started_again_with_the_current_version(project, tiny_model, has_version):
    project.tasks(1)
    project.write("reward.py", "def score(episode): return 1 + episode.calls[0].response_ids[0]")
    (project.folder / "hold").touch()
    agent = project.agent(
        """
        import time
        while os.path.exists("run/versions/1") and os.path.exists("hold"):
            open("waiting", "w").close()
            time.sleep(0.05)
        ask(sys.argv[1])
        """
    )
    trainer = project.start(
        *("train", "--model", tiny_model(), "--tasks", "tasks.jsonl", "--reward", "reward.py:score", "--json"),
        *("--steps", 2, "--batch-size", 1, "--max-tokens", 2, "--dtype", "float32", "--engine", "embedded"),
        *("--set", "engine_wait=1", *agent),
    )
    eventually((project.folder / "waiting").exists, 180)
    (victim,) = project.processes("lightning_rl.engines.embedded")
    assert {each.laddr.ip for each in victim.net_connections() if each.status == "LISTEN"} == {"127.0.0.1"}
    if not has_version:
        shutil.rmtree(project.run_dir / "versions/1")
    victim.kill()
    (project.folder / "hold").unlink()
    result = project.finish(trainer, 0 if has_version else 1)
    assert "started again" in result.stderr
    if not has_version:  # and it does not wait for ever
        assert "versions/1" in result.stderr.rpartition("error: ")[2]
        return
    assert [(step["scored"], step["failed"], step["logprob_gap"] < 1e-3) for step in result.json["steps"]] == [
        (8, 0, True)
    ] * 2


def test_a_replica_that_returns_is_brought_up_to_date_before_it_is_used(project, engine, scripted_training):
    with ScriptedEngine() as second:
        engine.script = second.script = in_turn(Say("42", delay=0.1), "no")
        project.tasks(20)
        trainer = project.start(*scripted_training, "--engine", second.url, "--steps", 10_000, *project.agent())
        eventually(lambda: second.adapters and second.requests, 120)
        second.stop()
        answered = len(engine.requests)
        eventually(lambda: len(engine.requests) > answered + 24)
        second.requests.clear()
        second.start()
        eventually(lambda: second.requests)
        trainer.terminate()
        project.finish(trainer, 130)
    assert second.requests[0]["model"] != "scripted"
    assert {(step["scored"], step["failed"]) for step in project.status()["steps"]} == {(8, 0)}
    assert not engine.adapters


def test_adapters_stay_bounded_and_a_slow_episode_keeps_its_own(project, engine, scripted_training):
    answer, slow = in_turn("42", "no"), []

    async def script(body):
        if not slow and len(engine.adapters) and question(body) == "q1":
            slow.append(newest := len(engine.paths))
            while engine.paths[newest:].count("/v1/load_lora_adapter") < 3:
                await asyncio.sleep(0.02)
        return answer(body)

    engine.script = script
    project.tasks([{"question": f"q{i % 3}", "answer": "42", "n": i} for i in range(100)])
    project.tasks([{"question": "held out", "answer": "42"}], "eval.jsonl")
    result = project.run(
        *(
            *scripted_training,
            "--steps",
            50,
            "--batch-size",
            1,
            "--staleness",
            6,
            "--eval-tasks",
            "eval.jsonl",
            "--json",
        ),
        *project.agent("reply = ask(sys.argv[1]); ask('more'); print(reply)"),
    )
    assert slow
    assert result.json["policy_version"] > 30
    assert 3 <= max(step["staleness"] for step in result.json["steps"]) <= 6
    assert engine.most_adapters <= 6 + 2
    assert not engine.missed_adapters
    assert len(list((project.run_dir / "versions").iterdir())) <= 3
    versions = {}
    assert all(
        versions.setdefault(line["episode_id"], line["policy_version"]) == line["policy_version"]
        for line in project.export()
    )


def test_full_weights_are_swapped_while_agents_see_only_a_delay(project, engine, scripted_training):
    answer = in_turn("42", "no")

    async def script(body):
        swaps = engine.paths.count("/pause")
        await asyncio.sleep(0.1)
        paused = not swaps == engine.paths.count("/pause") == engine.paths.count("/resume")
        return Say("frag", finish="abort") if paused else answer(body)

    engine.script = script
    project.tasks(1)
    command = [*scripted_training, "--batch-size", 1, "--staleness", 2, "--set", "learner.weights=full", "--json"]
    agent = project.agent("print([ask(sys.argv[1] * n) for n in (1, 2, 3)][0])")
    status = project.run(*command, "--steps", 8, *agent).json
    assert status["policy_version"] > 3
    assert status["calls"]["skipped"].keys() <= {"stale", "client_hung_up"}
    assert engine.weight_version.endswith(f"-v{status['policy_version']}")

    engine.cache_clears = False
    assert "prefix cache" in project.run(*command, "--steps", 12, *agent, code=1).stderr
    assert engine.paths.count("/pause") == engine.paths.count("/resume")


@pytest.fixture(scope="module")
def in_front_of_a_real_engine(tiny_model, tmp_path_factory):
    """Makes servers that pass requests on to the embedded engine, changed, and never with an adapter."""
    with (
        real_engine("embedded", tiny_model(), tmp_path_factory.mktemp("engine")) as url,
        contextlib.ExitStack() as stack,
    ):

        def server(request=lambda body: {}, reply=lambda whole: None):
            def script(body):
                body = body | {"model": str(tiny_model())} | request(body)
                reply(whole := http(f"{url}/v1/chat/completions", body, {"Authorization": f"Bearer {KEY}"}).json)
                return web.json_response(whole)

            return stack.enter_context(ScriptedEngine(script, str(tiny_model())))

        server.url = url
        yield server


def test_an_engine_that_ignores_adapters_stops_the_run(project, in_front_of_a_real_engine):
    project.tasks(8)
    url = in_front_of_a_real_engine().url
    result = project.run(
        "train", "--engine", url, "--tasks", "tasks.jsonl", "--reward", "exact", *project.agent(), code=1
    )
    assert "accepts an adapter and ignores it" in result.stderr
    assert project.export("episodes") == []


def test_doctor_names_the_fix_for_each_fault(project, tiny_model, in_front_of_a_real_engine):
    def other_weights(whole):
        for entry in whole["choices"][0]["logprobs"]["content"]:
            entry["logprob"] -= 1

    faults = {
        "return_token_ids": in_front_of_a_real_engine(lambda _: {"return_token_ids": False}),
        "another tokenizer": in_front_of_a_real_engine(reply=lambda whole: whole["prompt_token_ids"].reverse()),
        "before temperature. Start it with --logprobs-mode": in_front_of_a_real_engine(lambda _: {"temperature": 1}),
        "not hold the same weights": in_front_of_a_real_engine(reply=other_weights),
        "drops tools from the prompt": in_front_of_a_real_engine(lambda _: {"tools": None}),
    }
    flags = [part for server in faults.values() for part in ("--engine", server.url)]
    result = project.run("doctor", *flags, "--set", "temperature=0.6", "--dtype", "float32", "--json", code=1)
    for words, finding in zip(faults, result.json["engines"], strict=True):
        assert words in (finding["tools"] or finding["problem"])

    healthy = ["doctor", "--engine", in_front_of_a_real_engine.url]
    assert "applies adapters" in project.run(*healthy, "--engine-key", KEY).stderr
    assert "--engine-key" in project.run(*healthy, code=1).stderr
    unseen = project.run(*healthy, "--engine-key", KEY, "--adapter-dir", f"{project.folder}=/elsewhere", code=1)
    assert "It cannot see /elsewhere/" in unseen.stderr


def test_a_token_limit_above_the_context_is_lowered_to_it(gateway, engine):
    assert gateway.chat(max_tokens=8192).status == 200
    assert engine.requests[0]["max_tokens"] == 4608


def test_a_server_with_other_weights_is_never_taken_for_the_base_model(project, engine):
    project.tasks(1)
    command = ["eval", "--engine", engine.url, "--tasks", "tasks.jsonl", "--model", "Qwen/Qwen3-8B"]
    assert "serves scripted" in project.run(*command, *project.agent()).stderr
    engine.weight_version = "lightning-0123-v3"
    assert "Restart it" in project.run(*command, "--set", "learner.weights=full", *project.agent(), code=1).stderr


def test_publishing_the_served_weights_with_another_candidate_holds_no_call(tmp_path):
    async def gateway_load():
        raise AssertionError("calls were held and drained")

    async def publish_twice():
        settings, placement = Settings(learner={"weights": "full"}), Placement("none", [], [])
        fleet = Fleet(settings, tmp_path, store, None, None, placement, None, gateway_load)
        await fleet.start(version := PolicyVersion(1, weights="versions/1"))
        for candidate in (2, None):
            await fleet.publish(version, candidate)
            assert (store.state.serving.version, store.state.serving.candidate) == (1, candidate)

    with closing(Store(tmp_path, create=True)) as store:
        asyncio.run(publish_twice())
