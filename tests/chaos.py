"""Kills the processes of a real training run at random moments, and checks that nothing is lost or done twice.

python tests/chaos.py [KILLS] [SEED]
"""

import contextlib
import json
import random
import sys
import tempfile
import time
from collections import Counter
from http.client import HTTPException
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
    def __init__(self, project, model, seed):
        self._project, self._rng = project, random.Random(seed)
        self._port = free_port()
        project.tasks(TASKS)
        project.tasks([{"question": "held out"}], "eval.jsonl")
        project.write("agent.py", AGENT)
        project.write("reward.py", "def score(episode): return 1 + episode.calls[0].response_ids[0] % 5")
        for ledger in ("answered", "pids"):
            project.write(ledger, "")
        project.env["LIGHTNING_RL_API_KEY"] = KEY
        self._flags = [
            *("--model", model, "--engine", "embedded", "--dtype", "float32", "--port", self._port, "--max-tokens", 3),
            *("--tasks", "tasks.jsonl", "--eval-tasks", "eval.jsonl", "--reward", "reward.py:score"),
            *("--batch-size", BATCH, "--group-size", GROUP, "--", "python", "agent.py", "{question}"),
        ]
        self._trainer, self._rewards, self._starts = None, {}, 0

    def _ledger(self, name):
        return (self._project.folder / name).read_text().split("\n")[:-1]

    def _start(self, steps=10**6):
        eventually(lambda: not self._project.processes(), 20)
        self._trainer = self._project.start("train", "--steps", steps, *self._flags)
        self._starts += 1

    def _alive(self):
        assert self._trainer.poll() is None, self._trainer.log.read_text()
        return True

    def _give_rewards(self, seconds):
        """As a user's own service would, up to the moment of the kill."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for target in self._ledger("answered")[-1:]:
                reward = {"response_id": target, "value": 1, "name": f"feedback-{time.monotonic_ns()}"}
                with contextlib.suppress(OSError, HTTPException):
                    if http(f"http://127.0.0.1:{self._port}/v1/rewards", reward, {"x-api-key": KEY}).status == 200:
                        self._rewards[target] = self._rewards.get(target, 0) + 1
            time.sleep(0.02)

    def _kill(self, victim):
        """Whether there was such a process just then."""
        if victim == "trainer":
            self._trainer.kill()
            return True
        agents = self._ledger("pids")[-GROUP:]
        for process in self._project.processes(SERVICES.get(victim, "")):
            if victim != "agent" or str(process.pid) in agents:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
                    return True
        return False

    def _strike(self, victim):
        fresh = self._trainer is None
        if fresh:
            self._start()
        if fresh and victim != "agent" and self._rng.random() < 0.2:
            time.sleep(self._rng.uniform(0, 8))  # while it starts
        else:
            answered = len(self._ledger("answered"))
            eventually(lambda: self._alive() and len(self._ledger("answered")) > answered, 300)
            self._give_rewards(self._rng.uniform(0, 1.5))
        eventually(lambda: self._alive() and self._kill(victim), 300)
        if victim == "engine":  # it is started again, unless it has died too often or before it was first up
            answered = None

            def settled():
                nonlocal answered
                if answered is None and self._project.processes(SERVICES[victim]):
                    time.sleep(1)
                    answered = len(self._ledger("answered"))
                return self._trainer.poll() is not None or (
                    answered is not None and len(self._ledger("answered")) > answered
                )

            eventually(settled, 300)
        if victim != "agent" and (victim != "engine" or self._trainer.poll() is not None):
            result = self._project.finish(self._trainer, -9 if victim == "trainer" else 1, 120)
            assert victim == "trainer" or f"error: The {victim} was killed" in result.stderr, result.stderr
            self._trainer = None

    def run(self, kills):
        victims = [*SERVICES, "trainer", "agent"] * (kills // 5)
        self._rng.shuffle(victims)
        for victim in victims:
            self._strike(victim)
        if self._trainer:
            self._trainer.terminate()
            self._project.finish(self._trainer, 130)
        steps = self._project.status()["step"] + 2
        self._start(steps)
        self._project.finish(self._trainer)
        assert not self._project.processes()
        return {"kills": Counter(victims), "starts": self._starts, "steps": steps, **self._check(steps)}

    def _check(self, steps):
        project, answered = self._project, self._ledger("answered")
        calls = {line["response_id"]: line for line in project.export()}
        assert all(calls[each]["response_ids"] for each in answered), "an answered call was lost"
        assert all(calls[each]["reward"] >= count for each, count in self._rewards.items()), "a reward was lost"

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
        return {
            "answered_calls": len(answered),
            "acknowledged_rewards": sum(self._rewards.values()),
            "largest_gap": gap,
        }


def main(kills=100, seed=0):
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    print(f"Working in {folder}", file=sys.stderr)
    with contextlib.closing(Project(folder)) as project:
        print(json.dumps(Chaos(project, write_model(folder / "model"), seed).run(kills)))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
