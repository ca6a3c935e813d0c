"""The time from starting the demo's LangGraph agent until its first call reaches the gateway, and until it ends."""

import os
import subprocess
import sys
import time
from contextlib import closing
from functools import partial
from statistics import median

from benchmarks import demo, gateway
from benchmarks.harness import DEMO, Options, Result, lightning, serving, started
from lightning_rl.episodes.sandboxes.choice import why_unusable
from lightning_rl.store import Store

WARM_UP = 3
"""Episodes that are not timed. The first ones show the fork server what to import."""


def forked(options: Options, engine: str, count: int, sandbox: str = "none") -> list[tuple[float, float]]:
    """Under `lightning-rl eval`, one at a time, so the time includes the runner's own work and the reward."""
    tasks, run_dir = options.scratch / "tasks.jsonl", options.scratch / sandbox
    tasks.write_text("".join((DEMO / "held_out.jsonl").read_text().splitlines(keepends=True)[: WARM_UP + count]))
    flags = ["--engine", engine, "--model", "canned", "--eval-tasks", tasks, "--run-dir", run_dir, "--concurrency", 1]
    flags += ["--sandbox", sandbox]
    with started(lightning("eval", DEMO / "lightning-rl.toml", *flags), options.scratch / "forked.log") as process:
        if process.wait():
            raise RuntimeError("lightning-rl eval failed.")
    with closing(Store(run_dir)) as store:
        episodes = [episode for group in store.groups_with_details() for episode in group][WARM_UP:]
    return [(each.calls[0].started - each.started, each.ended - each.started) for each in episodes]


def plain(options: Options, engine: str, count: int) -> list[tuple[float, float]]:
    """`python agent.py`, with nothing of ours inside it and its bytecode cached, against `lightning-rl serve`."""
    run_dir, times = options.scratch / "plain", []
    with serving(engine, run_dir) as (port, _):
        for place, task in enumerate(demo.tasks("held_out")[: 1 + count]):
            env = os.environ | {"OPENAI_BASE_URL": f"http://127.0.0.1:{port}/e/{place}/v1", "OPENAI_API_KEY": "none"}
            began = time.time()
            subprocess.check_output([sys.executable, "agent.py", task["question"]], cwd=DEMO, env=env)
            ended = time.time()
            with closing(Store(run_dir)) as store:
                times.append(
                    (store.with_details(store.episode(str(place)), {}).calls[0].started - began, ended - began)
                )
    return times[1:]


def run(options: Options) -> Result:
    result = Result()
    ways = {"forked": (forked, options.size(15, 2))} | ({"new process": (plain, 1)} if options.peers else {})
    if not why_unusable("bubblewrap"):
        ways["sandboxed"] = (partial(forked, sandbox="bubblewrap"), options.size(15, 2))
    with gateway.canned_engine(options.scratch) as port:
        for name, (measure, per_round) in ways.items():
            times = measure(options, f"http://127.0.0.1:{port}", per_round * options.repeats)
            for start in range(0, len(times), per_round):
                first_calls, ends = zip(*times[start : start + per_round], strict=True)
                result.add(f"{name}: ms to the first call", 1000 * median(first_calls))
                result.add(f"{name}: ms to the end", 1000 * median(ends))
    result.compare(
        "Episode start: speed-up over a new process",
        "new process: ms to the first call",
        "forked: ms to the first call",
        15,
    )
    return result
