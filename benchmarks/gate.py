"""Simulates how often the gate promotes a version that is further below the best than its margin allows.

`python -m benchmarks.gate`. Rewards are 0 or 1. A campaign offers the gate one such candidate after another, and counts
as false if any is promoted. The same is done with candidates that are as good as the best, and better.
"""

import argparse

import numpy as np

from lightning_rl.config import GateSettings
from lightning_rl.versions.gate import LOOKS, verdict

SETTINGS = GateSettings()


def held_out(rng, tasks, change, candidates, best=0.7):
    """The best version's scores are measured once. A candidate also differs on a tenth of the tasks by chance."""
    old = rng.random(tasks) < best
    lost, gained = (0.05 + max(0, -change)) / best, (0.05 + max(0, change)) / (1 - best)
    for tries in range(1, candidates + 1):
        new = old ^ (rng.random(tasks) < np.where(old, lost, gained))
        if verdict(new.astype(float).tolist(), old.astype(float).tolist(), SETTINGS, tries, paired=True).promote:
            return True
    return False


def live(rng, change, candidates, best=0.7):
    others = round((1 - SETTINGS.share) / SETTINGS.share)
    for tries in range(1, candidates + 1):
        new = (rng.random(LOOKS[-1]) < best + change).astype(float).tolist()
        old = (rng.random(others * LOOKS[-1]) < best).astype(float).tolist()
        for size in LOOKS:
            result = verdict(new[:size], old[: others * size], SETTINGS, tries, paired=False)
            if result.promote:
                return True
            if result.worse:
                break
    return False


def slide(rng, candidates=30, best=0.7, others=4):
    """Whether candidates that are each 0.02 below the served version ever take it further down than the margin."""
    served, behind, tries = best, 0.0, 0
    for _ in range(candidates):
        tries += 1
        new, old = (
            (rng.random(n * LOOKS[-1]) < p).astype(float).tolist() for n, p in ((1, served - 0.02), (others, served))
        )
        results = (verdict(new[:size], old[: others * size], SETTINGS, tries, False, behind) for size in LOOKS)
        if (result := next((each for each in results if each.promote or each.worse), None)) and result.promote:
            served, behind, tries = served - 0.02, result.behind, 0
    return served < best - SETTINGS.margin


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--campaigns", type=int, default=1000)
    campaigns, rng = parser.parse_args().campaigns, np.random.default_rng(0)
    gates = {
        f"{tasks} held-out tasks": lambda *more, tasks=tasks: held_out(rng, tasks, *more) for tasks in (50, 200, 1000)
    }
    cases = [(-SETTINGS.margin, 10), (-2 * SETTINGS.margin, 10), (0.0, 1), (0.05, 1)]
    print("| Gate | " + " | ".join(f"{change:+.2f}, {tries} tries" for change, tries in cases) + " |")
    for name, gate in (gates | {"Live trial": lambda *more: live(rng, *more)}).items():
        rates = [sum(gate(*case) for _ in range(campaigns)) / campaigns for case in cases]
        print(f"| {name} | " + " | ".join(f"{rate:.1%}" for rate in rates) + " |", flush=True)
    print(
        f"Live trials that slid past the margin: {sum(slide(rng) for _ in range(campaigns // 5))} of {campaigns // 5}"
    )


if __name__ == "__main__":
    main()
