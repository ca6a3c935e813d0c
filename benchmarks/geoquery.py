"""The training time until GeoQuery's agent answers half of the test split, beside TRL's SFTTrainer.

Half is about what the frozen model gets from solved examples in its prompt, so training pays from there on.
Imitation alone passes it, so TRL's slower GRPOTrainer has no part. Each side's rate falls over one pass. The example's
own agent then scores the adapters on the way. Neither loading the model nor scoring is in either side's time.
"""

import sys
from bisect import bisect_left
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

from benchmarks.harness import ALLOCATOR, ROOT, Options, Result, in_process_of_its_own, report_of
from lightning_rl.store import Store

EXAMPLE, MARK = ROOT / "examples/geoquery", 0.5
OUR_STEPS = 7
"""With these, `train` imitates the training split once."""


@dataclass
class Trained:
    adapters: list[Path]
    seconds: list[float]  # that each took after the one before


def train(options: Options, run_dir: Path, *flags: object) -> Any:
    """The example's agent, on default settings but for these. Returns the run's status."""
    agent = ["--reward", f"{EXAMPLE}/reward.py:same_rows", "--", "python", EXAMPLE / "agent.py", "{question}"]
    device = f"--set=learner.device={options.device}"
    return report_of(options, "train", run_dir, "--tasks", "train.jsonl", device, *flags, *agent)


def ours(options: Options, seed: int) -> Trained:
    run_dir, steps = options.scratch / f"ours-{seed}", options.size(OUR_STEPS, 2)
    flags = ["--reference", "sql", "--seed", seed, "--steps", steps, "--eval-tasks", "one.jsonl"]
    flags += ["--set", f"learner.keep_versions={steps}", *options.size([], ["--batch-size", 1, "--group-size", 2])]
    records = train(options, run_dir, *flags)["steps"]
    with closing(Store(run_dir)) as store:
        versions = store.state.versions.read()
    adapters = [run_dir / path for each in records for path in versions[each["policy_version"]].adapters.values()]
    return Trained(adapters, [each["seconds"] for each in records])


def trl(options: Options, seed: int) -> Trained:
    folder, chats = options.scratch / f"TRL-{seed}", options.scratch / "demonstrations.jsonl"
    given = {"model": options.model, "device": options.device, "chats": str(chats), "folder": str(folder)}
    seconds = in_process_of_its_own("imitation:train", ALLOCATOR, seed=seed, **given)
    return Trained([folder / str(number) for number in range(1, len(seconds) + 1)], seconds)


def seconds_to_mark(options: Options, trained: Trained, scores: dict[float, float]) -> float:
    """Finds by halving two neighbouring adapters on either side of the mark, and draws a line between them.

    Each score is noted in `scores`, by its time. A run that never gets there has no time, and stops the benchmark.
    """
    times = [0.0, *accumulate(trained.seconds)]

    @cache
    def score(place: int) -> float:
        run_dir = options.scratch / f"scored-{times[place]}"
        scoring = ["--steps", 0, "--eval-tasks", "test.jsonl", "--concurrency", 90, "--set", "preflight=false"]
        status = train(options, run_dir, "--start-from", trained.adapters[place - 1], *scoring)
        return scores.setdefault(times[place], status["evals"][-1]["reward"])

    above = bisect_left(range(len(times)), MARK, lo=1, key=score)
    if above == len(times):
        sys.exit(f"{trained.adapters[-1]} is still under {MARK}, so that side needs to train for longer: {scores}")
    if above == 1:  # learning is no line from the start
        return times[1]
    share = (MARK - score(above - 1)) / (score(above) - score(above - 1))
    return times[above - 1] + share * (times[above] - times[above - 1])


def run(options: Options) -> Result:
    result = Result()
    if not (EXAMPLE / "test.jsonl").exists():
        print("The benchmark `geoquery` needs its data. Run examples/geoquery/prepare.py.", file=sys.stderr)
        return result
    for name in ("train", "demonstrations", "test"):
        rows = (EXAMPLE / f"{name}.jsonl").read_text().splitlines(keepends=True)
        (options.scratch / f"{name}.jsonl").write_text("".join(rows[: options.size(len(rows), 2)]))
    (options.scratch / "one.jsonl").write_text((EXAMPLE / "dev.jsonl").read_text().splitlines()[0])

    for seed in range(options.repeats):
        for name, trainer in {"ours": ours, **({"TRL": trl} if options.peers else {})}.items():
            scores = result.details[f"{name}-{seed}"] = {}
            result.add(f"{name}: seconds", seconds_to_mark(options, trainer(options, seed), scores))
            print(f"{name}, seed {seed}: scores by seconds {scores}\n{result}", file=sys.stderr)
    result.compare("Time to half of GeoQuery: speed-up over TRL", "TRL: seconds", "ours: seconds", 4)
    return result
