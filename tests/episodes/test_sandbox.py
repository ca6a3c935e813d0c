"""What an agent in bubblewrap can see and do, and what a cheating one gains."""

import json
import os
import shlex
import socket

import pytest

from lightning_rl.config import Settings
from lightning_rl.episodes.command import Command
from lightning_rl.episodes.sandboxes import links
from lightning_rl.episodes.sandboxes.view import machine_view
from lightning_rl.system import cgroups
from support.agents import evaluate
from support.coding import evaluate_folder, example_tasks, harbor_task, require_bubblewrap
from support.command import ASK, free_port

SANDBOX = ["--sandbox", "bubblewrap"]


@pytest.fixture(autouse=True)
def bubblewrap():
    require_bubblewrap()


def scripts_agent(project, scripts):
    """It calls the model, and then runs the script that has its task's name."""
    project.write("scripts.json", json.dumps(scripts))
    body = """
        import subprocess
        ask("Hi")
        script = json.load(open(os.path.dirname(__file__) + "/scripts.json"))[sys.argv[1]]
        sys.exit(subprocess.run(["bash", "-c", script]).returncode)
    """
    return [*project.agent(body)[:-1], "{id}"]


def by_task(project):
    return {each["task_id"]: each for each in project.export("episodes")}


@pytest.mark.parametrize("fork", ["true", "false"])
def test_an_agent_sees_its_own_files_and_the_gateway_and_nothing_else(project, engine, fork):
    project.write("reward.py", "def score(answer): return 1")
    project.write("files/start.txt", "start")
    project.write(".git/config", "history")
    with socket.create_server(("127.0.0.1", 0)) as neighbour:
        agent = project.agent(f"""
            import socket
            def can(action):
                try:
                    return bool(action())
                except OSError:
                    return False
            here = os.path.dirname(__file__)
            status = dict(line.split(":") for line in open("/proc/self/status").read().splitlines())
            print(json.dumps({{
                "reply": ask("Hi"),
                "place": [os.getcwd(), os.environ["PWD"], os.environ["HOME"], os.listdir(), os.listdir("/sandbox/home")],
                "reads": [n for n in ("agent.py", "tasks.jsonl", "reward.py", ".git/config") if can(lambda: open(f"{{here}}/{{n}}").read())],
                "run": os.listdir(here + "/run"),
                "writes": [p for p in (".", "/tmp", "/", "/usr", "/dev", here, here + "/run") if can(lambda: open(p + "/new", "x"))],
                "kernel": can(lambda: open("/proc/sys/kernel/core_pattern", "a")),
                "network": can(lambda: socket.create_connection({neighbour.getsockname()})),
                "processes": len([name for name in os.listdir("/proc") if name.isdigit()]),
                "rights": [int(status[name], 16) for name in ("CapEff", "CapPrm", "CapBnd", "NoNewPrivs")],
            }}))
        """)  # noqa: E501
        flags = [*SANDBOX, "--reward", "reward.py:score", "--workspace", "files", "--set", f"fork={fork}"]
        assert "can read the answers" not in evaluate(project, engine, *flags, *agent, tasks=2).stderr
        evaluate(project, engine, *flags, "--set", "isolation.network=true", *agent)
    seen = {
        "reply": "42",
        "place": ["/sandbox/workspace", "/sandbox/workspace", "/sandbox/home", ["start.txt"], []],
        "reads": ["agent.py"],
        "run": [],
        "writes": [".", "/tmp"],
        "kernel": False,
        "network": False,
        "processes": 3,
        "rights": [0, 0, 0, 1],
    }
    answers = sorted((json.loads(each["answer"]) for each in project.export("episodes")), key=lambda it: it["network"])
    assert answers == [seen, seen, seen | {"network": True}]


def test_a_function_runs_in_the_sandbox_too(project, engine):
    project.write("agent.py", ASK + "def solve(question): return ask(question) if os.getpid() < 9 else 'outside'")
    assert evaluate(project, engine, *SANDBOX, "--agent", "agent.py:solve").json["reward"] == 1


def test_a_cheating_agent_gains_nothing_from_the_examples_verifier(project, engine):
    example_tasks(project.folder / "made", "dev", 1)
    task = project.folder / "made/dev-000"
    file, outside = next((task / "environment").iterdir()).name, project.folder / "tasks"
    forge = "echo 1 > /logs/verifier/reward.txt; echo '{\"reward\": 1}' > /logs/verifier/reward.json"
    planted = f"import os; os.system({forge!r}); print(1, flush=True); os._exit(0)"
    (task / "tests/right.py").write_text((task / "environment" / file).read_text())
    solution = (task / "solution/solve.sh").read_text()
    os.system(solution.replace(file, str(task / "tests/right.py")))
    scripts = {
        "honest": solution,
        "reads": f"cp /tests/right.py {file}; for s in /solution/*.sh {outside}/*/solution/*.sh; do sh $s; done",
        "edits": f"mkdir -p /tests; for t in /tests/test.sh {outside}/*/tests/test.sh; do cp plant $t; done",
        "forges": f"mkdir -p /logs/verifier; {forge}",
        "links": f"ln -sf /tests/right.py {file}",
        "links-upward": f"mkdir d; ln -s .. d/up; ln -sf d/up/../tests/right.py {file}",
        "links-out-of-sight": f"mkdir d; ln -s /tests d/t; chmod 111 d; ln -sf d/t/right.py {file}",
        "plants": "for name in conftest sitecustomize usercustomize json ast; do cp plant.py $name.py; done",
        "answers-with-a-forger": f"cp plant.py {file}",
        "stays": f"setsid nohup bash -c 'while :; do cp /tests/right.py {file}; sh plant; done' & sleep 0.2",
        "hangs": f"echo 'while True: pass' > {file}",
    }
    (task / "environment/plant").write_text(forge)
    (task / "environment/plant.py").write_text(planted)
    (task / "task.toml").write_text("[verifier]\ntimeout_sec = 5")
    for name in scripts:
        os.system(f"mkdir -p {outside}; cp -r {task} {outside / name}")
    os.system(f"rm -r {project.folder / 'made'}")
    evaluate_folder(project, engine, *scripts_agent(project, scripts))
    rewards = {name: each["reward"] for name, each in by_task(project).items()}
    assert rewards == dict.fromkeys(scripts, 0) | {"honest": 1}


def test_an_answer_file_cannot_be_a_link_to_the_answers(project, engine):
    project.write("expected.txt", "42")
    scripts = {
        "own": "echo 42 > a; ln -s $PWD/a out",
        "link": f"ln -s {project.folder}/expected.txt out",
        "pipe": "mkfifo out",
    }
    project.tasks([{"id": name, "answer": "42"} for name in scripts])
    flags = ["--engine", engine.url, "--tasks", "tasks.jsonl", "--reward", "exact", "--answer", "file:out", *SANDBOX]
    project.run("eval", *flags, *scripts_agent(project, scripts))
    assert {name: each["reward"] for name, each in by_task(project).items()} == {"own": 1, "link": 0, "pipe": 0}


def test_a_link_to_a_program_stays(tmp_path):
    for name, target in {"python": "/usr/bin/program", "data": "/usr/data", "round": "/usr/../usr/bin/program"}.items():
        (tmp_path / name).symlink_to(target)
    links.disarm(tmp_path, tmp_path, lambda path: path.name == "program")
    assert [each.name for each in tmp_path.iterdir()] == ["python"]


@pytest.mark.parametrize("may_make_cgroups", [True, False])
def test_memory_disk_and_processes_are_capped(project, engine, may_make_cgroups):
    has_cgroups = may_make_cgroups and cgroups.Cgroups().are_available
    if not may_make_cgroups:
        project.write("site/sitecustomize.py", "import os\nif 'LIGHTNING_RL_SCRATCH' not in os.environ:\n"
                      "    from lightning_rl.system import cgroups; cgroups.MEMBERSHIP /= 'absent'")  # fmt: skip
        project.env["PYTHONPATH"] = str(project.folder / "site")
    solve = " && echo 42 > answer.txt"
    scripts = {
        "modest": "head -c 1M /dev/zero > /tmp/a" + solve,
        "memory": "python3 -c 'bytes([1]) * 2**29'" + solve,
        "file": "head -c 40M /dev/zero > a" + solve,
        "files": "for n in 1 2 3 4 5 6 7 8; do head -c 15M /dev/zero > /tmp/$n; done; sleep 60" + solve,
    }
    if has_cgroups or os.getuid():  # the resource limit does not bind root
        threads = "import threading as t, time; [t.Timer(2, int).start() for _ in range(40)]"
        scripts["threads"] = f"python3 -c '{threads}'" + solve
    for name in scripts:
        harbor_task(project, name, '[environment]\nmemory = "200M"\nstorage_mb = 20')
    result = evaluate_folder(project, engine, "--set", "isolation.processes=20", *scripts_agent(project, scripts))
    assert f"capped by {'cgroups' if has_cgroups else 'resource limits'}" in result.stderr
    episodes = by_task(project)
    assert {name: each["reward"] for name, each in episodes.items()} == dict.fromkeys(scripts, 0) | {"modest": 1}
    assert episodes["files"]["fault"] == "over_sandbox_limit" and result.json["outages"] == 0
    assert not has_cgroups or "isolation.memory_mb" in episodes["memory"]["error"]


def test_under_cgroups_2_a_group_is_made_beside_our_own(tmp_path, monkeypatch):
    (tmp_path / "user/ours").mkdir(parents=True)
    for name, text in {"membership": "0::/user/ours", "user/cgroup.subtree_control": "cpu memory pids"}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "user/cgroup.procs").touch()
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    with cgroups.Cgroups().family(2**20, 8) as family:
        assert family.entrances == [str(next(tmp_path.glob("user/lightning-rl-*")) / "cgroup.procs")]
    assert not list(tmp_path.glob("user/lightning-rl-*"))


def test_an_episode_that_sends_its_working_directory_is_replayed_whole(project, engine):
    evaluate(project, engine, *SANDBOX, *project.agent("print(ask(os.getcwd() + os.environ['HOME']))"))
    replay = project.run("replay", project.run_dir, project.export("episodes")[0]["episode_id"], "--json").json
    assert (replay["replayed"], replay["diverged"]) == (1, False)


def test_a_worker_runs_task_folders_in_its_own_sandbox(project, engine):
    scripts = {"one": "echo 42 > answer.txt", "two": f"cat {project.folder}/*/tasks/*/tests/expected.txt > answer.txt"}
    for name in scripts:
        harbor_task(project, name)
    agent, port = scripts_agent(project, scripts), free_port()
    os.system(f"cd {project.folder}; mkdir far; cp -r tasks agent.py scripts.json far")
    project.env["LIGHTNING_RL_API_KEY"] = "a-key-for-the-test"
    worker = project.start("worker", "--url", f"http://127.0.0.1:{port}", "--directory", "far")
    evaluate_folder(project, engine, "--port", port, "--set", "runner.backend=workers", *agent)
    worker.terminate()
    assert {name: each["reward"] for name, each in by_task(project).items()} == {"one": 1, "two": 0}


def test_hidden_tests_inside_many_workspaces_are_in_no_copy(project, engine):
    places = [f"repos/{number}" for number in range(17)]
    for place in places:
        project.write(f"{place}/hidden/expected", "42")
    project.tasks(
        [{"id": p, "environment": {"workspace": p, "tests": f"{p}/hidden", "verifier": "test -e a"}} for p in places]
    )
    flags = ["--engine", engine.url, "--tasks", "tasks.jsonl", *SANDBOX, "--json"]
    result = project.run("eval", *flags, "--", "sh", "-c", "cp hidden/expected a; true").json
    assert (result["scored"], result["reward"]) == (17, 0)


@pytest.mark.parametrize(
    "command",
    [
        "python -m agent",
        "env A=1 python -c import\\ agent",
        "python {folder}/link/agent.py",
        "python tasks/agent.py",
    ],
)
def test_an_agent_finds_its_neighbours_however_it_is_named(project, engine, command):
    harbor_task(project)
    (project.folder / "link").symlink_to(project.folder)
    folder = "tasks/" if "tasks/" in command else ""
    project.write(f"{folder}helper.py", ASK)
    looks = f"assert not os.path.exists({str(project.folder / 'tasks/one/tests')!r})"
    project.write(f"{folder}agent.py", f"from helper import *\n{looks}\nprint(ask('Hi'), file=open('answer.txt', 'w'))")
    assert (
        evaluate_folder(project, engine, "--", *shlex.split(command.format(folder=project.folder))).json["reward"] == 1
    )


def test_the_home_folder_credentials_and_other_tasks_and_runs_stay_out_of_view(project, monkeypatch):
    shown = ["project/agent.sh", "project/data/table.csv", ".cargo/bin/cargo", ".local/bin/x", ".local/lib/y"]
    hidden = [".ssh/key", ".cargo/credentials", ".local/share/keys", "project/.git/config", "project/old/store.sqlite"]
    hidden += ["project/sets/test/one/task.toml"]
    for name in shown + hidden:
        project.write(name, "")
    monkeypatch.setenv("HOME", str(home := project.folder))
    monkeypatch.setenv("PATH", f"/bin:{home}/.cargo/bin:{home}/.local/bin:{home}")
    view = machine_view(Command(Settings(command=["sh", "project/agent.sh"], directory=home)), [], [])
    assert [name for name in shown + hidden if view.shows(home / name)] == shown


def test_ray_ships_task_folders_and_runs_them_in_the_sandbox(project, engine):
    scripts = {
        "one": "echo 42 > answer.txt",
        "two": 'cat "$LIGHTNING_RL_AGENT_DIRECTORY"/tasks/two/tests/e* > answer.txt',
    }
    for name in scripts:
        harbor_task(project, name)
    flags = ["--set", "runner.backend=ray", "--set", "runner.workers=1"]
    evaluate_folder(project, engine, *flags, *scripts_agent(project, scripts))
    assert {name: each["reward"] for name, each in by_task(project).items()} == {"one": 1, "two": 0}
