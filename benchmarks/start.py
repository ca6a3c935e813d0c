"""Seconds from the `train` command to the end of its first episode, with the model cached, beside the first release.

Both run the demo's agent on the same libraries. They take turns, after one run each to warm the caches.
"""

import io
import subprocess
import sys
import tarfile
import time
from pathlib import Path

from benchmarks.harness import DEMO, ROOT, Options, Result, lightning, started

RELEASE = "585be35"
REWARD = """
import os


def note(task, answer):
    open(os.environ["FIRST_EPISODE"], "w").close()
    return 0.0
"""
"""It is called when an episode has ended, which neither side prints in the same words."""


def released(folder: Path) -> Path:
    """A folder with the release's packages and its own entry points."""
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder / "source", filter="data")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder / "packages"]
    subprocess.run([*install, folder / "source"], check=True)
    return folder / "packages"


def seconds_to_first_episode(options: Options, name: str, env: dict[str, str]) -> float:
    (folder := options.scratch / name).mkdir()
    (folder / "noting.py").write_text(REWARD)
    argv = lightning("train", "--model", options.model, "--port", 0)
    argv += ["--tasks", DEMO / "train.jsonl", "--reward", "noting.py:note"]
    argv += ["--", "python", DEMO / "agent.py", "{question}"]
    sign, began = folder / "first", time.perf_counter()
    with started(argv, folder / "log", env=env | {"FIRST_EPISODE": str(sign)}, cwd=folder) as process:
        while not sign.exists():
            if process.poll() is not None:
                raise RuntimeError("lightning-rl train failed.")
            time.sleep(0.02)
        return time.perf_counter() - began


def run(options: Options) -> Result:
    result, sides = Result(), {"ours": {}}
    if options.peers:
        sides["the release"] = {"PYTHONPATH": str(released(options.scratch))}
    for turn in range(options.repeats + 1):
        for name, env in sides.items():
            seconds = seconds_to_first_episode(options, f"{name}-{turn}", env)
            if turn:
                result.add(f"{name}: seconds", seconds)
    result.compare(f"Time to the first episode / {RELEASE}'s", "ours: seconds", "the release: seconds", 0.5, True)
    return result
