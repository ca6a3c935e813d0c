"""The learner's forward and backward passes on 8-turn episodes, beside rows through transformers and peft."""

from benchmarks.harness import ALLOCATOR, Options, Result, in_process_of_its_own
from lightning_rl.system.processes import DEFAULT_ENVIRONMENT


def run(options: Options) -> Result:
    result = Result()
    work = {"model": options.model, "device": options.device, "repeats": options.repeats}
    work["shape"] = options.size(
        {"episodes": 8, "turns": 8, "prompt": 500, "sampled": 30, "observed": 30},
        {"episodes": 2, "turns": 2, "prompt": 20, "sampled": 3, "observed": 3},
    )
    measured = {"ours": in_process_of_its_own("passes:packed", DEFAULT_ENVIRONMENT, **work)}
    if options.peers:
        measured["rows"] = in_process_of_its_own("passes:rows", ALLOCATOR, **work)
    for name, figures in measured.items():
        for figure, values in figures.items():
            result.add(f"{name}: {figure}", *values)
    result.add("matrix multiply: GFLOP/s", *in_process_of_its_own("passes:peak", ALLOCATOR, device=options.device))

    for unit, goal in (("call", 8), ("episode", 1.5)):
        label = f"Learner: speed-up over a row per {unit}"
        result.compare(label, f"rows: seconds, a row per {unit}", "ours: seconds", goal)
    result.compare(
        "Learner: share of the matrix-multiply rate", "ours: useful GFLOP/s", "matrix multiply: GFLOP/s", 0.6
    )
    return result
