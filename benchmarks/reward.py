"""The training time until the same held-out reward, from the adapters and times that the benchmark `steps` left.

One evaluator scores both sides: the embedded engine, greedily, on the demo's held-out tasks, one call each. The reward
to reach is TRL's best in its ten steps. Evaluating counts towards neither side's time.
"""

import contextlib
import json
import sys
from collections.abc import Iterator
from statistics import fmean

from benchmarks import demo, engine
from benchmarks.harness import Options, Result
from benchmarks.steps import KEPT


def run(options: Options) -> Result:
    result, tasks = Result(), demo.tasks("held_out")[:: options.size(1, 50)]
    steps = options.out / "steps.json"
    runs = json.loads(steps.read_text())["details"] if steps.exists() else {}
    if "TRL-0" not in runs:
        print("The benchmark `reward` needs the results of `steps`, with its peer.", file=sys.stderr)
        return result

    with engine.embedded(options) as (url, _):

        def curve(name: str) -> Iterator[tuple[float, float]]:
            """After each step, the seconds so far and the held-out reward."""
            for step in range(1, len(runs[name]["seconds"]) + 1):
                adapter = options.out / KEPT / name / str(step)
                with engine.loaded(url, adapter) if adapter.exists() else contextlib.nullcontext() as model:
                    asked = [demo.opening(task["question"]) for task in tasks]
                    replies = engine.ask(url, asked, False, model=model, temperature=0)
                reward = fmean(demo.score(task, reply["text"]) for task, reply in zip(tasks, replies, strict=True))
                result.details.setdefault(name, []).append(reward)
                yield sum(runs[name]["seconds"][:step]), reward

        seconds, goal = max(curve("TRL-0"), key=lambda point: (point[1], -point[0]))
        result.add("the reward to reach", goal)
        result.add("TRL: seconds", seconds)
        for name in [name for name in runs if name.startswith("ours")]:
            # A run that never gets there counts as infinitely slow, so that it cannot drop out of the median.
            result.add("ours: seconds", next((time for time, reward in curve(name) if reward >= goal), float("inf")))
    result.compare("Time to the same reward: speed-up over TRL", "TRL: seconds", "ours: seconds", 8)
    return result
