"""Runs the real `lightning-rl` command in a test's own folder."""

import contextlib
import itertools
import json
import os
import secrets
import socket
import subprocess
import sys
import textwrap
import time
import urllib.error
import urllib.request
from dataclasses import dataclass

import psutil

ASK = """
import json, os, sys, urllib.request

def ask(*texts, **more):
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    body = json.dumps({"model": "gpt-4o-mini", "messages": messages, **more}).encode()
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]

def ticket():
    with open("tickets", "ab", buffering=0) as file:
        file.write(b".")
        return file.tell()
"""
"""The start of an agent that needs no library. `ticket` gives 1, 2, 3 and so on, across a project's episodes."""


def eventually(condition, seconds=60):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def wait_for_answer(process, url, seconds=60):
    def answers():
        assert process.poll() is None
        with contextlib.suppress(OSError):
            return http(url).status == 200

    eventually(answers, seconds)


# Below the ports that the system gives to outgoing connections, and apart for each of pytest's workers.
_FIRST_PORT = 20_000 + 750 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 16)
_PORTS = itertools.cycle(range(_FIRST_PORT + os.getpid() % 70 * 5, _FIRST_PORT + 745, 5))


def free_port(run=1):
    """The first of so many free ports in a row, up to five."""
    for port in _PORTS:
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            for each in range(port, port + run):
                held.enter_context(socket.create_server(("127.0.0.1", each)))
            return port


@dataclass
class Result:
    code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


@dataclass
class Reply:
    status: int
    headers: dict
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        lines = [line[5:].strip() for line in self.text.split("\n") if line.startswith("data:")]
        return [json.loads(line) for line in lines if line != "[DONE]"]


def http(url, body=None, headers=None):
    """GET without a body. Bytes are sent as they are, and anything else as JSON."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json", **(headers or {})})
    try:
        reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return Reply(reply.status, reply.headers, reply.read().decode(errors="replace"))


@dataclass
class Served:
    url: str  # without /v1
    process: subprocess.Popen

    def post(self, path, body, headers=None):
        return http(self.url + path, body, headers)

    def chat(self, text="Hi", episode=None, headers=None, **more):
        body = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": text}], **more}
        return self.post((f"/e/{episode}" if episode else "") + "/v1/chat/completions", body, headers)


class Project:
    """A user's folder. Its runs go into `run`, unless the arguments name another directory."""

    def __init__(self, folder):
        self.folder, self.run_dir = folder, folder / "run"
        self._mark = secrets.token_hex(8)
        self.env = os.environ | {"TEST_PROJECT": self._mark}
        self._started = []
        self.prefix = []  # of each command, such as one that enters a namespace

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def tasks(self, rows, name="tasks.jsonl"):
        """`rows` may be a number, for that many questions whose answer is 42."""
        rows = [{"question": f"q{i}", "answer": "42"} for i in range(rows)] if isinstance(rows, int) else rows
        return self.write(name, "".join(json.dumps(row) + "\n" for row in rows))

    def agent(self, body="print(ask(sys.argv[1]))"):
        """Writes an agent that has `ask`, and returns the end of a command line that runs it."""
        self.write("agent.py", ASK + "\n" + textwrap.dedent(body))
        return ["--", "python", "agent.py", "{question}"]

    def start(self, command, *arguments, env=None, python=(sys.executable,), **options):
        """Starts the command. Its stderr goes to the file `process.log`."""
        usual = ["--run-dir", self.run_dir] if command in ("train", "eval", "serve", "doctor") else []
        argv = [*self.prefix, *python, "-P", "-m", "lightning_rl", command, *map(str, [*usual, *arguments])]
        log = self.folder / f"stderr-{len(self._started)}.log"
        with log.open("w") as stderr:
            process = subprocess.Popen(
                argv,
                cwd=self.folder,
                env=self.env | (env or {}),
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
                **options,
            )
        process.log = log
        self._started.append(process)
        return process

    def finish(self, process, code=0, seconds=600):
        """Waits for it, and checks the exit code unless `code` is None."""
        result = Result(0, process.communicate(timeout=seconds)[0], process.log.read_text())
        result.code = process.returncode
        assert code in (None, result.code), f"exit code {result.code}:\n{result.stderr}"
        return result

    def run(self, *arguments, code=0, **options):
        # A fork would not have the limits that `preexec_fn` sets. See quick_starts.
        python = [sys.executable, *([] if "preexec_fn" in options else ["-X", "quick_start"])]
        return self.finish(self.start(*arguments, python=python, **options), code)

    @contextlib.contextmanager
    def serve(self, *arguments, **options):
        process = self.start("serve", "--port", 0, "--json", *arguments, **options)
        line = process.stdout.readline()
        assert line, process.log.read_text()
        try:
            yield Served(json.loads(line)["url"].removesuffix("/v1"), process)
        finally:
            process.terminate()
            self.finish(process, None, 30)

    def status(self):
        return self.run("status", self.run_dir, "--json").json

    def export(self, form="transitions", *arguments):
        return list(
            map(json.loads, self.run("export", self.run_dir, "--format", form, *arguments).stdout.split("\n")[:-1])
        )

    def log(self, name):
        return (self.run_dir / "logs" / f"{name}.log").read_text()

    def processes(self, containing=""):
        """The living processes that this project's commands started, known by a mark in their environment."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_PROJECT") == self._mark and containing in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def close(self):
        for process in self._started:
            process.kill()
            process.wait()
            process.stdout.close()
        eventually(lambda: not self.processes(), 20)
