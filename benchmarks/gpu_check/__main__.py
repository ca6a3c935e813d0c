"""Checks gradients and training on this machine's GPU, and measures the learner. Without a GPU, at toy sizes."""

import argparse
import os
import re
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu_check import checkout

PARTS = ["gradients", "training", "speed"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; all by default")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"), help="the folder of the results")
    parser.add_argument("--toy", action="store_true", help="toy sizes, even on a GPU")
    parser.add_argument("--pack", metavar="3.12-x86_64", help="only download packages for a machine with no network")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - {*PARTS}:
        parser.error(f"there is no part {min(unknown)!r}")
    if arguments.pack:
        if not re.fullmatch(r"3\.\d+-\w+", arguments.pack):
            parser.error("--pack takes that machine's Python and processor, such as 3.12-x86_64")
        print(f"Bring {checkout.pack(arguments.pack)} along, at the same place in the checkout.")
        return

    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        checkout.use(Path(scratch))
        from benchmarks.harness import DEFAULT_ENVIRONMENT, NO_TELEMETRY

        # Libraries read these as they are imported.
        os.environ.update(DEFAULT_ENVIRONMENT | dict(os.environ) | NO_TELEMETRY)
        os.environ.update(HF_HUB_OFFLINE="1", OTEL_TRACES_EXPORTER="none")
        from benchmarks.gpu_check.check import run

        passed = run(arguments.parts or PARTS, Path(scratch), arguments.out.absolute(), arguments.toy)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
