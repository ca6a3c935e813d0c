"""Times steps of one workload on both sides, for the benchmarks `replies` and `tools`.

Both take the same prompts, with the same LoRA and reward. TRL is timed with each of its two ways to sample, and the
faster counts. Loading the model is in neither side's time.
"""

import json
import os
import subprocess
from contextlib import closing
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from benchmarks.harness import ALLOCATOR, ROOT, Options, Result, in_process_of_its_own, lightning
from lightning_rl.store import Store


@dataclass(frozen=True)
class Workload:
    model: str
    requests: list[str]  # those of one step
    group_size: int
    tokens: int  # most in a reply
    calls: int = 1  # most in an episode


def variety(task: Any, answer: str) -> float:
    """The share of an episode's words that differ. It is hardly ever equal within a group, so no group is skipped."""
    return len(set(answer.split())) / max(len(answer.split()), 1)


def ours(options: Options, work: Workload) -> dict[str, Any]:
    """It takes one step more, and the first is not counted, since one of its episodes runs before it begins."""
    folder, rows = options.scratch, [json.dumps({"request": each}) for each in work.requests]
    (folder / "reward.py").write_text("from benchmarks.beside_trl import variety\n")
    (folder / "tasks.jsonl").write_text("\n".join(rows))
    (folder / "one.jsonl").write_text(json.dumps({"request": "Say hello."}))
    argv = lightning(
        *("train", "--model", work.model, "--tasks", "tasks.jsonl", "--eval-tasks", "one.jsonl", "--json"),
        *("--steps", options.repeats + 1, "--batch-size", len(rows), "--group-size", work.group_size),
        *("--reward", "reward.py:variety", "--max-tokens", work.tokens, "--set", f"learner.device={options.device}"),
        *("--", "python", ROOT / "benchmarks/chat_agent.py", "{request}", work.calls),
    )
    printed = subprocess.check_output(argv, cwd=folder, env=os.environ | {"PYTHONPATH": str(ROOT)})
    with closing(Store(folder / "runs/train")) as store:
        episodes = [each for group in store.groups_with_details() for each in group if (each.trained_step or 0) > 1]
    steps = json.loads(printed)["steps"][1:]
    shown = ("seconds", "learner_seconds", "reward", "groups_with_signal", "tokens_flat", "tokens_packed")
    return {
        **{name: [step[name] for step in steps] for name in shown},
        "sampled_tokens": fmean(sum(call.output_tokens for call in each.calls) for each in episodes),
        "calls": fmean(len(each.calls) for each in episodes),
    }


def compared(options: Options, work: Workload, title: str, goal: float) -> Result:
    result, runs = Result(), {"ours": ours(options, work)}
    peers = {"TRL, generate": False, "TRL, continuous batching": True} if options.peers else {}
    for name, is_continuous in peers.items():
        runs[name] = in_process_of_its_own(
            "grpo:train_on_workload",
            ALLOCATOR,
            device=options.device,
            folder=str(options.scratch / name),
            steps=options.repeats,
            is_continuous=is_continuous,
            **asdict(work),
        )
    for name, record in runs.items():
        result.add(f"{name}: seconds a step", *record["seconds"])
        result.add(f"{name}: tokens sampled an episode", record["sampled_tokens"])
        result.add(f"{name}: calls an episode", record["calls"])
    result.details = runs
    if peers:
        fastest = min((f"{name}: seconds a step" for name in peers), key=result.median)
        result.compare(f"{title}: speed-up over TRL", fastest, "ours: seconds a step", goal)
    return result
