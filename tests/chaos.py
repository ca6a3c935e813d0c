"""Strikes real runs of `train` and `serve --learn` at random moments, and checks that nothing is lost or done twice.

`make chaos ARGS='[FAULTS] [SEED]'` runs it in a mount namespace of its own, where it has a small disk to fill.
"""

import contextlib
import json
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from http.client import HTTPException
from multiprocessing import Process
from pathlib import Path

import psutil
from safetensors.numpy import load_file

from support.command import Project, eventually, free_port, http
from support.tiny import write_model

KEY = "the-chaos-key"
TASKS, BATCH, GROUP = 7, 2, 4
SERVICES = {
    "gateway": "lightning_rl.gateway",
    "engine": "lightning_rl.engines",
    "learner": "lightning_rl.learning.learner",
}
AGENT = """
import json, os, sys, urllib.request

with open("pids", "a") as pids:
    pids.write(f"{os.getpid()}\\n")
for turn in "ab":
    body = json.dumps({"messages": [{"role": "user", "content": sys.argv[1] + turn}]}).encode()
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    answered = json.load(urllib.request.urlopen(request))["id"]
    with open("answered", "a") as ledger:
        ledger.write(answered + "\\n")
"""


class Chaos:
    """The faults. A subclass gives the command, and what must hold at its end."""

    def __init__(self, project, model, seed, port):
        self._project, self._rng, self._port = project, random.Random(seed), port
        for ledger in ("answered", "pids"):
            project.write(ledger, "")
        project.env["LIGHTNING_RL_API_KEY"] = KEY
        self._flags = ["--model", model, "--engine", "embedded", "--dtype", "float32", "--port", self._port]
        self._flags += ["--max-tokens", 3]
        self._trainer, self._rewards, self._starts = None, Counter(), 0

    def run(self, faults):
        faults, done = self._rng.sample(faults, len(faults)), threading.Event()
        client = threading.Thread(target=self._act_as_a_client, args=[done])
        client.start()
        try:
            for number, (kind, victim) in enumerate(faults, 1):
                print(f"{type(self).__name__} {number}/{len(faults)}: {kind} {victim}", file=sys.stderr)
                getattr(self, f"_{kind}")(victim)
            self._last_steps()
        finally:
            done.set()
            client.join()
        assert not self._project.processes()
        calls, answered = {line["response_id"]: line for line in self._project.export()}, self._ledger("answered")
        assert all(calls[each]["response_ids"] for each in answered), "an answered call was lost"
        assert all(calls[each]["reward"] >= count for each, count in self._rewards.items()), "a reward was lost"
        steps = [step["step"] for step in self._project.status()["steps"]]
        assert steps == list(range(1, len(steps) + 1))
        self._check(len(steps))
        return {
            "faults": Counter(kind for kind, _ in faults),
            "starts": self._starts,
            "steps": len(steps),
            "answered_calls": len(answered),
            "acknowledged_rewards": self._rewards.total(),
        }

    def _ledger(self, name):
        return (self._project.folder / name).read_text().split("\n")[:-1]

    def _post(self, path, body):
        return http(f"http://127.0.0.1:{self._port}/v1/{path}", body, {"x-api-key": KEY})

    def _act_as_a_client(self, done):
        while not done.wait(0.05):
            with contextlib.suppress(OSError, HTTPException):
                self._client_turn()

    def _give_reward(self, target, value):
        reward = {"response_id": target, "value": value, "name": f"feedback-{time.monotonic_ns()}"}
        if self._post("rewards", reward).status == 200:
            self._rewards[target] += value

    def _newest_version(self):
        return max(
            (int(each.name) for each in self._project.run_dir.glob("versions/*") if each.name.isdigit()), default=0
        )

    def _start(self, *more):
        eventually(lambda: not self._project.processes(), 20)
        self._trainer = self._project.start(*self._command(*more))
        self._starts += 1

    def _alive(self):
        assert self._trainer.poll() is None, self._trainer.log.read_text()
        return True

    def _goes_on(self):
        """Waits until it has trained again, or has ended. A run that does neither hangs."""
        answered, version = len(self._ledger("answered")), self._newest_version()

        def has_trained():
            return len(self._ledger("answered")) > answered and self._newest_version() > version + 1

        eventually(lambda: self._trainer.poll() is not None or has_trained(), 300)
        return self._trainer.poll() is None

    def _ended(self, code, *causes):
        """It has named one of the causes."""
        said, self._trainer = self._project.finish(self._trainer, code, 120).stderr, None
        error = said.partition("error: ")[2]
        assert "Traceback" not in said.partition("error: ")[0], said
        assert not causes or any(cause in error for cause in causes), said

    def _at_a_random_moment(self, also_while_it_starts=False):
        if self._trainer is None:
            self._start()
            if also_while_it_starts and self._rng.random() < 0.2:
                return time.sleep(self._rng.uniform(0, 8))
        answered = len(self._ledger("answered"))
        eventually(lambda: self._alive() and len(self._ledger("answered")) > answered, 300)
        time.sleep(self._rng.uniform(0, 1.5))

    def _signal(self, victim, send):
        """Whether there was such a process just then."""
        agents = self._ledger("pids")[-GROUP:]
        for process in self._project.processes(SERVICES.get(victim, "")):
            if victim != "agent" or str(process.pid) in agents:
                with contextlib.suppress(psutil.NoSuchProcess):
                    send(process)
                    return process
        return None

    def _kill(self, victim, send=psutil.Process.kill):
        self._at_a_random_moment(victim != "agent")
        if victim == "trainer":
            self._trainer.kill()
            return self._ended(-9)
        struck = eventually(lambda: self._alive() and self._signal(victim, send), 300)
        eventually(lambda: not struck.is_running(), 150)
        if not self._goes_on():
            self._ended(1, f"The {victim} was")

    def _freeze(self, victim):
        if victim != "trainer":
            return self._kill(victim, psutil.Process.suspend)
        self._at_a_random_moment()
        (trainer := psutil.Process(self._trainer.pid)).suspend()  # nobody watches over it, so this is a long pause
        time.sleep(12)
        trainer.resume()
        assert self._goes_on() or self._alive()

    def _fill(self, _):
        self._at_a_random_moment()
        filler = self._project.run_dir.parent / "filler"
        with contextlib.suppress(OSError), filler.open("wb", buffering=0) as file:
            while file.write(bytes(2**20)):
                pass
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._trainer.wait(self._rng.uniform(0.5, 6))
        filler.unlink()
        if not self._goes_on():
            self._ended(1, "disk is full", "disk or its server", "No space left")

    def _damage(self, name):
        """While the run is stopped. It must refuse and change nothing, and go on once the file has been restored."""
        if not self._newest_version():
            self._at_a_random_moment()
            assert self._goes_on() or self._alive()
        self._stop()
        run_dir = self._project.run_dir
        version = run_dir / f"versions/{self._project.status()['policy_version']}"
        file = next(each for each in (run_dir / name, version / name) if each.exists())
        whole, saved = file.read_bytes(), sorted(run_dir.glob("versions/*/*"))
        harms = [b"", whole[: len(whole) // 2], whole[:-9] + bytes(255 - byte for byte in whole[-9:])]
        file.write_bytes(self._rng.choice(harms[:2] if name == "store.sqlite" else harms))
        self._start()
        self._ended(2, file.name)
        assert sorted(run_dir.glob("versions/*/*")) == saved
        file.write_bytes(whole)

    def _stop(self):
        if self._trainer:
            self._trainer.terminate()
            self._ended(None)


class Training(Chaos):
    VICTIMS = (*SERVICES, "trainer", "agent")

    def __init__(self, project, model, seed, port):
        super().__init__(project, model, seed, port)
        project.tasks(TASKS)
        project.tasks([{"question": "held out"}], "eval.jsonl")
        project.write("agent.py", AGENT)
        project.write("reward.py", "def score(episode): return 1 + episode.calls[0].response_ids[0] % 5")

    def _command(self, steps=10**6):
        return [
            *("train", "--steps", steps, *self._flags),
            *("--tasks", "tasks.jsonl", "--eval-tasks", "eval.jsonl", "--reward", "reward.py:score"),
            *("--batch-size", BATCH, "--group-size", GROUP, "--", "python", "agent.py", "{question}"),
        ]

    def _client_turn(self):
        for target in self._ledger("answered")[-1:]:
            self._give_reward(target, 1)

    def _last_steps(self):
        self._stop()
        self._start(self._project.status()["step"] + 2)
        self._ended(0)

    def _check(self, steps):
        project = self._project
        status, trained = project.status(), [line for line in project.export("episodes") if line["step"]]
        assert [step["step"] for step in status["steps"]] == list(range(1, steps + 1))
        assert Counter(line["step"] for line in trained) == dict.fromkeys(range(1, steps + 1), BATCH * GROUP)
        assert all(
            line["policy_version"] == [{"policy_version": 0}, *status["steps"]][line["step"] - 1]["policy_version"]
            for line in trained
        )
        assert all(line["reward"] != 0 or line["exit_code"] == -9 for line in trained), "an outage was scored"
        tasks = [
            task for _, task in sorted({(int(line["group_id"].split("/")[1]), line["task_id"]) for line in trained})
        ]
        assert len(tasks) == steps * BATCH
        assert all(
            len(set(tasks[start : start + TASKS])) == len(tasks[start : start + TASKS])
            for start in range(0, len(tasks), TASKS)
        )
        # Adam counts its own updates, so this shows that none was applied twice or dropped.
        moments = load_file(project.run_dir / f"versions/{status['policy_version']}/optimiser.safetensors")
        updates = sum(step["groups_with_signal"] > 0 for step in status["steps"])
        assert {int(value) for name, value in moments.items() if name.endswith("/step")} == {updates}
        gap = max(step["logprob_gap"] or 0 for step in status["steps"])
        assert gap < 1e-3, "the engine had other weights than the learner"


class Serving(Chaos):
    VICTIMS = (*SERVICES, "trainer")

    def _command(self):
        """The rewards are noise, so without a wide margin learning would wait long for the gate."""
        settings = ["live.batch_episodes=4", "live.settle_seconds=0", "gate.margin=1000", "staleness=100000"]
        return ["serve", "--learn", *self._flags, *(f"--set={each}" for each in settings)]

    def _client_turn(self):
        reply = self._post("chat/completions", {"messages": [{"role": "user", "content": "Hi"}]})
        if reply.status == 200:
            with (self._project.folder / "answered").open("a") as ledger:
                ledger.write(reply.json["id"] + "\n")
            self._post(f"episodes/{reply.headers['x-lightning-episode']}/end", {})
            self._give_reward(reply.json["id"], 1 + sum(str(reply.json["choices"][0]["message"]).encode()) % 5)

    def _last_steps(self):
        self._at_a_random_moment()
        assert self._goes_on() or self._alive()
        self._stop()

    def _check(self, steps):
        assert steps > 0


FILES = ("store.sqlite", "chat_template.jinja", "optimiser.safetensors", "adapter/adapter_model.safetensors")


def strike(kind, faults, seed, port):
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    print(f"{kind.__name__} works in {folder}", file=sys.stderr)
    (disk := folder / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400m", "none", disk], check=True)
    kinds = [(fault, victim) for fault in ("kill", "freeze") for victim in kind.VICTIMS]
    kinds += [("fill", "the disk")] * 3 + [("damage", name) for name in FILES]
    with contextlib.closing(Project(folder)) as project:
        project.run_dir, project.env["TMPDIR"] = disk / "run", str(disk)
        try:
            figures = kind(project, write_model(folder / "model"), seed, port).run((kinds * faults)[:faults])
        finally:
            shutil.copytree(project.run_dir / "logs", folder / "logs")  # the disk ends with the namespace
    print(json.dumps({"command": kind.__name__.lower(), **figures}), flush=True)


def main(faults=300, seed=0):
    """Much of the time is waiting, so the two commands are struck side by side."""
    halves = [Process(target=strike, args=(kind, faults // 2, seed, free_port())) for kind in (Training, Serving)]
    for half in halves:
        half.start()
    for half in halves:
        half.join()
    sys.exit(any(half.exitcode for half in halves))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
