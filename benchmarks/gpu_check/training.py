"""A real `lightning-rl train` on the embedded engine, in which a tiny random model learns to write small letters."""

import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import transformers

from benchmarks.gpu_check.finding import Finding
from benchmarks.harness import lightning, started
from support.tiny import write_model

AGENT = """
import json, os, sys, urllib.request

body = json.dumps({"messages": [{"role": "user", "content": sys.argv[1]}]}).encode()
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
urllib.request.urlopen(urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers))
"""
REWARD = """
def score(episode):
    ids = episode.calls[0].response_ids
    return sum(97 <= each < 123 for each in ids) / len(ids)
"""
LEAST_GAIN = 0.1
MOST_GAP = 0.1
"""Per token. bfloat16 gives about 0.03, and wrong weights or a wrong template several times the limit."""
SECONDS = 300


def prepare(folder: Path) -> None:
    transformers.logging.disable_progress_bar()
    write_model(folder / "model")
    (folder / "agent.py").write_text(AGENT)
    (folder / "reward.py").write_text(REWARD)
    for name, count in (("tasks", 16), ("held_out", 1)):
        rows = (json.dumps({"question": f"{name} {number}"}) + "\n" for number in range(count))
        (folder / f"{name}.jsonl").write_text("".join(rows))


def run(folder: Path, log: Path, device: str, toy: bool) -> list[Finding]:
    """`log` gets the command's own output, and then the logs of its processes."""
    argv = lightning(
        *("train", "--model", "model", "--engine", "embedded", "--dtype", "bfloat16", "--run-dir", "run", "--json"),
        *("--tasks", "tasks.jsonl", "--eval-tasks", "held_out.jsonl", "--reward", "reward.py:score"),
        *("--steps", 12, "--batch-size", 1 if toy else 4, "--group-size", 16, "--max-tokens", 8),
        *("--set", f"learner.device={device}", "--set", "learner.learning_rate=0.01"),
        *("--", sys.executable, "agent.py", "{question}"),
    )
    log.write_text("")
    try:
        with started(argv, log, cwd=folder, stdout=subprocess.PIPE) as process:
            printed, _ = process.communicate(timeout=SECONDS)
            if process.returncode:
                raise RuntimeError(f"lightning-rl train ended with code {process.returncode}.")
    finally:
        with log.open("a") as whole:
            for each in sorted(folder.glob("run/logs/*.log")):
                print(f"\n{each.name}:\n{each.read_text(errors='replace')}", file=whole)
    return judge(json.loads(printed)["steps"], log.read_text())


def judge(steps: list[dict], log: str) -> list[Finding]:
    rewards = [step["reward"] for step in steps]
    first, last = fmean(rewards[:3]), fmean(rewards[-3:])
    gaps = [step["logprob_gap"] for step in steps if step["logprob_gap"] is not None]
    gap = max(gaps, default=float("nan"))
    return [
        Finding(
            f"the reward went from {first:.2f} to {last:.2f} in {len(steps)} steps",
            last - first > LEAST_GAIN,
            {"rewards": rewards, "seconds": [step["seconds"] for step in steps]},
        ),
        Finding(f"engine and learner differ by at most {gap:.2g} in log-probability", gap < MOST_GAP, {"gaps": gaps}),
        *(Finding(line, False) for line in log.splitlines() if "uses slower attention" in line),
    ]
