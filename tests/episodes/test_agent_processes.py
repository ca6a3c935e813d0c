"""The agent's process: what it is given, how faithful a fork is, and how it ends."""

import asyncio
import json
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest

from lightning_rl.episodes.inside import invoke
from lightning_rl.system.launcher import Launcher
from support.agents import evaluate, recorded
from support.command import ASK
from support.scripted import ScriptedEngine

both_ways = pytest.mark.parametrize("fork", ["fork=true", "fork=false"])


def cases(**answers):
    return [{"id": name, "question": name, "answer": answer} for name, answer in answers.items()]


def by_task(project):
    return {episode.task_id: episode for episode in recorded(project.run_dir)[0]}


@both_ways
def test_agents_that_hang_die_leave_children_or_flood(project, engine, fork):
    agent = project.agent("""
        import signal, subprocess, time
        ask("first")
        if sys.argv[1] == "sleeps":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(10**6)
        if sys.argv[1] == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if sys.argv[1] == "leaves":
            subprocess.run(["sh", "-c", "sleep 10000 &"], start_new_session=True)
        if sys.argv[1] == "floods":
            for _ in range(1024):
                print("x" * 2**20)
        print(42)
    """)
    project.tasks(cases(sleeps="42", killed="42", leaves="42", floods="42"))
    flags = ["--engine", engine.url, "--tasks", "tasks.jsonl", "--reward", "exact", "--timeout", 6, "--set", fork]
    process = project.start("eval", *flags, "--json", *agent)
    watched, most = psutil.Process(process.pid), 0
    while process.poll() is None:
        most = max(most, watched.memory_info().rss)
        time.sleep(0.02)
    result = project.finish(process)

    assert {name: result.json[name] for name in ("episodes", "failed", "timed_out", "reward")} == {
        "episodes": 4,
        "failed": 2,
        "timed_out": 1,
        "reward": 0.25,
    }
    faults = {name: episode.fault for name, episode in by_task(project).items()}
    assert faults == {"sleeps": "timeout", "killed": "crash", "leaves": None, "floods": "too_much_output"}
    for told in ("still running after 6 s", "was killed", "printed more than the limit"):
        assert told in result.stderr
    assert most < 300 * 2**20
    assert not project.processes()


@both_ways
def test_hostile_text_stays_one_argument(project, engine, fork):
    texts = [
        "$(touch x)",
        "`touch x`; touch x",
        "'a' \"b\" \\",
        "{answer} {episode} {}",
        "a\nb",
        "-c",
        "é😀",
        "\x1b[2J",
    ]
    agent = project.agent("print(json.dumps(sys.argv[1:]))")
    tasks = [{"id": f"../{i}", "question": text, "answer": "secret"} for i, text in enumerate(texts)]
    result = evaluate(project, engine, "--set", fork, *agent, "<{question}>", '{"a": 1}', "${HOME}", tasks=tasks)
    answers = [json.loads(episode.answer) for episode in by_task(project).values()]
    assert answers == [[text, f"<{text}>", '{"a": 1}', "${HOME}"] for text in texts]
    assert not list(project.folder.rglob("x"))
    assert "\x1b" not in result.stderr


def test_an_agent_with_its_own_cache_is_told_about(project, engine):
    agent = project.agent("""
        if not os.path.exists("cache"):
            open("cache", "w").write(ask(sys.argv[1]))
        print(open("cache").read())
    """)
    result = evaluate(project, engine, "--concurrency", 1, *agent, tasks=3)
    assert result.json["without_calls"] == 2
    assert "2 made no model call" in result.stderr
    assert "caches replies on disk" in result.stderr


PROBE = """
import atexit, ctypes, multiprocessing, os, pickle, signal, sys, threading, time
import __main__, certifi, neighbour

class Own:
    pass

def square(x):
    return x * x

def late():
    time.sleep(0.05)
    print("thread")

if __name__ == "__main__":
    print(sys.argv, sys.orig_argv[1:], __file__, __package__, __spec__ and __spec__.name, __main__.Own is Own)
    print(sorted(name for name in globals() if name.startswith("__")), sys.path, os.getcwd(), neighbour.NAME)
    print(type(pickle.loads(pickle.dumps(Own()))).__name__, repr(sys.stdin.read()), threading.active_count())
    print([str(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGCHLD, signal.SIGTERM, signal.SIGPIPE)])
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.map(square, [3]))
    unclosed = open(os.environ["NOTE"], "w")
    unclosed.write("flushed")
    atexit.register(print, "atexit")
    threading.Thread(target=late).start()
    threading.Thread(target=time.sleep, args=[10**6], daemon=True).start()
    ctypes.CDLL(None).printf(b"from C\\n")
"""


@pytest.mark.parametrize("start", [["app/probe.py"], ["-m", "app.probe"]], ids=["script", "module"])
def test_a_fork_behaves_as_plain_python(project, engine, start):
    project.write("app/probe.py", PROBE)
    for folder in ("app/", ""):
        project.write(f"{folder}neighbour.py", f"NAME = {folder!r}")
    project.env["NOTE"] = str(project.folder / "note")
    project.env.pop("PYTHONUNBUFFERED", None)
    command = [sys.executable, *start, "q0"]
    plain = subprocess.run(
        command, cwd=project.folder, env=project.env, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert plain.stdout.splitlines()[-3:] == ["thread", "atexit", "from C"], plain.stderr
    (project.folder / "note").unlink()
    evaluate(project, engine, "--answer", "stdout", "--", *command)
    assert by_task(project)["0"].answer == plain.stdout
    assert (project.folder / "note").read_text() == "flushed"


def test_libraries_are_imported_once_and_randomness_is_not_shared(project, engine):
    agent = project.agent("""
        preloaded = "numpy.random" in sys.modules
        import random, uuid
        import numpy.random
        print(json.dumps([preloaded, random.random(), numpy.random.random(), uuid.uuid4().hex]))
    """)
    evaluate(project, engine, *agent, tasks=4)
    preloaded, *draws = zip(*(json.loads(episode.answer) for episode in by_task(project).values()), strict=True)
    assert all(preloaded)
    assert [len(set(each)) for each in draws] == [4, 4, 4]


def test_the_fork_server_imports_libraries_before_any_process_is_asked_for(tmp_path):
    (tmp_path / "tenacity.py").write_text("open('imported', 'w').close(); exit()")  # a known library's name

    async def preload():
        with closing(Launcher(env={"PYTHONPATH": str(tmp_path)}, cwd=tmp_path)) as launcher:
            await launcher.preload(["tenacity"], [])
            while not (tmp_path / "imported").exists():
                await asyncio.sleep(0.01)
            process = await launcher.start(["/bin/sh", "-c", "exit 3"], {}, tmp_path, [0, 1, 2], grace=1)
            return await process.exit

    assert asyncio.run(asyncio.wait_for(preload(), 60)) == 3


def test_the_sdks_first_call_work_is_done_before_the_fork(project, engine):
    agent = project.agent("""
        import anthropic.resources.messages, openai.resources.chat, openai.resources.responses
        replies = [anthropic.types.Message, openai.types.chat.ChatCompletion, openai.types.responses.Response]
        print([reply.__pydantic_complete__ for reply in replies])
    """)
    evaluate(project, engine, *agent)
    assert by_task(project)["0"].answer == "[True, True, True]"
    assert engine.requests == []


@both_ways
def test_exit_codes_and_errors_are_pythons_own(project, engine, fork):
    ends = {"none": "sys.exit()", "three": "sys.exit(3)", "text": "sys.exit('bad')", "raises": "1 / 0"}
    ends |= {"hard": "os._exit(7)", "signal": "os.kill(os.getpid(), 15)", "wraps": "sys.exit(257)"}
    tasks = [{"id": name, "question": code, "answer": "42"} for name, code in ends.items()]
    evaluate(project, engine, "--set", fork, *project.agent("exec(sys.argv[1])"), tasks=tasks)
    episodes = by_task(project)
    codes = {"none": 0, "three": 3, "text": 1, "raises": 1, "hard": 7, "signal": -15, "wraps": 1}
    assert {name: episode.exit_code for name, episode in episodes.items()} == codes
    assert episodes["text"].stderr == "bad\n"
    assert "agent.py" in episodes["raises"].stderr.splitlines()[1]
    assert episodes["raises"].stderr.endswith("ZeroDivisionError: division by zero\n")


@pytest.mark.parametrize("module", ["openai.py", "agents/__init__.py", "secrets.py", "certifi.py"])
def test_a_users_module_shadows_a_library(project, engine, module):
    """numpy.random imports `secrets`, so the fork server has the standard one."""
    name = module.removesuffix(".py").split("/")[0]
    project.write(module, "VALUE = 42\nrandbits = __import__('random').getrandbits")
    agent = project.agent(f"import numpy.random\nimport {name}\nprint({name}.VALUE)")
    result = evaluate(project, engine, "--concurrency", 1, *agent, tasks=2)
    assert result.json["reward"] == 1
    assert "adapter" not in result.stderr


def test_certificates_are_all_there_when_a_context_is_used(project, engine):
    agent = project.agent("""
        import ssl, certifi
        looked_at, used = (ssl.create_default_context(cafile=certifi.where()) for _ in range(2))
        count = ssl.SSLContext.__base__.cert_store_stats
        before = count(used)["x509"]
        used.wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_hostname="localhost")
        print(json.dumps([before, count(used)["x509"], looked_at.cert_store_stats()["x509"]]))
    """)
    evaluate(project, engine, *agent)
    plain = subprocess.run([sys.executable, project.folder / "agent.py"], capture_output=True, text=True).stdout
    total = json.loads(plain)[0]
    assert total > 50
    assert json.loads(by_task(project)["0"].answer) == [0, total, total]


@pytest.mark.parametrize(
    ("form", "answer"),
    [("last-line", "last"), ("stdout", "first\nlast\n\n"), ("last-reply", "42"), ("file:out/a.txt", "q1 é")],
)
def test_answer_forms(project, engine, form, answer):
    agent = project.agent("""
        ask("question")
        if sys.argv[2].startswith("file:"):
            os.mkdir("out")
            open("out/a.txt", "w", encoding="utf-8").write(sys.argv[1] + " é")
        print("first\\nlast\\n")
    """)
    evaluate(project, engine, "--answer", form, *agent, form, tasks=2)
    assert by_task(project)["1"].answer == answer
    assert not (project.folder / "out").exists()


def test_an_answer_file_that_a_module_is_told_to_write_is_not_a_stale_one(project, engine):
    project.write("out.txt", "stale")
    project.write("input.txt", "42")
    project.agent("open(sys.argv[2], 'w').write(open(sys.argv[1]).read())")
    command = ["--", "python", "-m", "agent", "input.txt", "out.txt"]
    assert evaluate(project, engine, "--answer", "file:out.txt", *command).json["reward"] == 1
    assert (project.folder / "out.txt").read_text() == "stale"


@both_ways
def test_each_episode_has_a_fresh_workspace_that_the_reward_sees(project, engine, fork):
    project.write("space/data.txt", "start")
    project.write("score.py", "def score(task, workdir):\n return (workdir / 'data.txt').read_text() == task['answer']")
    agent = project.agent("assert os.path.samefile('.', sys.argv[2]); open('data.txt', 'a').write(sys.argv[1])")
    flags = ["--workspace", "space", "--reward", "score.py:score", "--set", fork]
    assert (
        evaluate(project, engine, *flags, *agent, "{workdir}", tasks=cases(a="starta", b="startb")).json["reward"] == 1
    )
    assert (project.folder / "space" / "data.txt").read_text() == "start"


FUNCTIONS = """
def plain(question, episode, level=1, missing="default"):
    return {"question": question, "episode": episode, "level": level, "missing": missing, "prefix": sys.prefix}

async def waits(Question, **others):
    return f"{ask(Question)}{others or ''}"

def wants(questoin):
    pass

number = 3
"""


def test_an_agent_function_gets_only_the_fields_that_it_names(project, engine):
    project.write("package/__init__.py", "")
    project.write("package/functions.py", ASK + FUNCTIONS)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project.folder / "bare"], check=True)
    tasks = [{"question": "a\0b", "level": [2], "answer": "42"}]
    evaluate(project, engine, "--agent", "package/functions.py:plain", "--python", "bare/bin/python", tasks=tasks)
    episode = by_task(project)["0"]
    given = {"question": "a\0b", "episode": episode.id, "level": [2], "missing": "default"}
    assert json.loads(episode.answer) == given | {"prefix": str(project.folder / "bare")}
    assert evaluate(project, engine, "--agent", "package.functions:waits", "--python", "python").json["reward"] == 1


@pytest.mark.parametrize(
    ("name", "told"), [("wants", "Did you mean 'question'"), ("number", "names nothing"), ("absent", "names nothing")]
)
def test_an_agent_that_cannot_be_called_is_refused(project, engine, name, told):
    project.write("functions.py", ASK + FUNCTIONS)
    assert told in evaluate(project, engine, "--agent", f"functions.py:{name}", code=2).stderr


def test_a_class_is_refused_by_name_and_an_agent_that_is_only_built_is_not_scored(project, engine):
    project.write("solver.py", "class Solver:\n def run(self): return 42\ndef make(): return Solver()")
    assert "Solver is a class" in evaluate(project, engine, "--agent", "solver.py:Solver", code=2).stderr
    assert "returns a Solver without running" in evaluate(project, engine, "--agent", "solver.py:make", code=1).stderr


def test_the_text_of_a_langchain_message_is_an_answer_though_it_can_be_called():
    from langchain_core.messages import AIMessage

    assert invoke.call(lambda: AIMessage("42").text, {}) == "42"


@both_ways
def test_the_agent_inherits_neither_the_runs_key_nor_our_libraries(project, engine, fork):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project.folder / "bare"], check=True)
    project.write("theirs/sitecustomize.py", "import os; os.environ['CHAINED'] = 'yes'")
    agent = project.agent("""
        from importlib.util import find_spec
        visible = [name for name in ("lightning_rl", "lightning_rl_adapters", "aiohttp", "kit") if find_spec(name)]
        print(json.dumps([ask("hi"), visible, os.environ["CHAINED"], dict(os.environ)]))
    """)
    agent[1] = "bare/bin/python"
    secrets = {"LIGHTNING_RL_API_KEY": "run-secret", "OPENAI_API_KEY": "own-secret"}
    secrets |= {"OTEL_EXPORTER_OTLP_TRACES_HEADERS": "key=collector-secret"}
    evaluate(project, engine, "--set", fork, *agent, env=secrets | {"PYTHONPATH": str(project.folder / "theirs")})
    answer = by_task(project)["0"].answer
    assert json.loads(answer)[:3] == ["42", [], "yes"]
    assert not any(secret in answer for secret in secrets.values())


@pytest.mark.parametrize("exempt", [{}, {"NO_PROXY": "inside.test", "no_proxy": "other.test"}])
def test_a_shells_proxy_is_not_used_for_the_gateway(project, engine, exempt):
    agent = project.agent("""
        import openai
        reply = openai.OpenAI().chat.completions.create(model="m", messages=[{"role": "user", "content": "hi"}])
        print(ask("hi"), reply.choices[0].message.content, os.environ["HTTPS_PROXY"], os.environ["NO_PROXY"])
    """)
    with ScriptedEngine() as proxy:
        names = ["HTTP_PROXY", "http_proxy", "HTTPS_PROXY", "ALL_PROXY", "OPENAI_PROXY"]
        evaluate(project, engine, *agent, env=dict.fromkeys(names, proxy.url) | exempt)
    *said, direct = by_task(project)["0"].answer.split()
    assert said == ["42", "42", proxy.url]
    assert {*exempt.values(), "127.0.0.1"} <= set(direct.split(","))
    assert proxy.paths == []
