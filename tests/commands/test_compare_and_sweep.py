"""Runs side by side: `compare`, and the sweep that ends in it."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from lightning_rl.commands import sweep
from lightning_rl.commands.arguments import parse
from lightning_rl.commands.compare import compare
from lightning_rl.commands.settings_files import anchored, nested
from lightning_rl.errors import InputError
from lightning_rl.records import Reward
from lightning_rl.store import Store
from lightning_rl.versions import intervals
from support.command import http
from support.hosted import copy_nearest, fruit_project
from support.pages import ui


def compared(capsys, *arguments):
    assert compare(parse(["compare", *map(str, arguments)])) == 0
    printed = capsys.readouterr().out
    return json.loads(printed) if "--json" in arguments else printed


def test_runs_are_paired_by_task_and_other_tasks_or_rewards_are_named(project, engine, capsys, monkeypatch):
    monkeypatch.chdir(project.folder)
    agent, rows = project.agent(), [{"question": str(n), "answer": "42"} for n in range(12)]
    project.tasks(rows)
    project.tasks([{"question": "99", "answer": "42"}, *rows[:5]], "shifted.jsonl")

    def evaluate(name, solved, *flags, code=0):
        engine.script = lambda body: "42" if int(body["messages"][0]["content"]) in solved else "no"
        project.run("eval", "--run-dir", name, "--engine", engine.url, *flags, *agent, code=code)

    evaluate("old", [0, 1], "--tasks", "tasks.jsonl", "--reward", "exact")
    evaluate("new", range(1, 11), "--tasks", "tasks.jsonl", "--reward", "exact", "--seed", 1)
    evaluate("other", [0, 1, 2, 99], "--tasks", "shifted.jsonl", "--reward", "contains")

    result = compared(capsys, "old", "new", "--json")
    mean, *bounds = intervals.of_difference([0] + [1] * 10 + [0], [1, 1] + [0] * 10, 0.025, paired=True)
    paired = result["runs"][1]["difference"]
    assert (paired["tasks"], paired["won"], paired["lost"]) == (12, list(map(str, range(2, 11))), ["0"])
    assert [paired["mean"], *paired["interval"]] == pytest.approx([mean, *bounds])
    assert result["settings"] == {"seed": {"old": 0, "new": 1}} and not result["warnings"]
    assert result["runs"][1]["per_episode"]["tokens"] > 0

    said = compared(capsys, "old", "new", "other")
    assert "new is better than old." in said and "other cannot be told apart from old.\n  Tasks won: 3\n" in said
    assert "other and old were evaluated on different tasks" in said and "mean the same. See: reward." in said

    agent = project.agent("ask(sys.argv[1]); 1 / 0")
    evaluate("broken", [], "--tasks", "shifted.jsonl", "--reward", "exact", "--max-tokens", 5, code=1)
    said = compared(capsys, "other", "broken")
    assert "In the evaluation of broken, 6 of 6 episodes failed" in said
    assert "See: reward." in said and "also differ in: max_tokens, the agent." in said
    with pytest.raises(InputError, match=r"Version 3 of new has not been evaluated\. These have: 0"):
        compared(capsys, "old", "new@3")


def test_one_run_of_the_first_release_is_compared_with_its_start(tmp_path, capsys):
    run_dir = shutil.copytree(Path(__file__).parents[1] / "compatibility/format-1/run", tmp_path / "run")
    with closing(Store(run_dir)) as store:  # that release kept a reader's thumb as a reward
        store.put_rewards(next(store.episodes_where("phase = 'eval'")).id, [Reward(1, "thumbs")])
    start, end = compared(capsys, run_dir, "--json")["runs"]
    assert start["policy_version"] == 0 < end["policy_version"]
    assert end["difference"]["mean"] == pytest.approx(end["reward"] - start["reward"])
    assert (start["steps"], start["seconds"], start["input_tokens"]) == (0, 0, 0)
    (_, made) = compared(capsys, f"{run_dir}@0", f"{run_dir}@{end['policy_version']}", "--json")["runs"]
    assert made["steps"] and 0 < made["input_tokens"] < end["input_tokens"]  # its evaluation came after


def test_a_sweep_checks_every_run_first_then_trains_resumes_and_compares(project, engine):
    engine.script = copy_nearest
    flags = ["--engine", engine.url, "--improve", "prompt", "--batch-size", 2, *fruit_project(project)]
    project.write("lightning-rl.toml", 'tasks = "tasks.jsonl"\nreference = "answer"\n[sweep]\nsteps = [0, 1]\n')

    refused = project.run("train", "--set", 'sweep.reference=["answer", "anser"]', *flags, code=2).stderr
    assert "reference=anser,steps=0" in refused and "Did you mean 'answer'?" in refused
    assert not project.run_dir.exists()

    result = project.run("train", "--json", *flags).json
    assert [(run["name"], run["reward"]) for run in result["runs"]] == [("steps=0", 0), ("steps=1", 1)]
    assert len(result["runs"][1]["difference"]["won"]) == 4 and list(result["settings"]) == ["steps"]

    asked, _ = len(engine.requests), shutil.rmtree(project.run_dir / "steps=0")
    (project.run_dir / "steps=2").write_text("in the way")
    again = project.run("train", "--set", "sweep.steps=[2, 0, 1]", *flags, code=1).stdout
    assert "steps=1 is better than steps=0." in again and "steps=2 failed, and is left out" in again
    assert len(engine.requests) == asked + 1 * 4  # only the evaluation of the run that was removed


def test_a_sweeps_runs_are_evaluated_with_their_own_values_and_compared_like_with_like(project, engine, capsys):
    def caps(body):
        return body.get("max_completion_tokens", body.get("max_tokens"))

    engine.script = lambda body: copy_nearest(body) if caps(body) > 8 else "no"
    flags = ["--engine", engine.url, "--improve", "prompt", *fruit_project(project)]
    project.write("lightning-rl.toml", 'tasks = "tasks.jsonl"\nreference = "answer"\nmax_tokens = 9\n')
    project.run("train", "--steps", 1, "--batch-size", 2, "--set", "sweep.max_tokens=[64, 4]", *flags)
    long, short = (project.run_dir / f"max_tokens={cap}" for cap in (64, 4))

    def rewards(*names):
        result = compared(capsys, *names, "--json")
        return [run["reward"] for run in result["runs"]], " ".join(result["warnings"])

    def evaluated(run_dir, *more):
        result = project.run("eval", *flags[:4], "--run-dir", run_dir, "--json", *more).json
        return result["episodes"], caps(engine.requests[-1])

    assert evaluated(long, "--max-tokens", 2) == (4, 2)
    assert rewards(long) == ([0, 1], "")
    assert rewards(project.run_dir) == rewards(long, short) and rewards(long, short)[0] == [1, 0]

    project.write("test.jsonl", (project.folder / "tasks.jsonl").read_text().splitlines()[0])
    assert evaluated(short, "--tasks", "test.jsonl") == (1, 4)
    assert evaluated(long, "--tasks", "test.jsonl", "--max-tokens", 3) == (1, 3)
    scores, warnings = rewards(long, short)
    assert scores == [0, 0] and f"{long} was not evaluated with its own settings: max_tokens was 3, not 64." in warnings
    assert f"{short} was not" not in warnings
    with ui(project, project.run_dir) as site:
        assert "max_tokens" in http(f"{site.url}/api/runs").text


def swept(folder, table, **flags):
    return sweep.runs(anchored({"run_dir": "runs", "sweep": table}, folder), flags)


def test_a_sweeps_runs_are_named_by_their_values_wherever_the_project_is(tmp_path):
    table = {"learner": {"learning_rate": [1e-4, 3e-4]}, "agent": ["a/agent.py:run", "b/agent.py:run"]}
    runs = swept(tmp_path, table)
    assert len(runs) == 4 and runs.keys() == swept(tmp_path / "moved", table).keys()
    name, last = list(runs.items())[-1]
    assert name.startswith("agent=agent.py_run-") and name.endswith(",learner.learning_rate=0.0003")
    assert (last.agent, last.directory) == (f"{tmp_path}/b/agent.py:run", tmp_path)
    assert (last.learner.learning_rate, last.run_dir) == (3e-4, tmp_path / "runs" / name)
    assert len(swept(tmp_path, table, learner={"learning_rate": 1.0})) == 2  # a flag wins
    (routed,) = swept(tmp_path, nested("sweep.route.gpt-4.1", ["openai/gpt-4o"])["sweep"]).values()
    assert routed.route == {"gpt-4.1": "openai/gpt-4o"}


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ([1], "must be a table"),
        ({"seed": 1}, "must be a list"),
        ({"seed": []}, "must be a list"),
        ({"seed": [1, 1]}, "twice"),
        ({"seed": [1, "1"]}, "twice"),
        ({"sed": [1]}, "Did you mean 'seed'"),
        ({"seed": [1, -1]}, "run seed=-1: The setting seed cannot be -1"),
        ({"run_dir": ["a"]}, "names its runs itself"),
        ({"seed": [1, 2], "store": ["postgresql://127.0.0.1/db"]}, "cannot share `store`"),
    ],
)
def test_a_wrong_sweep_is_refused(tmp_path, table, words):
    with pytest.raises(InputError, match=words):
        swept(tmp_path, table)
