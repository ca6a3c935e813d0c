"""Runs benchmarks by name, writes each one's results as JSON, and plots every figure against its target."""

import argparse
import json
import os
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

from benchmarks import harness, plot

NAMES = [
    "gateway",
    "examples",
    "store",
    "memory",
    "start",
    "episodes",
    "learner",
    "long",
    "engine",
    "steps",
    "reward",
    "replies",
    "tools",
    "geoquery",
    "credit",
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(NAMES)}, or plot; all by default")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="where a model computes")
    parser.add_argument("--model", default=harness.MODEL, help="a hub name or a folder")
    parser.add_argument("--only-ours", action="store_true", help="leave the peers out")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that a benchmark runs")
    parser.add_argument("--repeats", type=int, default=3, help="timed rounds of each measurement (default: 3)")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"), help="the folder of the results")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {*NAMES, "plot"}:
        parser.error(f"there is no benchmark {min(unknown)!r}")
    os.environ.update(harness.NO_TELEMETRY)
    out = arguments.out.absolute()
    out.mkdir(parents=True, exist_ok=True)

    for name in [name for name in arguments.names or NAMES if name != "plot"]:
        began = time.monotonic()
        with tempfile.TemporaryDirectory(prefix=f"{name}-", dir=out) as scratch:
            options = harness.Options(
                Path(scratch),
                out,
                arguments.device,
                arguments.model,
                not arguments.only_ours,
                arguments.quick,
                1 if arguments.quick else arguments.repeats,
            )
            result = import_module(f"benchmarks.{name}").run(options)
        record = {"command": sys.argv[1:], "hardware": harness.hardware(options.device), **result.as_json()}
        (out / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")
        print(f"\n{name}, in {time.monotonic() - began:.0f} s\n{result}", flush=True)
    plot.save(out, NAMES)


if __name__ == "__main__":
    main()
