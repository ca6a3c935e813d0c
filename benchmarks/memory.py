"""Whether memory stays flat: the gateway's over 200,000 calls, and a whole run's over 200 steps."""

import contextlib
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import psutil

from benchmarks import gateway
from benchmarks.harness import NOISE, Options, Result, family, lightning, started, write_tiny_model
from lightning_rl.errors import InputError
from lightning_rl.store import Store

AGENT = """
import json, os, sys, urllib.request

body = json.dumps({"messages": [{"role": "user", "content": sys.argv[1]}], "max_tokens": 8}).encode()
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
urllib.request.urlopen(urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers))
"""
SERVICES = {"gateway": "_rl.gateway.", "engine": "_rl.engines.", "learner": "_rl.learning.", "reward": "reward_worker"}
"""By a part of their command lines."""


def megabytes(pid: int, bytes_of: Callable[[psutil.Process], int]) -> dict[str, float]:
    """Of the loop and of each of its services. Episodes come and go, and are left out."""
    sizes: dict[str, float] = {}
    for process in family(pid):
        with contextlib.suppress(psutil.Error, OSError):
            command = " ".join(process.cmdline())
            for name in ["loop"] if process.pid == pid else [name for name in SERVICES if SERVICES[name] in command]:
                sizes[name] = max(bytes_of(process) / 2**20, sizes.get(name, 0))
    return sizes


def proportional_size(process: psutil.Process) -> int:
    return process.memory_full_info().pss


def over_calls(options: Options) -> list[dict[str, float]]:
    with gateway.canned_engine(options.scratch) as port:
        (folder := options.scratch / "calls").mkdir()
        with gateway.ours(folder, f"http://127.0.0.1:{port}", exports=True) as running:
            sizes = []
            for _ in range(100):
                running.load.run(64, calls=options.size(2000, 5))
                sizes.append(megabytes(running.pid, proportional_size))
            return sizes


def over_steps(options: Options) -> list[dict[str, float]]:
    """The model is the tests' tiny one, beside which a leak shows most. Its cache is small, so that it fills early."""
    (folder := options.scratch / "steps").mkdir()
    write_tiny_model(folder / "model")
    (folder / "agent.py").write_text(AGENT)
    (folder / "noise.py").write_text(NOISE)
    (folder / "tasks.jsonl").write_text("".join(json.dumps({"text": f"{n} " * 10}) + "\n" for n in range(1000, 3000)))
    argv = lightning(
        *("train", "--model", "model", "--engine", "embedded", "--tasks", "tasks.jsonl", "--reward", "noise.py:score"),
        *("--run-dir", "run", "--steps", options.size(200, 10) + 1, "--batch-size", 4, "--group-size", 4),
        *("--set", "cache_gb=0.005", "--set", "evaluation={every=0, max_holdout=1}"),
        *("--set", f"learner.device={options.device}", "--", sys.executable, "agent.py", "{text}"),
    )
    sizes: list[dict[str, float]] = []
    with started(argv, folder / "log", cwd=folder) as process:
        while len(sizes) < options.size(200, 10):
            if process.poll() is not None:
                raise RuntimeError("The run ended early.")
            if new := _steps(folder / "run") - len(sizes):
                sizes += [megabytes(process.pid, proportional_size)] * new
            time.sleep(0.1)
    if missing := SERVICES.keys() - sizes[0].keys():
        raise RuntimeError(f"No process was found for {sorted(missing)}. Mend SERVICES.")
    return sizes


def _steps(run_dir: Path) -> int:
    try:
        with contextlib.closing(Store(run_dir)) as store:
            return len(store.state.steps.read())
    except InputError:
        return 0


def run(options: Options) -> Result:
    """The first tenth is warm-up. The second tenth is compared with the last."""
    result = Result()
    for what, sizes in (("calls", over_calls(options)), ("steps", over_steps(options))):
        tenth = len(sizes) // 10
        for when, part in (("after warm-up", sizes[tenth : 2 * tenth]), ("at the end", sizes[-tenth:])):
            result.add(f"{what}: MB {when}", *(sum(size.values()) for size in part))
            for name in part[0]:
                result.add(f"{what}: the {name}'s MB {when}", median(size.get(name, 0) for size in part))
        result.compare(
            f"Memory over {what}: end / warm", f"{what}: MB at the end", f"{what}: MB after warm-up", 1.1, True
        )
        result.details[what] = sizes
    return result
