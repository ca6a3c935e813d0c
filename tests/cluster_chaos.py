"""Trains on a two-node Ray cluster with PostgreSQL, two gateways and two learner ranks, and kills a node and a gateway.

    python tests/cluster_chaos.py [train's arguments]

By default it trains the demo. The agent's every answered call, and every acknowledged reward, must be in the store.
"""

import contextlib
import json
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter
from http.client import HTTPException
from pathlib import Path
from urllib.parse import urlsplit

from lightning_rl.system.keys import PASSWORD_VARIABLE
from support import postgres
from support.cluster import Cluster, listening
from support.command import Project, eventually, free_port, http

KEY = "the-key-of-the-cluster"
WITNESS = """
import os
from openai.resources.chat.completions import Completions

def create(*arguments, original=Completions.create, **options):
    reply = original(*arguments, **options)
    with open(os.environ["LEDGER"], "a") as ledger:
        answered = (reply.parse() if hasattr(reply, "parse") else reply).id
        ledger.write(answered + " " + os.environ["OPENAI_BASE_URL"] + "\\n")
    return reply

Completions.create = create
"""
"""Put before the demo's agent, so that there is a record apart from ours of the replies that it got."""


class Run:
    """The project's agent appends the id of each reply, and its base URL, to the file $LEDGER."""

    def __init__(self, project, database):
        self._project, self._database, self._ledger = project, database, project.write("ledger", "")
        project.env |= {"LIGHTNING_RL_API_KEY": KEY, PASSWORD_VARIABLE: postgres.PASSWORD, "LEDGER": str(self._ledger)}
        self._port, self._rewarded, self._over = free_port(2), [], threading.Event()

    def _answered(self, column=0):
        return [line.split()[column] for line in self._ledger.read_text().split("\n")[:-1]]

    def _kill_a_busy_gateway(self, gateways):
        port = urlsplit(self._answered(1)[-1]).port
        next(each for each in gateways if any(c.laddr.port == port for c in each.net_connections())).kill()

    def _give_rewards(self):
        """Through both gateways, as a user's own service would. They have no weight, so training is as without them."""
        while not self._over.wait(0.1):
            for target, port in ((each, self._port + place) for each in self._answered()[-1:] for place in (0, 1)):
                reward = {"response_id": target, "value": 1, "name": f"feedback-{port}"}
                with contextlib.suppress(OSError, HTTPException):
                    if http(f"http://127.0.0.1:{port}/v1/rewards", reward, {"x-api-key": KEY}).status == 200:
                        self._rewarded.append((target, reward["name"]))

    def _during_episodes(self, trainer, step):
        def going():
            assert trainer.poll() is None, trainer.log.read_text()
            return True

        eventually(
            lambda: going() and (f"Step {step - 1}/" if step > 1 else "A first episode") in trainer.log.read_text(), 900
        )
        answered = len(self._answered())
        eventually(lambda: going() and len(self._answered()) > answered, 300)

    def train(self, *arguments):
        project, began = self._project, time.monotonic()
        with contextlib.closing(Cluster(project.env)) as cluster:
            values = ["runner.backend=ray", f"runner.address={cluster.address}", "runner.lease_seconds=10"]
            values += [
                "gateways=2",
                "learner.ranks=2",
                *(f"reward_weights.feedback-{self._port + n}=0" for n in (0, 1)),
            ]
            flags = ["--store", self._database.url(), "--port", self._port, *(f"--set={each}" for each in values)]
            trainer = project.start("train", "--json", *flags, *arguments, env=cluster.env)
            threading.Thread(target=self._give_rewards, daemon=True).start()
            try:
                self._during_episodes(trainer, 1)
                assert listening(project.processes()) == {"127.0.0.1"}
                self._during_episodes(trainer, 2)
                cluster.kill_node(1)
                gateways = project.processes("gateway.server")
                self._during_episodes(trainer, 3)
                self._kill_a_busy_gateway(gateways)
                status = project.finish(trainer, seconds=3600).json
            finally:
                self._over.set()
        return self._check(status) | {"minutes": round((time.monotonic() - began) / 60, 1)}

    def _check(self, status):
        calls, episodes = (
            {line["response_id"]: line for line in self._project.export()},
            self._project.export("episodes"),
        )
        assert all(calls[each]["response_ids"] for each in self._answered()), "an answered call was lost"
        stored = {(each["response_id"], each["name"]) for line in episodes for each in line["rewards"]}
        assert stored >= set(self._rewarded), "an acknowledged reward was lost"
        trained = [line for line in episodes if line["step"]]
        assert all(line["status"] == "completed" for line in trained), "an outage was scored, or never tried again"
        sizes = set(Counter(line["group_id"] for line in trained).values())
        assert len(sizes) == 1 and len(set(Counter(line["step"] for line in trained).values())) == 1
        gap = max(step["logprob_gap"] or 0 for step in status["steps"])
        assert gap < 1e-3, "the engine had other weights than the learner"
        return {
            "held_out": [entry["reward"] for entry in status["evals"]],
            "steps": status["step"],
            "trained_episodes": len(trained),
            "tried_again": Counter(line["error"].split(",")[0] for line in episodes if line["status"] == "outage"),
            "answered_calls": len(self._answered()),
            "acknowledged_rewards": len(set(self._rewarded)),
            "largest_gap": gap,
        }


def main(*arguments):
    folder = Path(tempfile.mkdtemp(prefix="cluster-"))
    print(f"Working in {folder}", file=sys.stderr)
    demo = Path(shutil.copytree(Path(__file__).parents[1] / "examples/text_to_sql", folder / "demo"))
    (demo / "agent.py").write_text(WITNESS + (demo / "agent.py").read_text())
    with contextlib.closing(Project(folder)) as project, contextlib.closing(postgres.Server()) as database:
        print(json.dumps(Run(project, database).train(demo / "lightning-rl.toml", *arguments)))


if __name__ == "__main__":
    main(*sys.argv[1:])
