"""`serve --learn` with a real learner. The scripted engine answers as well as the test says each version does."""

import re
import sqlite3
import time
from contextlib import closing

import pytest

from lightning_rl.store import Store
from lightning_rl.system.keys import PASSWORD_VARIABLE
from support.command import eventually, http
from support.gateway import episode_of, stored
from support.postgres import PASSWORD
from support.scripted import Say
from support.scripts import question


def version_of(body):
    return int(found[1]) if (found := re.search(r"-v(\d+)-", body["model"])) else 0


def state(project):
    with closing(Store(project.run_dir)) as store:
        return store.status()


def decisions(project):
    return [(entry["action"], entry["version"]) for entry in state(project)["decisions"]]


def learning(engine, tiny_model, *settings):
    usual = ["preflight=false", "live.batch_episodes=4", "live.settle_seconds=0", "gate.every=1", *settings]
    return ["--learn", "--model", tiny_model(), "--engine", engine.url, *(f"--set={each}" for each in usual)]


def finish(served, reply, value):
    assert reply.status == 200
    # In this order, since a trial counts an episode that has ended without a reward against its version.
    assert served.post("/v1/rewards", {"response_id": reply.json["id"], "value": value}).status == 200
    assert served.post(f"/v1/episodes/{episode_of(reply)}/end", {}).status == 200


def batch(served, name):
    for number in range(4):
        finish(served, served.chat(f"{name} {number}"), number % 2)


@pytest.mark.own_processes
def test_the_gate_on_held_out_tasks_a_crash_a_restart_and_the_users_hand(project, engine, tiny_model):
    engine.script = lambda body: "42" if version_of(body) in (1, 3, 4) else "no"
    project.tasks(30)
    flags = learning(engine, tiny_model, "live.explore=0", "gate.margin=0.2")
    flags += ["--eval-tasks", "tasks.jsonl", "--reward", "exact", *project.agent()]
    with project.serve(*flags) as served:
        greedy, early = served.chat("greedy", temperature=0), served.chat("early")
        finish(served, greedy, 1)
        batch(served, "first")
        eventually(lambda: served.chat().json["choices"][0]["message"]["content"] == "42")
        assert stored(project, episode_of(greedy)).calls[0].skipped == "not_sampled"

        # Version 2 is worse: it is never served, and version 3 is trained from version 1.
        batch(served, "second")
        eventually(lambda: ("rejected", 2) in decisions(project))
        (learner,) = project.processes("learner.service")
        learner.kill()
        batch(served, "third")
        eventually(lambda: ("promoted", 3) in decisions(project), 180)
        assert "lightning_rl_learning_failures 1.0" in http(f"{served.url}/metrics").text
        assert "The learner was killed" in served.process.log.read_text()
    with closing(Store(project.run_dir)) as store:
        assert [version.parent for version in store.state.versions.read()] == [None, None, None, 1]
    assert not {line["policy_version"] for line in project.export() if line["phase"] == "live"} & {2}

    with project.serve(*flags) as served:
        # Feedback that outlives a restart is used. Feedback on what has been trained is not used again.
        finish(served, early, 1)
        trained = next(line for line in project.export() if line["step"] == 1)
        served.post("/v1/rewards", {"response_id": trained["response_id"], "value": 5})
        for number in range(3):
            finish(served, served.chat(f"fourth {number}"), 0)
        eventually(lambda: ("promoted", 4) in decisions(project))
        steps = [stored(project, name).trained_step for name in (episode_of(early), trained["episode_id"])]
        assert (steps, state(project)["steps"][-1]["staleness"]) == ([4, 1], 2)

        begun = served.chat("long")
        assert project.run("rollback", "run", "--json").json == {"served": 3, "live": True}
        eventually(lambda: served.chat("long", episode_of(begun)) and version_of(engine.requests[-1]) == 3)
        assert "in service" in project.run("promote", "run", 0).stdout
        assert served.chat().json["choices"][0]["message"]["content"] == "no"
        assert "no version 9" in project.run("promote", "run", 9, code=2).stderr
    listed = project.run("versions", "run", "--json").json
    assert [(each["action"], each["by"]) for each in listed["decisions"][-2:]] == [
        ("rolled_back", "user"),
        ("promoted", "user"),
    ]
    assert listed["served"] == 0 and not engine.missed_adapters
    assert "Traceback" not in project.log("gateway")
    assert (
        "live traffic"
        in project.run("train", "--model", tiny_model(), "--tasks", "tasks.jsonl", *flags[-6:], code=2).stderr
    )


@pytest.mark.parametrize(
    ("served_says", "candidate_says", "reason"),
    [
        (lambda task: "-0.5", lambda task: "crash", "-0.500 on 50 tasks, +0.000"),
        (lambda task: str(int(task < 45)), lambda task: "words" if task < 9 else str(int(task < 45)), "0.720 on 50"),
    ],
    ids=["crashes", "unscored"],
)
def test_a_candidate_gains_nothing_by_crashing_or_by_going_unscored(
    project, engine, tiny_model, served_says, candidate_says, reason
):
    engine.script = lambda body: (candidate_says if version_of(body) else served_says)(int(question(body).split()[-1]))
    project.tasks([{"question": f"task {number}"} for number in range(50)])
    project.write("reward.py", "def score(answer): return float(answer)")
    agent = project.agent("assert (reply := ask(sys.argv[1])) != 'crash'; print(reply)")
    with project.serve(
        *learning(engine, tiny_model), "--eval-tasks", "tasks.jsonl", "--reward", "reward.py:score", *agent
    ) as served:
        batch(served, "first")
        assert eventually(lambda: decisions(project), 120) == [("undecided", 1)]
    assert reason in state(project)["decisions"][0]["reason"] and state(project)["served_version"] == 0


def test_a_trial_on_live_episodes_then_a_collapse(project, engine, tiny_model):
    engine.script = lambda body: f"version {version_of(body)}"
    settings = ["gate.share=0.5", "live.explore=0.5", "staleness=0"]
    with project.serve(*learning(engine, tiny_model, *settings)) as served:
        for number in range(40):
            served.chat(f"greedy {number}", temperature=0, top_p=0.5)
        asked = [(body["temperature"], body["top_p"]) for body in engine.requests]
        assert set(asked) == {(0, 0.5), (1, 1)} and "50% of the episodes" in served.process.log.read_text()

        def traffic(until, good):
            def one():
                reply = served.chat("again")
                finish(served, reply, int(reply.json["choices"][0]["message"]["content"] == good))
                return until in decisions(project)

            eventually(one)

        batch(served, "first")
        eventually(lambda: ("candidate", 1) in decisions(project))
        traffic(("promoted", 1), "version 1")
        assert "live reward 1.000" in state(project)["decisions"][1]["reason"]
        with closing(sqlite3.connect(project.run_dir / "store.sqlite", timeout=20)) as db, db:
            db.execute("UPDATE rewards SET value = 1")  # so version 0 has a good record to fall from
        traffic(("rolled_back", 0), "nothing")
        eventually(lambda: "live reward fell" in served.process.log.read_text())
        engine.script = lambda _: Say(edit=lambda reply: reply.pop("prompt_token_ids"))
        eventually(lambda: finish(served, served.chat(), 1) or "Learning has stopped" in served.process.log.read_text())
    stale = [line for line in project.export() if line["skipped"] == "stale"]
    assert stale and all(line["advantage"] is None for line in stale)


def test_what_learning_cannot_go_with(project, engine, tiny_model):
    flags = learning(engine, tiny_model)
    assert "lora" in project.run("serve", *flags, "--set", "learner.weights=full", code=2).stderr
    assert "Name the agent" in project.run("serve", *flags, "--eval-tasks", project.tasks(3), code=2).stderr


def test_a_gate_on_workers_outlives_a_crash_of_the_database(project, engine, tiny_model, database):
    project.env |= {PASSWORD_VARIABLE: PASSWORD, "LIGHTNING_RL_API_KEY": "the-key-of-the-run"}
    project.tasks(30)
    flags = learning(engine, tiny_model, "runner.backend=workers", "gate.margin=0.9")
    flags += ["--store", database.url(), "--eval-tasks", "tasks.jsonl", "--reward", "exact", *project.agent()]
    with project.serve(*flags) as served:
        key, log = {"Authorization": "Bearer the-key-of-the-run"}, served.process.log
        for number in range(4):
            assert served.chat(f"q{number}", f"e{number}", key).status == 200
            served.post(f"/v1/episodes/e{number}/end", {}, key)
            served.post("/v1/rewards", {"episode_id": f"e{number}", "value": number % 2}, key)
        eventually(lambda: http(f"{served.url}/api/episodes?phase=eval", headers=key).json["episodes"])
        database.crash()  # while the gate's episodes wait for a worker
        try:
            eventually(lambda: "Serving goes on" in log.read_text())
        finally:
            database.start()
        project.start("worker", "--url", served.url)
        eventually(lambda: "held-out reward 1.000 on 30 tasks" in log.read_text() or served.process.poll(), 120)
        assert served.process.poll() is None
        assert not http(f"{served.url}/api/episodes?status=running", headers=key).json["episodes"]


@pytest.mark.own_processes
def test_a_learner_that_hangs_is_replaced(project, engine, tiny_model):
    hangs_once = """
        import os, time
        from lightning_rl import hookimpl

        @hookimpl
        def loss(tokens):
            if not os.path.exists(mark := __file__ + ".hung"):
                open(mark, "w").close()
                time.sleep(3600)
            return -(tokens.logprobs * tokens.advantages * tokens.weights).sum()
    """
    project.write("hangs_once.py", hangs_once)
    with project.serve(*learning(engine, tiny_model, "learner.timeout=10", "loss=hangs_once.py")) as served:
        (learner,) = project.processes("learner.service")
        batch(served, "first")
        eventually(lambda: state(project)["steps"], 180)
        assert "raise learner.timeout" in served.process.log.read_text() and not learner.is_running()


def test_an_episode_that_waits_for_its_batch_does_not_hide_that_all_later_ones_are_dropped(project, engine, tiny_model):
    with project.serve(*learning(engine, tiny_model)) as served:
        for number in range(3):
            finish(served, served.chat(f"usable {number}"), 1)
        engine.script = lambda _: Say(edit=lambda reply: reply.pop("prompt_token_ids"))

        def told_after_one_more():
            finish(served, served.chat("useless"), 1)
            time.sleep(0.05)  # so that the daemon keeps up, and comes back to the usable ones
            return "Learning has stopped" in served.process.log.read_text()

        eventually(told_after_one_more)
