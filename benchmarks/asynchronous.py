"""Episodes trained per hour, synchronously and asynchronously, when tools take a log-normal time (sigma 1).

The model, the engine and the learner are real. In both modes the engine and the learner get one core each, as they
would each have their own GPUs. The tools' median time is set so that a synchronous step is half learning.
"""

import argparse
import json
import math
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks.harness import MODEL, NOISE, lightning

BATCH, GROUP = 4, 4
AGENT = """
import json, os, random, sys, time, urllib.request

# A long question and a short reply, or on a CPU sampling alone would take as long as learning.
lines = [f"Shop {shop} asks {int(sys.argv[1]) + shop} dollars." for shop in range(5)]
question = {"role": "user", "content": " ".join(lines) + " Guess what they sell."}
body = json.dumps({"messages": [question], "max_tokens": 3}).encode()
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
urllib.request.urlopen(request).read()
time.sleep(float(sys.argv[2]) * random.Random(sys.argv[3]).lognormvariate(0, 1))
"""


def train(folder, options, staleness, steps, median):
    command = [
        *lightning("train", "--model", options.model, "--engine", "embedded", "--json"),
        *("--tasks", "tasks.jsonl", "--reward", "reward.py:score", "--run-dir", tempfile.mkdtemp(dir=folder)),
        *(
            "--steps",
            steps,
            "--staleness",
            staleness,
            "--batch-size",
            BATCH,
            "--group-size",
            GROUP,
            "--concurrency",
            256,
        ),
        *(
            "--set",
            "evaluation={every=0, max_holdout=1}",
            "--set",
            f"learner={{learning_rate=1e-6, device='{options.device}'}}",
        ),
        *("--", sys.executable, "agent.py", "{price}", median, "{episode}"),
    ]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    output = subprocess.run(list(map(str, command)), cwd=folder, env=env, stdout=subprocess.PIPE, check=True).stdout
    records = json.loads(output)["steps"]
    seconds = sum(step["seconds"] for step in records)
    return {
        "episodes_per_hour": 3600 * sum(step["scored"] for step in records) / seconds,
        "seconds_per_step": seconds / steps,
        "learning_share": sum(step["learner_seconds"] for step in records) / seconds,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--staleness", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "agent.py").write_text(AGENT)
        (folder / "reward.py").write_text(NOISE)
        (folder / "tasks.jsonl").write_text("".join(json.dumps({"price": price}) + "\n" for price in range(10, 1000)))

        bare = train(folder, options, 0, 4, 0)
        spare = bare["seconds_per_step"] * (2 * bare["learning_share"] - 1)
        if spare <= 0:
            sys.exit("Even without tools, a step spends less than half its time learning.")
        rng = random.Random(0)
        slowest = fmean(math.exp(max(rng.gauss(0, 1) for _ in range(BATCH * GROUP))) for _ in range(10_000))
        median = spare / slowest
        synchronous, asynchronous = (
            train(folder, options, bound, options.steps, median) for bound in (0, options.staleness)
        )
    ratio = asynchronous["episodes_per_hour"] / synchronous["episodes_per_hour"]
    print(
        json.dumps(
            {"median_tool_seconds": median, "synchronous": synchronous, "asynchronous": asynchronous, "ratio": ratio},
            indent=2,
        )
    )


if __name__ == "__main__":
    main()
