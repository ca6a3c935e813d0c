"""Credit methods on Banking77, each on its default settings, with `--repeats` seeds.

The untrained model gets nothing right, so every run starts from one short imitation. It then learns from rewards alone.
A seed gives each method the same tasks in the same order, so their scores are compared seed by seed.
"""

import csv
import json
import sys
from contextlib import closing
from math import sqrt
from pathlib import Path
from statistics import fmean, stdev

from benchmarks.harness import ROOT, Options, Result, report_of
from lightning_rl.store import Store

EXAMPLE, BASELINE, OTHERS = ROOT / "examples/banking77", "grpo", ["critic"]
IMITATION_STEPS, STEPS, EVERY_NTH_TEST_MESSAGE = 4, 8, 8


def trained(options: Options, run_dir: Path, *flags: object) -> float:
    """Its score on the test messages. The run's own evaluations get one task, to save their time."""
    agent = ["--reward", "exact", "--expected-field", "category", "--", "python", EXAMPLE / "agent.py", "{text}"]
    tasks = ["--tasks", EXAMPLE / "train.csv", "--eval-tasks", "one.jsonl", "--set", "preflight=false"]
    report_of(options, "train", run_dir, *tasks, "--set", f"learner.device={options.device}", *flags, *agent)
    return report_of(options, "eval", run_dir, "--tasks", "test.jsonl", *agent)["reward"]


def run(options: Options) -> Result:
    result, start = Result(), options.scratch / "start"
    if not (EXAMPLE / "test.csv").exists():
        print("The benchmark `credit` needs its data. Run examples/banking77/prepare.py.", file=sys.stderr)
        return result
    with (EXAMPLE / "test.csv").open(newline="") as file:  # it is sorted by intent, so each keeps its share
        rows = [json.dumps(row) + "\n" for row in csv.DictReader(file)][:: options.size(EVERY_NTH_TEST_MESSAGE, 1000)]
    (options.scratch / "test.jsonl").write_text("".join(rows))
    (options.scratch / "one.jsonl").write_text(json.dumps({"text": "Where is my card?", "category": "card_arrival"}))

    small = options.size([], ["--batch-size", 1, "--group-size", 2])
    result.add("the start", trained(options, start, "--reference", "category", "--steps", IMITATION_STEPS, *small))
    with closing(Store(start)) as store:
        (adapter,) = store.state.versions.read()[-1].adapters.values()
    for seed in range(1, options.repeats + 1):
        for method in (BASELINE, *OTHERS):
            flags = ["--start-from", start / adapter, "--credit", method, "--seed", seed, "--steps", STEPS, *small]
            result.add(method, trained(options, options.scratch / f"{method}-{seed}", *flags))
        print(f"After seed {seed}: {result.rounds}", file=sys.stderr)
    for method in OTHERS if options.repeats > 1 else []:
        gains = [ours - theirs for ours, theirs in zip(result.rounds[method], result.rounds[BASELINE], strict=True)]
        result.add(f"{method} less {BASELINE}: the mean", fmean(gains))
        result.add(f"{method} less {BASELINE}: its standard error", stdev(gains) / sqrt(len(gains)))
    return result
