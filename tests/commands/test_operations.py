"""Running for months: redaction, deletion, retention and metrics."""

import json
import shutil
import urllib.request
from contextlib import closing
from pathlib import Path
from random import Random

from prometheus_client.parser import text_string_to_metric_families

from lightning_rl import Call, Episode
from lightning_rl.config import Settings
from lightning_rl.records import Phase
from lightning_rl.store import Store
from lightning_rl.store.redaction import Redactor
from support.command import eventually, http
from support.gateway import TOOL, episode_of, stored, stored_spans
from support.scripted import Say
from support.scripts import in_turn


def files(project):
    return b"".join(path.read_bytes() for path in project.run_dir.rglob("*") if path.is_file())


def delete(served, name):
    request = urllib.request.Request(f"{served.url}/v1/episodes/{name}", method="DELETE")
    try:
        return urllib.request.urlopen(request).status
    except OSError as error:
        return error.status


def test_redacted_text_reaches_the_agent_and_not_the_store(project, engine):
    engine.script = lambda body: Say(None, [("mail", '{"to": "bo@example.org"}')]) if body.get("tools") else "Fine."
    span = {"traceId": "1" * 32, "spanId": "2" * 16, "name": "pay 4111 1111 1111 1111"}
    with project.serve("--engine", engine.url, "--set", "redaction=patterns") as served:
        assert "example.org" in served.chat("Write to Bo", "out", tools=[TOOL]).text
        served.chat("I am ada@example.com", "in")
        served.chat("Hello", "plain")
        served.post("/e/in/v1/traces", {"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]})
    with project.serve() as served:  # the run remembers it
        served.chat("Still ada@example.com", "later")
    lines = project.export()
    assert [(line["skipped"], bool(line["prompt_ids"] or line["response_ids"])) for line in lines] == [
        *[("redacted", False)] * 2,
        (None, True),
        ("redacted", False),
    ]
    assert "ada@example.com" in str(engine.requests) and lines[1]["messages"][0]["content"] == "I am [redacted]"
    assert [span.name for span in stored_spans(project, stored(project, "in"))] == ["pay [redacted]"]
    assert b"example." not in files(project)


def test_a_clean_choice_keeps_its_prompt_beside_a_redacted_one(empty_store):
    episode, redactor = Episode(task_id="t", phase=Phase.LIVE), Redactor(Settings(redaction=["patterns"]))
    asked = {"episode_id": episode.id, "response_id": "r", "messages": [], "prompt_ids": [1, 2], "response_ids": [3]}
    calls = [Call(**asked, response={"content": text}) for text in ("ada@example.com", "Hello")]
    for call in calls:
        redactor.call(call)
    empty_store.add_episode(episode)
    empty_store.add_calls(calls)
    redacted, clean = empty_store.with_details(episode, {}).calls
    assert (redacted.skipped, redacted.response_ids) == ("redacted", [])
    assert (clean.skipped, list(clean.prompt_ids), clean.response_ids) == (None, [1, 2], [3])


def test_deletion_leaves_nothing_of_an_episode_and_all_of_the_others(project, gateway):
    for name in ("stays", "goes", "goes-too"):
        reply = gateway.chat(f"{'shared ' * 200} secret of {name}", name)
        gateway.post("/v1/rewards", {"response_id": reply.json["id"], "value": 1})
    before = stored(project, "stays")
    assert (delete(gateway, "goes"), delete(gateway, "goes")) == (200, 404)
    assert "nothing was deleted" in project.run("delete", "run", "stays", "goes", code=2).stderr
    project.run("delete", "run", "goes-too")
    assert b"secret of goes" not in files(project) and b"secret of stays" in files(project)
    assert stored(project, "stays") == before and project.status()["calls"]["recorded"] == 1

    families = text_string_to_metric_families(http(f"{gateway.url}/metrics").text)
    values = {sample.name: sample.value for family in families for sample in family.samples}
    names = ("calls_total", "rewards_total", "call_seconds_count", "episodes_due", "served_version")
    assert [values[f"lightning_rl_{name}"] for name in names] == [3, 3, 3, 1, 0]


def test_shared_prefixes_are_freed_with_their_last_user_also_in_a_migrated_store(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "compatibility/format-1/run/store.sqlite", tmp_path)
    rng = Random(0)
    with closing(Store(tmp_path)) as store:
        for number in range(30):
            store.add_episode(Episode(id=f"e{number}", task_id="t", phase=Phase.LIVE))
            letters = rng.choices("ab", k=rng.randint(1, 4))
            parts = {"messages": [{"content": each} for each in letters], "prompt_ids": [*map(ord, letters * 100)]}
            store.add_calls([Call(episode_id=f"e{number}", response_id="r", **parts) for _ in range(rng.randint(1, 2))])
        kept = {each.id: store.with_details(each, {}) for group in store.groups() for each in group}
        for name in rng.sample(sorted(kept), len(kept)):
            store.delete_episodes([name])
            del kept[name]
            assert all(store.with_details(episode, {}) == episode for episode in kept.values())
        assert not store.query("SELECT * FROM nodes") and store.tallies()["calls"]["recorded"] == 0


def test_old_episodes_expire_and_running_ones_stay(project, engine):
    with project.serve("--engine", engine.url, "--set", f"keep_days={0.3 / 86400}") as served:
        running, ended = (episode_of(served.chat(text)) for text in "ab")
        served.post(f"/v1/episodes/{ended}/end", {})
        eventually(lambda: stored(project, ended) is None)
        assert stored(project, running).calls


def test_spans_that_came_early_are_deleted_and_those_without_an_episode_expire(project, engine):
    def spans(name):
        return {
            "resourceSpans": [{"scopeSpans": [{"spans": [{"traceId": "1" * 32, "spanId": "2" * 16, "name": name}]}]}]
        }

    with project.serve("--engine", engine.url) as served:
        served.post("/e/early/v1/traces", spans("before its call"))
        served.post("/v1/traces", spans("of no episode"))
        served.chat("Hi", "early", {"traceparent": f"00-{'3' * 32}-{'4' * 16}-01"})
        assert delete(served, "early") == 200
        assert b"before its call" not in files(project) and b"of no episode" in files(project)
    with project.serve("--set", "keep_days=1e-6"), closing(Store(project.run_dir)) as store:
        eventually(lambda: not store.query("SELECT * FROM spans"))


def test_cards_are_found_inside_json_and_timestamps_are_not_cards():
    redact = Redactor(Settings(redaction="patterns"))
    text = json.dumps({"note": "Card:\n4111 1111 1111 1111", "created_ms": 1798200552000})
    assert json.loads(redact(text)) == {"note": "Card:\n[redacted]", "created_ms": 1798200552000}


def test_a_trained_run_keeps_its_redaction_and_a_version_that_will_not_load_is_never_served(project, engine):
    shutil.copytree(Path(__file__).parents[1] / "compatibility/format-1", project.folder, dirs_exist_ok=True)
    flags = ["--engine", engine.url]
    with project.serve(*flags, "--set", "redaction=patterns"):
        pass
    with project.serve(*flags) as served:
        engine.refuses_adapters = True
        promoting = project.start("promote", "run", 1)
        eventually(lambda: "cannot be changed" in served.process.log.read_text())
        assert served.chat("I am ada@example.com").status == 200 and "-v2-" in engine.requests[-1]["model"]
        engine.refuses_adapters = False
        assert "Version 1 is in service" in project.finish(promoting).stdout
    assert b"ada@" not in files(project)


def test_full_weights_that_fail_to_load_leave_no_call_waiting(project, engine, scripted_training):
    project.tasks(6)
    engine.script = in_turn("42", "no")
    project.run(*scripted_training, "--steps", 2, "--set", "learner.weights=full", *project.agent())
    with project.serve() as served:
        engine.cache_clears = False
        project.start("promote", "run", 1)
        eventually(lambda: "cannot be changed" in served.process.log.read_text())
        assert served.chat().status in (200, 503)
        engine.cache_clears = True
        eventually(lambda: served.chat().status == 200 and engine.weight_version.endswith("-v1"))
