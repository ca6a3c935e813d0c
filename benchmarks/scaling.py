"""Holds many episodes at once, and measures what each part spends on them: `python -m benchmarks.scaling`.

The trainer, two gateways, the store and the workers' leasing are the real ones. The engine is scripted, and an agent is
a coroutine in its worker, since so many processes would not fit on one machine.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import quantiles
from types import SimpleNamespace

import aiohttp
import psutil
import uvloop

from benchmarks.canned import SHARED_TOKENS
from benchmarks.harness import ROOT, cpu_seconds, family, lightning, started
from lightning_rl.config import Settings
from lightning_rl.episodes.answer_key import Watch
from lightning_rl.episodes.execution import Outcome
from lightning_rl.episodes.play import Player
from lightning_rl.episodes.remote.worker import Client, Worker
from lightning_rl.episodes.scoring import Scorer
from lightning_rl.store import Store
from lightning_rl.system.concurrency import allow_many_files, watched
from lightning_rl.system.torchrun import free_port

KEY, CALLS, ENGINE_SECONDS, PER_WORKER = "the-key-of-the-simulation", 4, 5, 100


class Agents:
    """Stands in for `episodes.agent.Agent`."""

    def __init__(self, session, tool_seconds):
        self._session, self._tool_seconds, self._random = session, tool_seconds, random.Random(0)
        self.running = self.most = 0
        self.delays, self.statuses = [], Counter()

    @contextlib.asynccontextmanager
    async def room(self, task, gateway):
        yield SimpleNamespace(limits=None, folders=SimpleNamespace(workspace=None))

    async def run(self, task, episode, gateway, key, room, waited):
        messages = [{"role": "system", "content": "Be brief. " * 200}, {"role": "user", "content": task.id * 100}]
        self.running += 1
        self.most = max(self.most, self.running)
        await asyncio.sleep(self._random.uniform(0, self._tool_seconds + ENGINE_SECONDS))
        for turn in range(CALLS):
            await asyncio.sleep(self._tool_seconds * bool(turn))
            began, url = time.monotonic(), f"{gateway}/e/{episode.id}/v1/chat/completions"
            async with self._session.post(url, json={"messages": messages}, headers={"x-api-key": key}) as reply:
                self.statuses[reply.status] += 1
                said = [choice["message"] for choice in (await reply.json()).get("choices", [])]
            self.delays.append(time.monotonic() - began - ENGINE_SECONDS)
            messages += [*said, {"role": "user", "content": f"{episode.id} {turn} " * 20}]
        self.running -= 1
        return Outcome(0, "done")


async def play(session, agents, urls):
    worker, settings = Worker(Client(session, urls), PER_WORKER), Settings()
    work = (await worker.lease("", 0))[1].work
    await worker.serve(work, Player(settings, agents, None, Watch([]), False), Scorer(settings))


def usage(trainer, server):
    """CPU seconds and resident megabytes, by part."""
    gateways = [each for each in family(trainer) if "lightning_rl.gateway.server" in each.cmdline()]
    parts = {"trainer": [psutil.Process(trainer)], "gateways": gateways}
    found = {
        name: (sum(sum(each.cpu_times()[:2]) for each in own), sum(each.memory_info().rss for each in own) / 2**20)
        for name, own in parts.items()
    }
    return found | ({"server": (cpu_seconds(server), 0)} if server else {})


async def simulate(trainer, urls, arguments):
    samples = []

    async def watch():
        while trainer.poll() is None:
            with contextlib.suppress(psutil.Error):
                if len(family(trainer.pid)) > 5:  # both gateways, with their keepers
                    samples.append(usage(trainer.pid, arguments.server_pid))
            await asyncio.sleep(0.5)

    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, headers={"x-api-key": KEY}) as session:
        agents, began = Agents(session, arguments.tool_seconds), time.monotonic()
        await watched(watch(), [play(session, agents, urls) for _ in range(-(-arguments.episodes // PER_WORKER))])
    cuts, first = quantiles(agents.delays, n=100), samples[0]
    peak = {name: [max(each[name][place] for each in samples) for place in (0, 1)] for name in first}
    return {
        "most episodes at once": agents.most,
        "seconds": round(time.monotonic() - began),
        "calls by status": agents.statuses,
        "ms added to a call, median and 99th percentile": [round(1000 * cuts[49]), round(1000 * cuts[98])],
        "CPU ms an episode": {n: round(1000 * (peak[n][0] - first[n][0]) / arguments.episodes, 2) for n in first},
        "kB an episode": {
            n: round(1024 * (peak[n][1] - first[n][1]) / arguments.episodes) for n in ("trainer", "gateways")
        },
    }


def writing_seconds(store):
    """How long one call holds the store's only writer: a recorded one with new text and ids, fifty to a transaction."""
    call, began = store.with_details(next(store.groups())[0], {}).calls[-1], time.perf_counter()
    call.prompt_ids = ids = call.prompt_ids
    for batch in range(40):
        with store.transaction():
            for serial in range(50 * batch, 50 * batch + 50):
                ids[SHARED_TOKENS], call.messages[-1]["content"] = -1 - serial, str(serial) * 100
                store.add_calls([call])
    return (time.perf_counter() - began) / 2000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=5000)
    parser.add_argument("--tool-seconds", type=float, default=25, help="between an episode's calls")
    parser.add_argument("--store", help="a postgresql:// URL, of a schema without a run")
    parser.add_argument("--server-pid", type=int, help="of that server, to count its CPU time")
    arguments = parser.parse_args()
    allow_many_files()
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder, engine, port = Path(name), free_port(), free_port()
        (folder / "tasks.jsonl").write_text('{"answer": "done"}\n' * arguments.episodes)
        canned = [sys.executable, "-m", "benchmarks.canned", engine, ENGINE_SECONDS]
        stack.enter_context(started(canned, folder / "engine.log", f"http://127.0.0.1:{engine}/health", cwd=ROOT))
        argv = lightning("eval", "--engine", f"http://127.0.0.1:{engine}", "--port", port, "--run-dir", folder / "run")
        argv += ["--tasks", folder / "tasks.jsonl", "--reward", "exact", "--concurrency", arguments.episodes, "--json"]
        argv += [
            "--set=runner.backend=workers",
            "--set=gateways=2",
            *["--store", arguments.store] * bool(arguments.store),
        ]
        urls, env = [f"http://127.0.0.1:{port + place}" for place in (0, 1)], {"LIGHTNING_RL_API_KEY": KEY}
        running = started(
            [*argv, "--", "simulated"], folder / "log", f"{urls[1]}/health", env, cwd=folder, stdout=subprocess.PIPE
        )
        trainer = stack.enter_context(running)
        figures, result = uvloop.run(simulate(trainer, urls, arguments)), json.load(trainer.stdout)
        with contextlib.closing(Store(folder / "run")) as store:
            stored = store.tallies()["calls"]["trainable"]
            figures["episodes begun"] = store.query("SELECT count(*) FROM episodes")[0][0]
            rows = (
                "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables WHERE schemaname = current_schema"
            )
            size = store.query(rows)[0][0] if arguments.store else os.path.getsize(folder / "run/store.sqlite")
            figures["ms of the writer a call"] = round(1000 * writing_seconds(store), 2)
    print(
        json.dumps(
            figures | {"calls stored": stored, "bytes a call": int(size / stored), "scored": result["scored"]}, indent=1
        )
    )
    sys.exit(stored != CALLS * arguments.episodes or result["reward"] != 1)


if __name__ == "__main__":
    main()
