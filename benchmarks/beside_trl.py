"""A step with a short prompt and replies of 256 tokens, where sharing helps least, beside TRL's GRPOTrainer.

Both sides take the same 4 prompts by 8 samples, with the same LoRA and reward. TRL is timed with each of its two ways
to sample, and the faster counts. Loading the model is in neither side's time.
"""

import json
import os
import subprocess
from contextlib import closing
from statistics import fmean
from typing import Any

from benchmarks.harness import ALLOCATOR, ROOT, Options, Result, in_process_of_its_own, lightning
from lightning_rl.store import Store

SUBJECTS = ["a lighthouse", "two rivals", "a lost letter", "a night train"]
AGENT = """
import sys

from openai import OpenAI

reply = OpenAI().chat.completions.create(model="gpt-4o-mini", messages=[{"role": "user", "content": sys.argv[1]}])
print(" ".join(reply.choices[0].message.content.split()))
"""


def variety(task: Any, answer: str) -> float:
    """The share of a reply's words that differ. It is hardly ever equal within a group, so no group is skipped."""
    return len(set(answer.split())) / max(len(answer.split()), 1)


def ours(options: Options, requests: list[str], batch_size: int, group_size: int, tokens: int) -> dict[str, Any]:
    """It takes one step more, and the first is not counted, since one of its episodes runs before it begins."""
    folder, rows = options.scratch, [json.dumps({"request": each}) for each in requests]
    (folder / "agent.py").write_text(AGENT)
    (folder / "reward.py").write_text("from benchmarks.replies import variety\n")
    (folder / "tasks.jsonl").write_text("\n".join(rows))
    (folder / "one.jsonl").write_text(json.dumps({"request": "Say hello."}))
    argv = lightning(
        *("train", "--model", options.model, "--tasks", "tasks.jsonl", "--eval-tasks", "one.jsonl", "--json"),
        *("--steps", options.repeats + 1, "--batch-size", batch_size, "--group-size", group_size),
        *("--reward", "reward.py:variety", "--max-tokens", tokens, "--set", f"learner.device={options.device}"),
        *("--", "python", "agent.py", "{request}"),
    )
    printed = subprocess.check_output(argv, cwd=folder, env=os.environ | {"PYTHONPATH": str(ROOT)})
    with closing(Store(folder / "runs/train")) as store:
        episodes = [each for group in store.groups_with_details() for each in group if (each.trained_step or 0) > 1]
    steps = json.loads(printed)["steps"][1:]
    return {
        **{name: [step[name] for step in steps] for name in ("seconds", "learner_seconds", "reward")},
        "reply_tokens": fmean(each.calls[0].output_tokens for each in episodes),
    }


def run(options: Options) -> Result:
    batch_size, group_size, tokens = options.size((4, 8, 256), (2, 2, 8))
    requests = [f"Write a long story about {subject}." for subject in SUBJECTS[:batch_size]]
    sizes = {"batch_size": batch_size, "group_size": group_size, "tokens": tokens}
    result, runs = Result(), {"ours": ours(options, requests, **sizes)}
    peers = {"TRL, generate": False, "TRL, continuous batching": True} if options.peers else {}
    for name, is_continuous in peers.items():
        given = {"model": options.model, "device": options.device, "folder": str(options.scratch / name), **sizes}
        runs[name] = in_process_of_its_own(
            "grpo:train_on_stories",
            ALLOCATOR,
            requests=requests * options.repeats,
            is_continuous=is_continuous,
            **given,
        )
    for name, record in runs.items():
        result.add(f"{name}: seconds a step", *record["seconds"])
        result.add(f"{name}: tokens a reply", record["reply_tokens"])
    result.details = runs
    if peers:
        fastest = min((f"{name}: seconds a step" for name in peers), key=result.median)
        result.compare("Step with long replies: speed-up over TRL", fastest, "ours: seconds a step", 2)
    return result
