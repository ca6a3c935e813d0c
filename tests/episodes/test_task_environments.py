"""Task folders, rows with their own environment, verifiers, and what protects a run that has no sandbox."""

import json
import os
import sys

import pytest

from lightning_rl.config import Settings
from lightning_rl.episodes.sandboxes import choice
from lightning_rl.episodes.task_environments import TaskEnvironments
from lightning_rl.errors import InputError
from lightning_rl.records import Task, TaskEnvironment
from support.agents import evaluate
from support.coding import evaluate_folder, harbor_task, require_bubblewrap

SOLVE = "open('answer.txt', 'w').write(ask('Hi') + '\\n')"


def read(project, name="tasks", **settings):
    return TaskEnvironments(Settings(**settings)).read(project.folder / name, [], [])


def agent(project, body=SOLVE):
    return [*project.agent(body)[:-1], "{id}"]


def outcomes(project):
    return {each["task_id"]: (each["reward"], each["fault"]) for each in project.export("episodes")}


def test_a_task_folder_is_read_as_harbor_reads_it(project, monkeypatch):
    monkeypatch.setenv("COLOUR", "red")
    config = """
        task.name = "org/named"
        agent.timeout_sec = 30
        [environment]
        memory = "2G"
        network_mode = "public"
        env = { A = "${COLOUR}", B = "${ABSENT_HERE:-blue}" }
    """
    instruction = "\ufeff<!-- harbor-canary GUID 1 -->\r\n# another CANARY\r\n\r\n# Title\r\nFeed the canary.\r\n"
    harbor_task(project, "deep/first", config, **{"instruction.md": instruction})
    harbor_task(project, "second", **{"environment/Dockerfile": "FROM scratch"})
    first, second = read(project)
    assert (first.id, first.fields["instruction"]) == ("org/named", "# Title\nFeed the canary.")
    assert first.fields["Solution"] == "#!/bin/bash\necho 42 > answer.txt\n"
    own = first.environment
    assert (own.memory_mb, own.network, own.agent_seconds, own.workdir) == (2048, True, 30, "/app")
    assert own.variables == {"A": "red", "B": "blue"}
    assert (second.id, second.environment.network, second.environment.workspace) == ("second", False, None)
    assert [task.id for task in read(project, "tasks/second")] == ["second"]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("[[steps]]\nname = 'a'", "several steps"),
        ("environment.network_mode = 'allowlist'", "allowed hosts"),
        ("environment.env.A = '${ABSENT_HERE}'", "ABSENT_HERE"),
        ("environment.env.A = '${LIGHTNING_RL_API_KEY}'", "own secret"),
        ("environment.memory = 'lots'", "no size"),
        ("environment.memory_mb = 'lots'", "memory_mb"),
        ("[environment", "line 1|end of document"),
    ],
)
def test_a_task_folder_that_cannot_be_run_is_refused_by_name(project, config, words, monkeypatch):
    monkeypatch.setenv("LIGHTNING_RL_API_KEY", "the run's key")
    harbor_task(project, "odd-one", config)
    with pytest.raises(InputError, match=f"odd-one.*({words})"):
        read(project)


@pytest.mark.parametrize(
    ("config", "sandbox", "words"),
    [
        ("environment.docker_image = 'x'", None, "has its own image.*docker is absent; podman is absent"),
        ("environment.docker_image = 'x'", "bubblewrap", "Use docker or podman"),
        ("", "none", "needs a sandbox"),
        ("", None, "apt install bubblewrap"),
        ("", "docker", "isolation.image"),
    ],
)
def test_a_task_is_refused_where_no_sandbox_can_run_it(project, monkeypatch, config, sandbox, words):
    monkeypatch.setattr(choice, "why_unusable", lambda kind: f"{kind} is absent")
    harbor_task(project, "odd-one", config)
    with pytest.raises(InputError, match=f"odd-one.*{words}"):
        choice.kind_for(read(project)[0], Settings(sandbox=sandbox))


@pytest.mark.parametrize(
    ("environment", "sandbox", "kind"),
    [
        (None, None, "none"),
        (None, "none", "none"),
        (None, "bubblewrap", "bubblewrap"),
        (TaskEnvironment(verifier="true"), None, "none"),
        (TaskEnvironment(writes_reward=True), None, "bubblewrap"),
        (TaskEnvironment(image="x"), None, "docker"),
        (TaskEnvironment(image_folder="x"), "podman", "podman"),
    ],
)
def test_a_task_gets_the_sandbox_that_was_asked_for_or_the_least_that_it_needs(monkeypatch, environment, sandbox, kind):
    monkeypatch.setattr(choice, "why_unusable", lambda kind: None)
    task, settings = Task("t", {}, environment), Settings(sandbox=sandbox)
    assert (choice.kind_for(task, settings), choice.is_unconfined(task, settings)) == (kind, kind == "none")


def test_a_verifiers_reward_is_read_and_a_missing_one_is_not_zero(project, engine):
    require_bubblewrap()
    checks = {
        "text": "echo 0.5 > /logs/verifier/reward.txt; exit 3",
        "both": """echo 0 > /logs/verifier/reward.txt; echo '{"reward": 1, "n": 9}' > /logs/verifier/reward.json""",
        "one name": """echo '{"accuracy": 0.25}' > /logs/verifier/reward.json""",
        "no score": """echo '{"passed": 3, "total": 4}' > /logs/verifier/reward.json""",
        "missing": "echo pytest is not installed",
        "nan": "echo nan > /logs/verifier/reward.txt",
        "windows": "echo 1 > /logs/verifier/reward.txt\r\ntrue\r",
        "no key": '[ "$OPENAI_API_KEY" ] || echo 1 > /logs/verifier/reward.txt',
    }
    for name, check in checks.items():
        harbor_task(project, name, check=check)
    evaluate_folder(project, engine, *agent(project))
    episodes = {each["task_id"]: each for each in project.export("episodes")}
    scores = {"text": 0.5, "both": 1, "one name": 0.25, "windows": 1, "no key": 1}
    assert {name: each["reward"] for name, each in episodes.items()} == dict.fromkeys(checks) | scores
    assert "pytest is not installed" in episodes["missing"]["error"]
    assert "reward_weights.passed=1" in episodes["no score"]["error"]


def test_the_workspace_is_scored_however_the_agent_ended(project, engine):
    require_bubblewrap()
    endings = {"time": "import time; time.sleep(99)", "calls": "ask('a'); ask('b')", "crash": "sys.exit(1)"}
    for name in endings:
        harbor_task(project, name, "agent.timeout_sec = 3" if name == "time" else "")
    command = ["--max-calls", 2, *agent(project, f"with open('answer.txt', 'w') as f: print(ask('Hi'), file=f)\nexec({endings}[sys.argv[1]])")]  # fmt: skip  # noqa: E501
    assert evaluate_folder(project, engine, *command).json["reward"] == 1
    assert evaluate_folder(project, engine, "--set", "score_unfinished=false", *command, code=1).json["reward"] == 0


@pytest.mark.parametrize("sandbox", ["none", "bubblewrap"])
def test_a_row_names_its_own_workspace_set_up_and_verifier(project, engine, sandbox):
    require_bubblewrap()
    project.write("data/a/start", "4")
    project.write("data/b/start", "5")
    project.write("data/checks/expected", "4242")
    usual = {"setup": "echo -n 2 >> start", "tests": "checks", "verifier": 'cmp start "$TESTS/expected"'}
    rows = [{"id": name, "environment": usual | {"workspace": name}} for name in "ab"]
    project.tasks([*rows, {"id": "c", "environment": usual | {"setup": "echo no such branch; false"}}], "data/t.jsonl")
    flags = ["--engine", engine.url, "--tasks", "data/t.jsonl", "--sandbox", sandbox]
    result = project.run("eval", *flags, *agent(project, "open('start', 'a').write(ask('Hi'))"))
    assert outcomes(project) == {"a": (1, None), "b": (0, None), "c": (None, "crash_before_any_call")}
    assert "set-up exited with code 1:\nno such branch" in result.stderr


def test_only_the_field_environment_gives_a_row_commands(project):
    project.tasks([{"setup": "Why did the hen cross?", "workspace": "sales", "environment": "forest"}])
    assert read(project, "tasks.jsonl")[0].environment is None
    project.tasks([{"id": 1, "environment": {"workspace": "prod", "region": "eu"}}])
    assert read(project, "tasks.jsonl")[0].environment is None
    project.write("t.csv", "id,Environment.Verifier\n1,make test")
    assert read(project, "t.csv")[0].environment.verifier == "make test"
    project.tasks([{"id": 1, "environment": {"setup": "true", "verifer": "true"}}])
    with pytest.raises(InputError, match="'verifier'"):
        read(project, "tasks.jsonl")


def test_a_plugin_gives_tasks_their_environment(project):
    source = """
        from lightning_rl import hookimpl
        from lightning_rl.records import TaskEnvironment

        @hookimpl(specname="environment")
        def mine(task):
            return TaskEnvironment(verifier="pytest " + task["question"])
    """
    project.tasks(1)
    (task,) = read(project, "tasks.jsonl", environment=str(project.write("mine.py", source)))
    assert task.environment.verifier == "pytest q0"


@pytest.mark.parametrize("victim", ["reward.py", "tasks.jsonl"])
def test_without_a_sandbox_a_changed_reward_or_task_file_stops_the_run(project, engine, victim):
    project.write("reward.py", "def score(answer): return 0")
    flags = ["--reward", "reward.py:score"]
    touched = evaluate(project, engine, *flags, *project.agent(f"os.utime({victim!r}); print(ask('Hi'))"), tasks=2)
    assert touched.stderr.count("can read the answers") == 1
    result = evaluate(project, engine, *flags, *project.agent(f"ask('Hi'); open({victim!r}, 'a').write(' ')"), code=1)
    assert f"{victim} has changed during the run" in result.stderr


def test_an_answer_that_hangs_the_reward_fails_unless_all_do(project, engine):
    project.write("reward.py", "import time\ndef score(answer): return 1 if answer == 'q0' else time.sleep(99)")
    project.tasks(4)
    flags = ["--engine", engine.url, "--tasks", "tasks.jsonl", "--reward", "reward.py:score", "--timeout", 4, "--json"]
    result = project.run("eval", *flags, *project.agent("ask('Hi'); print(sys.argv[1])")).json
    assert (result["reward"], result["scored"], result["failed"]) == (0.25, 4, 3)
    assert outcomes(project) == {"0": (1, None)} | dict.fromkeys("123", (0, "reward_timeout"))
    assert project.run("eval", *flags, *project.agent("ask('Hi')")).json["scored"] == 0


FAKE_ENGINE = """
import json, os, pathlib, sys
arguments = sys.argv[1:]
assert not os.environ.keys() & {"LIGHTNING_RL_API_KEY", "LIGHTNING_RL_STORE_PASSWORD"}, "it has the run's secrets"
with open(os.environ["COMMANDS"], "a") as file:
    print(json.dumps(arguments), file=file)
if arguments[0] == "inspect":
    print("/testbed")
if arguments[0] == "cp" and arguments[1].endswith(":/logs/."):
    (folder := pathlib.Path(arguments[2], "verifier")).mkdir()
    (folder / "reward.txt").write_text("0.75")
if "--env=OPENAI_API_KEY" in arguments:  # the agent's call, as the relay's container would pass it on
    import socket
    mount = next(word for line in open(os.environ["COMMANDS"]) for word in json.loads(line) if "=/gateway" in word)
    (link := socket.socket(socket.AF_UNIX)).connect(mount.split("source=")[1].split(",")[0])
    body = json.dumps({"messages": [{"role": "user", "content": "Hi"}]})
    head = f"Host: 127.0.0.1\\r\\nx-api-key: {os.environ['OPENAI_API_KEY']}\\r\\nContent-Length: {len(body)}"
    link.sendall(f"POST /v1/chat/completions HTTP/1.1\\r\\n{head}\\r\\n\\r\\n{body}".encode())
    print(link.recv(12).decode())
"""


@pytest.mark.parametrize("name", ["docker", "podman"])
def test_the_commands_that_a_container_engine_is_given(project, engine, name):
    project.write(f"bin/{name}", f"#!{sys.executable} -I{FAKE_ENGINE}").chmod(0o755)
    project.env |= {"PATH": f"{project.folder}/bin:{os.environ['PATH']}", "COMMANDS": str(project.folder / "commands")}
    project.env |= {"LIGHTNING_RL_API_KEY": "a-key-for-the-test", "LIGHTNING_RL_STORE_PASSWORD": "a-password"}
    harbor_task(project, "one", "environment.memory_mb = 512", **{"environment/Dockerfile": "FROM scratch"})
    result = evaluate_folder(project, engine, "--sandbox", name, "--", "agent-of-the-image", "{id}")
    assert result.json["reward"] == 0.75 and project.export("episodes")[0]["answer"] == "HTTP/1.1 200"

    given = [" ".join(json.loads(line)) for line in (project.folder / "commands").read_text().splitlines()]
    relay, container = (each for each in given if each.startswith("run "))
    relays_name, own_name = (each.split()[3] for each in (relay, container))
    assert "--network none" in relay and f"--network container:{relays_name}" in container
    assert "--memory 512m --pids-limit 1024" in container and "tasks" not in container
    in_order = [
        f"build --tag {container.split()[-2]} {project.folder}/tasks/one/environment",
        f"{own_name} agent-of-the-image one",
        f"restart -t 0 {own_name}",
        f"{own_name} rm -rf /tests",
        f"/. {own_name}:/tests",
        f"{own_name} rm -rf /logs",
        "exec /tests/test.sh",
        f"rm --force {own_name}",
        f"rm --force {relays_name}",
    ]
    rest = iter(given)
    assert all(any(words in command for command in rest) for words in in_order), given
    assert "--workdir=/testbed" in " ".join(given) and "lrl-episode" not in " ".join(given)


def test_an_agent_written_for_agent_lightning_posts_its_reward(project, engine):
    body = """
        headers = {"Authorization": "Bearer " + os.environ["AGL_KEY"]}
        os.environ["OPENAI_BASE_URL"] = os.environ["AGL_OPENAI_BASE_URL"]
        for value in (0.1, 0.5 * (ask(sys.argv[1]) == "42")):
            event = json.dumps({"event_type": "reward", "data": {"value": value}}).encode()
            urllib.request.urlopen(urllib.request.Request(os.environ["AGL_EVENT_URL"], event, headers))
    """
    assert evaluate(project, engine, *project.agent(body)).json["reward"] == 0
    flags = ["--engine", engine.url, "--tasks", "tasks.jsonl", "--reward", "posted", "--json"]
    assert project.run("eval", *flags, *project.agent(body)).json["reward"] == 0.5


def test_callers_that_are_not_the_policy_and_refused_requests_are_reported(project, engine):
    engine.script = lambda body: "42" if "clerk" in body["messages"][0]["content"] else "Bye"
    body = """
        def call(system, **more):
            ask(messages=[{"role": "system", "content": system}, {"role": "user", "content": "Hi"}], **more)
        call("Check the grammar.")
        call("You are a clerk.")
        call("You are a customer.")
        try:
            call("You are a clerk.", audio={"voice": "x"})
        except OSError:
            pass
    """
    result = evaluate(project, engine, "--ignore-agents", "customer", "--answer", "last-reply", *project.agent(body))
    assert result.json["reward"] == 1
    assert [call["skipped"] for call in project.export()] == [None, None, "ignored_agent", "refused_by_engine"]
    told = " ".join(result.stderr.split())
    assert "customer is in --ignore-agents" in told and "was refused: `audio`" in told
    assert "'Check the grammar.', is not one that we recognise" in told
