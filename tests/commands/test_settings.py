import re
import shlex
from pathlib import Path

import pytest

from lightning_rl import InputError
from lightning_rl.commands import arguments, help_screens, settings_files, sweep, sweep_folders
from lightning_rl.commands.settings import resolve
from lightning_rl.episodes.command import Command
from lightning_rl.episodes.scoring import Scorer
from lightning_rl.episodes.task_sets import load_tasks
from lightning_rl.learning.credit import Credit
from lightning_rl.store import directory

FOLDER = Path(__file__).parents[2] / "examples"
TESTED_ELSEWHERE = ("coding", "geoquery", "live", "plugin", "vision")
EXAMPLES = sorted(file for file in FOLDER.glob("*/*.toml") if file.parent.name not in TESTED_ELSEWHERE)
TEXT = '# Réglages\nmodel = "a/b"\ntasks = "tasks.jsonl"\n\n[learner]\nlora_rank = 8\n'


@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: f"{file.parent.name}/{file.name}")
def test_every_shipped_settings_file_loads_and_holds_its_tasks_out(file):
    settings = resolve("train", settings_files.read_file(file), {})
    Credit(settings)
    train, held_out = (
        load_tasks(path, Command(settings), Scorer(settings)) for path in (settings.tasks, settings.eval_tasks)
    )
    assert len(held_out) >= 200
    assert not {task.fields["question"] for task in train} & {task.fields["question"] for task in held_out}


def test_the_live_example_loads_and_reports_on_other_tasks_than_its_gate():
    settings = resolve("serve", settings_files.read_file(FOLDER / "live/lightning-rl.toml"), {"learn": True})
    gate, held_out = (
        {task.content for task in load_tasks(path, Command(settings), Scorer(settings))}
        for path in (settings.eval_tasks, FOLDER / "live/held_out.jsonl")
    )
    assert (len(gate), len(held_out), len(gate & held_out)) == (100, 200, 0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_settings_from_windows_and_paths_beside_the_file(tmp_path, encoding):
    (tmp_path / "tasks.jsonl").touch()
    (tmp_path / "s.toml").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    settings = resolve("train", settings_files.read_file(tmp_path / "s.toml"), {"learner": {"lora_alpha": "4"}})
    assert (settings.model, settings.tasks) == ("a/b", tmp_path / "tasks.jsonl")
    assert (settings.learner.lora_rank, settings.learner.lora_alpha) == (8, 4)


def test_eval_of_a_run_keeps_all_that_decides_its_scores(tmp_path):
    deciding = {"timeout": 7, "failure_reward": -1, "score_unfinished": True, "evaluation": {"temperature": 0.5}}
    deciding |= {"shaping": ["overlong"], "max_tokens": 9, "max_calls": 3, "fork": False}
    where = {"run_dir": str(tmp_path / "run")}
    trained = resolve("train", {}, {"model": "a/b", "command": ["agent"], **deciding, **where})
    with directory.opened(trained.run_dir) as store:
        directory.remember(store, trained.run_dir, trained, training={})
    again = resolve("eval", {}, where)
    assert again.model_dump(include=set(deciding)) == trained.model_dump(include=set(deciding))
    assert resolve("eval", {}, where | {"timeout": 8}).timeout == 8


def test_eval_of_a_run_keeps_the_settings_of_the_plugins_that_it_uses_and_of_no_others(tmp_path):
    methods = {"rooms": {"size": 3}, "overlong": {"limit": 5}, "clipped": {"low": 0.1}}
    plugins = {"environment": [str(tmp_path / "rooms.py")], "shaping": ["overlong"], "methods": methods}
    where = {"run_dir": str(tmp_path / "run")}
    trained = resolve("train", {}, {"model": "a/b", "command": ["agent"], **plugins, **where})
    with directory.opened(trained.run_dir) as store:
        directory.remember(store, trained.run_dir, trained, training={})
    assert resolve("eval", {}, where).methods == {"rooms": {"size": 3}, "overlong": {"limit": 5}}


@pytest.mark.parametrize("command", ["train", "eval"])
def test_a_runs_own_plugin_that_had_settings_can_be_replaced(tmp_path, command):
    own = {"shaping": [str(tmp_path / "bonus.py")], "methods": {"bonus": {"size": 3}}}
    where = {"run_dir": str(tmp_path / "run")}
    trained = resolve("train", {}, {"model": "a/b", "command": ["agent"], **own, **where})
    with directory.opened(trained.run_dir) as store:
        directory.remember(store, trained.run_dir, trained, training={})
    assert resolve(command, {}, where | {"shaping": ["overlong"]}).shaping == ["overlong"]


@pytest.mark.parametrize("file", [{}, {"command": ["agent"], "model": "x/y", "max_tokens": 9, "route": {"b": "p/b"}}])
def test_a_sweeps_run_keeps_its_values_above_the_file_and_below_flags(tmp_path, file):
    lists = {"max_tokens": [4], "model": ["a/b"], "group_size": [6], "route": {"a.1": ["p/a"]}, "agent": ["a.py:run"]}
    given = {"run_dir": str(tmp_path), "sweep": lists}
    (trained,) = sweep.runs(file, given).values()
    sweep_folders.mark(trained.run_dir, sweep_folders.Membership(1, list(sweep.swept(file, given))))
    with directory.opened(trained.run_dir) as store:
        directory.remember(store, trained.run_dir, trained, training={})
    again = resolve("eval", file, where := {"run_dir": str(trained.run_dir)})
    assert (again.max_tokens, again.model, again.route, again.group_size) == (4, "a/b", trained.route, 1)
    assert (again.agent, again.command) == ("a.py:run", [])
    flagged = resolve("eval", file, where | {"max_tokens": 2, "command": ["other"]})
    assert (flagged.max_tokens, flagged.agent, flagged.command) == (2, None, ["other"])
    assert resolve("serve", file, where).model == "a/b"


@pytest.mark.parametrize("line", ["model = “a/b”", 'tasks = "C:\\Users\\me"'])
def test_a_word_processors_toml_names_the_line(tmp_path, line):
    (tmp_path / "s.toml").write_text(f"steps = 1\n{line}\n")
    with pytest.raises(InputError, match=r"line 2.*straight quotes"):
        settings_files.read_file(tmp_path / "s.toml")


@pytest.mark.parametrize(
    ("flags", "field", "message"),
    [
        (["--set", "bach_size=2"], "question", "Did you mean 'batch_size'"),
        (["--set", "learner.lora_rnak=2"], "question", "Did you mean 'learner.lora_rank'"),
        (["--set", "methods.cliped.low=0.1"], "question", "Did you mean 'clipped'"),
        (["--set", "methods.clipped.lo=0.1"], "question", "Did you mean 'methods.clipped.low'"),
        (["--step", 2], "question", "Did you mean '--steps'"),
        (["--steps", "many"], "question", "steps cannot be 'many'"),
        (["--reward", "exactly"], "question", "Did you mean 'exact'"),
        (["--reward", "reward.py:score"], "question", "Did you mean 'answer'"),
        ([], "qestion", "Did you mean 'question'"),
        (["--tasks", "lacking.jsonl"], "question", "line 2: the task has no 'question'"),
        (["--tasks", "empty.jsonl"], "question", "has no tasks"),
        (["--tasks", "task.jsonl"], "question", "Did you mean 'tasks.jsonl'"),
        (["--expected-field", "label"], "question", "--expected-field names the field of the right answers"),
        (["--reward", "numeric", "--expected-field", "question"], "question", "Task 0"),
    ],
)
def test_bad_input_exits_2_before_anything_starts(project, flags, field, message):
    project.tasks([{"question": "Why?", "answer": "1"}])
    project.tasks([{"question": "a", "answer": "1"}, {"answer": "2"}], "lacking.jsonl")
    project.write("empty.jsonl", "")
    project.write("reward.py", "def score(anser): ...")
    usual = ["--model", "never-loaded", "--tasks", "tasks.jsonl", "--reward", "exact"]
    result = project.run("train", *usual, *flags, *project.agent()[:-1], f"{{{field}}}", code=2)
    assert message in result.stderr
    assert not project.run_dir.exists()


@pytest.mark.parametrize(
    ("command", "advice"),
    [("train", "given with --set"), ("status", r"Use it as: lightning-rl status .* run_dir$")],
)
def test_an_unknown_flag_gets_advice_that_its_command_can_follow(command, advice):
    with pytest.raises(InputError, match=advice):
        arguments.parse([command, "--folder", "runs/train"])


def shown_by(capsys, *words):
    with pytest.raises(SystemExit, match="0"):
        arguments.parse(list(words))
    return capsys.readouterr().out


@pytest.mark.parametrize("command", help_screens.FIRST_SCREENS)
def test_help_is_one_screen_whose_examples_are_accepted_and_help_all_has_the_rest(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    first, everything = shown_by(capsys, command, "--help"), shown_by(capsys, command, "--help-all")
    assert len(first.splitlines()) <= 24 and f"lightning-rl {command} --help-all" in first
    assert "--model" in first and "--max-context" not in first and "--max-context" in everything
    examples = re.findall(r"^  lightning-rl (.*)", first.replace("\\\n", ""), re.M)
    assert {arguments.parse(shlex.split(each)).name for each in examples} == {command}


def test_the_list_of_commands_has_them_all_and_leads_with_those_of_a_first_run(capsys):
    listed = re.findall(r"^  (\w+)  ", shown_by(capsys, "--help"), re.M)
    assert listed[:3] == ["init", "plan", "train"] and sorted(listed) == sorted(arguments.build()[1])


@pytest.mark.parametrize("command", [["--help"], ["status", "run"], ["eval"]])
@pytest.mark.own_processes
def test_what_needs_no_model_imports_no_torch(project, engine, command):
    project.tasks(1)
    flags = ["--engine", engine.url, "--tasks", "tasks.jsonl", *project.agent()]
    if command != ["eval"]:
        project.run("eval", *flags)
    result = project.run(*command, *flags * (command == ["eval"]), env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in (result.stderr + project.log("gateway")).splitlines()}
    assert "lightning_rl.commands" in imported
    assert not imported & {"torch", "transformers", *["aiohttp"] * (command != ["eval"])}
    assert set(engine.paths) == {"/health", "/v1/models", "/v1/chat/completions"}
    assert len(engine.requests) == 1


def test_a_mistyped_run_directory_is_named_with_the_run_that_was_meant(project, engine):
    project.tasks(1)
    project.write("lightning-rl.toml", f"engine = '{engine.url}'\ntasks = 'tasks.jsonl'")
    first, again, mistyped = (
        project.run("eval", "--run-dir", name, *project.agent()).stderr for name in ("mine", "mine", "mien")
    )
    assert "mine holds no run" in first and "holds no run" not in again
    assert "mien holds no run" in mistyped and "Did you mean 'mine'?" in mistyped


def test_any_text_reaches_the_agent_in_a_shell_that_knows_only_ascii(project, engine):
    engine.script = lambda body: body["messages"][0]["content"]
    project.tasks([{"question": "Café 👩", "answer": "Café 👩"}])
    flags = ["--engine", engine.url, "--tasks", "tasks.jsonl", "--reward", "exact", "--json", *project.agent()]
    shell = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert project.run("eval", *flags, env=shell).json["reward"] == 1
