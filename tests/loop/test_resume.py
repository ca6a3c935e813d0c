"""Stopping, crashing and resuming."""

import errno
import json
import signal

import pytest

from chaos import Training
from support.command import eventually, free_port
from support.scripted import Say, refusal
from support.scripts import in_turn, question


def order(project):
    return [(line["step"], line["task_id"]) for line in project.export("episodes") if line["step"]]


def test_a_killed_run_goes_on_as_a_straight_one_does(project, engine, scripted_training, tiny_model):
    engine.script = lambda body: "42" if body["seed"] % 2 else "no"
    project.tasks(5)  # one is held out, so an epoch ends with step 2
    command = [*scripted_training, "--steps", 5, "--group-size", 6, *project.agent()]
    project.run(*command)
    straight, weights = order(project), (project.run_dir / "versions/5/adapter/adapter_model.safetensors").read_bytes()
    project.run_dir = project.folder / "killed"

    script, engine.script = engine.script, lambda body: Say(delay=600) if "-v2-" in body["model"] else script(body)
    trainer = project.start(*command)
    eventually(lambda: "-v2-" in engine.requests[-1]["model"] and engine.running, 120)
    refused = project.run(*command, code=2)
    assert f"in use by process {trainer.pid}" in refused.stderr
    trainer.kill()
    eventually(lambda: not project.processes())
    for torn in ("3", "3.draft"):
        project.write(f"killed/versions/{torn}/adapter/adapter_model.safetensors", "torn")

    other = project.run(*command[:-4], "--model", tiny_model("qwen"), *command[-4:], code=2)
    assert "was trained with model" in other.stderr
    project.write("one.jsonl", (project.folder / "tasks.jsonl").read_text().splitlines()[0])
    other = project.run(*command[:-4], "--tasks", "one.jsonl", *command[-4:], code=2)
    assert "The tasks have changed since" in other.stderr
    engine.script, engine.requests = script, []
    project.run(*command)
    assert "-v2-" in engine.requests[0]["model"]
    assert sorted(order(project)) == sorted(straight)
    assert (project.run_dir / "versions/5/adapter/adapter_model.safetensors").read_bytes() == weights
    assert [entry["step"] for entry in project.status()["evals"]] == [0, 5]


@pytest.mark.parametrize("first", [lambda: refusal(500, "out of memory"), lambda: Say("late", delay=30)])
def test_an_attempt_that_met_an_outage_or_silence_is_tried_again_and_counts_once(project, engine, first):
    engine.script = in_turn(first(), "42")
    project.write("lightning-rl.toml", "engine_timeout = 2")
    project.tasks(1)
    result = project.run(
        "eval", "--engine", engine.url, "--tasks", "tasks.jsonl", "--reward", "exact", "--json", *project.agent()
    )
    assert [result.json[name] for name in ("reward", "episodes", "scored", "failed")] == [1, 1, 1, 0]
    assert [(line["attempt"], line["status"], line["reward"]) for line in project.export("episodes")] == [
        (0, "outage", None),
        (1, "completed", 1),
    ]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_run_and_even_an_agent_that_ignores_it(project, engine, number):
    project.tasks(4)
    agent = project.agent("import signal, time; signal.signal(15, signal.SIG_IGN); ask('Hi'); time.sleep(600)")
    command = project.start("eval", "--engine", engine.url, "--tasks", "tasks.jsonl", "--reward", "exact", *agent)
    eventually(lambda: len(engine.requests) == 4)
    command.send_signal(number)
    assert "Traceback" not in project.finish(command, 130, 60).stderr
    assert not project.processes()
    assert {(line["status"], line["reward"]) for line in project.export("episodes")} == {("interrupted", None)}


def test_a_full_disk_at_a_checkpoint_is_named_and_the_run_resumes(project, engine, scripted_training):
    engine.script = in_turn("42", "no")
    project.tasks(1)
    project.write(
        "full_disk.py",
        f"""
        import os, sys
        from lightning_rl_plugins.losses.clipped import Settings, clipped

        def refuse(event, arguments):
            if event == "open" and str(arguments[0]).endswith("2.draft/checkpoint.json") and os.path.exists("full"):
                raise OSError({errno.ENOSPC}, os.strerror({errno.ENOSPC}))

        sys.addaudithook(refuse)
        """,
    )
    (project.folder / "full").touch()
    command = [*scripted_training, "--batch-size", 1, "--steps", 2, "--set", "loss=full_disk.py", *project.agent()]
    result = project.run(*command, code=1)
    assert "The disk is full" in result.stderr
    assert project.status()["step"] == 1
    (project.folder / "full").unlink()
    project.run(*command)
    assert json.loads((project.run_dir / "versions/2/checkpoint.json").read_text())["version"] == 2
    assert len(engine.requests) == 8  # the episodes of the failed step were kept


@pytest.mark.own_processes
def test_a_short_chaos_run(project, tiny_model):
    figures = Training(project, tiny_model(), 0, free_port()).run([("kill", victim) for victim in Training.VICTIMS])
    assert figures["faults"] == {"kill": 5}
    assert min(figures["answered_calls"], figures["acknowledged_rewards"], figures["steps"]) > 0


def test_a_mended_agent_is_measured_again_and_never_passes_for_learning(project, engine, scripted_training):
    project.tasks(10)
    command = [*scripted_training, "--json", "--set", "chat_template_kwargs.mood=calm"]
    assert (
        project.run(*command, *project.agent("print(ask(sys.argv[1])); print('Done.')")).json["evals"][-1]["reward"]
        == 0
    )
    result = project.run(*command, "--steps", 2, *project.agent())
    assert "have changed" in result.stderr
    assert "1.000 before, 1.000 after" in result.stderr
    assert [(entry["step"], entry["reward"]) for entry in result.json["evals"]] == [(0, 0), (1, 0), (1, 1), (2, 1)]

    held_out = {f"q{line['task_id']}" for line in project.export("episodes") if line["phase"] == "eval"}
    engine.requests.clear()
    assert project.run("eval", "--json").json["episodes"] == 2
    assert {body["messages"][0]["content"] for body in engine.requests} == held_out
    assert engine.requests[0]["chat_template_kwargs"] == {"mood": "calm"}


def test_a_finished_run_says_that_nothing_is_left_and_keeps_its_settings(project, engine, scripted_training):
    engine.script = in_turn("42", "no")
    project.tasks(5)
    first = project.run(*scripted_training, "--set", "learner.learning_rate=0.001", "--json", *project.agent())
    engine.requests.clear()
    again = project.run(*scripted_training, "--set", "learner.learning_rate=0.05", "--json", *project.agent())
    assert "Nothing is left to train" in again.stderr and "Nothing is left" not in first.stderr
    assert (again.json, engine.requests) == (first.json, [])
    assert json.loads((project.run_dir / "settings.json").read_text())["learner"]["learning_rate"] == 0.001


def test_a_version_that_crashes_the_agent_is_not_the_best_where_scores_are_negative(project, engine, scripted_training):
    training = in_turn("-1", "-2")
    engine.script = lambda body: training(body) if body["temperature"] else "[" if "-v1-" in body["model"] else "-0.5"
    project.tasks(20)
    project.write("reward.py", "def score(answer): return float(answer)")
    agent = project.agent("print(json.loads(ask(sys.argv[1])))")
    result = project.run(*scripted_training, "--reward", "reward.py:score", "--json", *agent)
    assert (result.json["best"]["policy_version"], result.json["evals"][1]["failed"]) == (0, 4)
    assert "Set failure_reward" in result.stderr


def test_the_best_version_is_kept_and_chosen_on_other_tasks_than_report_it(project, engine, scripted_training):
    training = in_turn("42", "41")

    def reply(body):
        if body["temperature"]:
            return training(body)
        return "42" if "-v1-" in body["model"] and question(body) != "h1" else "no"

    engine.script = reply
    project.tasks(4)
    project.tasks([{"question": f"h{number}", "answer": "42"} for number in range(4)], "held.jsonl")
    flags = ["--eval-tasks", "held.jsonl", "--steps", 3, "--set=evaluation.every=1", "--set=learner.keep_versions=1"]
    result = project.run(*scripted_training, *flags, "--json", *project.agent())
    assert [result.json["best"][name] for name in ("policy_version", "chosen_by", "reward")] == [1, 1, 0.5]
    assert sorted(path.name for path in (project.run_dir / "versions").iterdir()) == ["1", "3"]
    project.run("promote", "run", 1)
    assert project.run("eval", "--json").json["reward"] == 0.75
