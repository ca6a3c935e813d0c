"""Simulates how often the gate promotes a version that is further below the best than its margin allows.

`python -m benchmarks.gate`. The best version gets 70% of tasks right. A campaign offers the gate one candidate after
another, and counts if any is promoted. The margin is a twentieth of the range of the rewards.
"""

import argparse
from dataclasses import dataclass

import numpy as np

from lightning_rl.config import GateSettings
from lightning_rl.versions.comparison import LOOKS, on_tasks, on_traffic, shortfall

BEST, MARGIN, OTHERS = 0.7, GateSettings().margin, 4
RANGES = [(0.0, 1.0), (-1.0, -0.5), (-50.0, 50.0), (1.0, 5.0)]
LOSSES = ["wrong answers", "crashes", "missing scores"]


@dataclass(frozen=True)
class World:
    """The rewards of a wrong and a right answer, and what becomes of the tasks that a worse candidate loses."""

    wrong: float = 0.0
    right: float = 1.0
    loss: str = "wrong answers"
    feedback: float = 1.0  # the share of live episodes that anybody rates

    @property
    def settings(self):
        return GateSettings(margin=MARGIN * (self.right - self.wrong))


def held_out(rng, world, tasks, change, candidates):
    """The best version's scores are measured once. A candidate also differs on a tenth of the tasks by chance."""
    was_right = rng.random(tasks) < BEST
    old = dict(enumerate(np.where(was_right, world.right, world.wrong).tolist()))
    for tries in range(1, candidates + 1):
        draws = rng.random(tasks)
        is_right = was_right ^ (draws < np.where(was_right, 0.05 / BEST, (0.05 + max(0, change)) / (1 - BEST)))
        new = dict(enumerate(np.where(is_right, world.right, world.wrong).tolist()))
        for task in np.flatnonzero(was_right & (1 - draws < -change / BEST)).tolist():
            new[task] = None if world.loss == "crashes" else world.wrong
            if world.loss == "missing scores":
                del new[task]
        if on_tasks(new, old, world.settings, tries, None).promote:
            return True
    return False


def traffic(rng, world, episodes, right, lost):
    """Rewards in the order in which episodes end. A crash, like any episode that nobody rates, leaves NaN."""
    draws = rng.random(episodes)
    rewards = np.where(draws < right, world.right, world.wrong)
    rewards[(rng.random(episodes) > world.feedback) | ((1 - draws < lost) & (world.loss != "wrong answers"))] = np.nan
    return rewards


def trial(rng, world, served, change, tries, behind=0.0):
    """The verdict that ends it."""
    episodes = round(LOOKS[-1] / world.feedback)
    new = traffic(rng, world, episodes, served + change, -change)
    old = traffic(rng, world, OTHERS * episodes, served, 0)
    for size in (round(look / world.feedback) for look in LOOKS):
        ours, theirs = (side[~np.isnan(side)].tolist() for side in (new[:size], old[: OTHERS * size]))
        missing = shortfall((len(ours), size), (len(theirs), OTHERS * size))
        verdict = on_traffic(ours, theirs, missing, world.settings, tries, behind)
        if verdict.promote or verdict.is_worse:
            break
    return verdict


def live(rng, world, change, candidates):
    return any(trial(rng, world, BEST, change, tries).promote for tries in range(1, candidates + 1))


def slide(rng, candidates=30):
    """Whether candidates that are each 0.02 below the served version ever take it further down than the margin."""
    served, behind, tries = BEST, 0.0, 0
    for _ in range(candidates):
        if (verdict := trial(rng, World(), served, -0.02, tries := tries + 1, behind)).promote:
            served, behind, tries = served - 0.02, verdict.behind, 0
    return served < BEST - MARGIN


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--campaigns", type=int, default=1000)
    campaigns, rng = parser.parse_args().campaigns, np.random.default_rng(0)

    def rate(tasks, world, change, tries):
        runs = (
            held_out(rng, world, tasks, change, tries) if tasks else live(rng, world, change, tries)
            for _ in range(campaigns)
        )
        return f"{sum(runs) / campaigns:.1%}"

    def row(*cells):
        print(f"| {' | '.join(cells)} |", flush=True)

    cases = [(-MARGIN, 10), (-2 * MARGIN, 10), (0.0, 1), (0.05, 1)]
    row("Gate", *(f"{change:+.2f}, {tries} tries" for change, tries in cases))
    for tasks in (50, 200, 1000, None):
        row(f"{tasks} held-out tasks" if tasks else "Live trial", *(rate(tasks, World(), *case) for case in cases))
    row("Live trial, a third rated", *(rate(None, World(feedback=1 / 3), *case) for case in cases))
    print(f"Trials that slid past the margin: {sum(slide(rng) for _ in range(campaigns // 5))} of {campaigns // 5}")

    row("Ten tries at the margin: 200 tasks / live trial", *LOSSES)
    for low, high in RANGES:
        rates = ([rate(tasks, World(low, high, loss), -MARGIN, 10) for tasks in (200, None)] for loss in LOSSES)
        row(f"{low:g} or {high:g}", *map(" / ".join, rates))
    row("0 or 1, a third rated", *(rate(None, World(loss=loss, feedback=1 / 3), -MARGIN, 10) for loss in LOSSES))


if __name__ == "__main__":
    main()
