"""Runs `plan` and then `train` with the same flags, and prints the estimated time over the real one.

python -m benchmarks.planning examples/text_to_sql
python -m benchmarks.planning starter
python -m benchmarks.planning examples/geoquery --reference sql
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import lightning

TARGET = 1.5


def timed(folder: Path, *arguments: object) -> tuple[dict, float]:
    began = time.monotonic()
    printed = subprocess.check_output(lightning(*arguments, "--json"), cwd=folder)
    return json.loads(printed), time.monotonic() - began


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", help="one with a lightning-rl.toml, or `starter` for the one that `init` writes")
    parser.add_argument("--seconds", help="for `plan`; all other flags are for both commands")
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory(prefix="planning-") as scratch:
        folder, flags = Path(arguments.folder), ["--run-dir", Path(scratch, "run"), *flags]
        if arguments.folder == "starter":
            subprocess.run(lightning("init", folder := Path(scratch, "starter")), check=True)
        plan, planning = timed(folder, "plan", *flags, *(["--seconds", arguments.seconds] if arguments.seconds else []))
        status, real = timed(folder, "train", *flags)
    estimated, parts = plan["run"]["seconds"], plan["run"]["seconds_by_part"]
    steps, learning = (sum(step[name] for step in status["steps"]) for name in ("seconds", "learner_seconds"))
    print(f"\n`plan` took {planning:.0f} s. {plan['verdict']}")
    print(f"Held-out reward: {', '.join(format(entry['reward'], '.3f') for entry in status['evals'])}")
    print(f"{'Seconds':24}{'estimated':>10}{'real':>8}{'ratio':>8}")
    for name, ours, theirs in [
        ("start and evaluations", parts["start"] + parts["evaluations"], real - steps),
        ("attempts and guidance", parts["attempts"] + parts["guidance"], steps - learning),
        ("learning", parts["learning"], learning),
        ("the whole run", estimated, real),
    ]:
        print(f"{name:24}{ours:10.0f}{theirs:8.0f}{ours / max(theirs, 0.01):8.2f}")
    is_met = 1 / TARGET <= estimated / real <= TARGET
    print(f"The target, a factor of {TARGET}, is {'met' if is_met else 'missed'}.")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
