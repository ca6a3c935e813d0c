"""Ten whole steps of 8 tasks x 8 samples, beside TRL's GRPOTrainer on the same model, LoRA, prompts and task order.

Ours runs the demo's LangGraph agent, without its retry, as 64 processes over HTTP. TRL is handed the same prompts. Each
step's adapter is kept in the folder of the results, for the benchmark `reward`.
"""

import json
import shutil
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks import demo
from benchmarks.harness import ALLOCATOR, Options, Result, in_process_of_its_own, lightning, started
from lightning_rl.records import Phase
from lightning_rl.store import Store

EVERY_GROUP = """
from lightning_rl_plugins.losses.clipped import *

NEEDS_ALL_CALLS = True
"""
"""The default loss, declaring that it needs the groups without signal too."""
KEPT = "adapters"


def ours(options: Options, kept: Path, seed: int, *flags: object) -> dict[str, Any]:
    """A step lasts from its first episode's start to the next step's, so it includes saving and loading the version.

    The first also includes importing the agent's libraries, and the held-out episode that a run begins with.
    """
    steps, size = options.size((10, 8), (2, 2))
    folder, run_dir = options.scratch / "demo", options.scratch / kept.name
    argv = lightning(
        *("train", "lightning-rl.toml", "--model", options.model, "--engine", options.size("auto", "embedded")),
        *("--run-dir", run_dir, "--steps", steps, "--batch-size", size, "--group-size", size, "--seed", seed),
        *(
            "--eval-tasks",
            "one.jsonl",
            "--set",
            f"learner={{device='{options.device}', keep_versions={steps}}}",
            *flags,
        ),
    )
    with started(argv, options.scratch / f"{kept.name}.log", cwd=folder) as process:
        if process.wait():
            raise RuntimeError("lightning-rl train failed.")
    with closing(Store(run_dir)) as store:
        episodes = [episode for group in store.groups() for episode in group]
        records, versions = store.state.steps.read(), store.state.versions.read()
        firsts = [
            store.with_details(each, {}).calls[0] for each in episodes if each.phase == Phase.TRAIN and not each.member
        ]
    starts = [min(each.started for each in episodes if each.trained_step == step + 1) for step in range(steps)]
    starts.append(max(each.started for each in episodes))  # the closing evaluation's
    for record in records:
        for adapter in versions[record["policy_version"]].adapters.values():
            shutil.copytree(run_dir / adapter, kept / str(record["step"]))
    shown = ("reward", "groups_with_signal", "learner_seconds", "tokens_flat", "tokens_packed", "logprob_gap")
    return {
        "seconds": [later - earlier for earlier, later in pairwise(starts)],
        **{name: [record[name] for record in records] for name in shown},
        "prompts": [call.messages for call in firsts],
    }


def run(options: Options) -> Result:
    result, kept = Result(), options.out / KEPT
    shutil.rmtree(kept, ignore_errors=True)
    demo.copy_with_one_call(folder := options.scratch / "demo")
    (folder / "one.jsonl").write_text(json.dumps(demo.tasks("held_out")[0]) + "\n")
    (folder / "every_group.py").write_text(EVERY_GROUP)

    runs = {f"ours-{seed}": ours(options, kept / f"ours-{seed}", seed) for seed in range(options.repeats)}
    runs["unskipped-0"] = ours(options, kept / "unskipped-0", 0, "--set", "loss=every_group.py")
    if options.peers:
        runs["TRL-0"] = in_process_of_its_own(
            "grpo:train",
            ALLOCATOR,
            model=options.model,
            device=options.device,
            prompts=runs["ours-0"]["prompts"],
            size=options.size(8, 2),
            folder=str(kept / "TRL-0"),
        )
    for name, record in runs.items():
        record.pop("prompts", None)
        result.add(f"{name.partition('-')[0]}: seconds a step", fmean(record["seconds"]))
    result.details = runs
    result.compare("Step: speed-up over TRL", "TRL: seconds a step", "ours: seconds a step", 8)
    result.compare("Step, no group skipped: speed-up over TRL", "TRL: seconds a step", "unskipped: seconds a step", 8)
    return result
