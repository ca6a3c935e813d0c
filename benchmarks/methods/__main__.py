"""How many tokens each method samples before the held-out reward reaches its target.

Every figure comes from a real `lightning-rl train`, which is stopped at the target or at its budget of tokens.
Finished runs are not repeated.
"""

import argparse
import json
import math
import os
import secrets
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

from benchmarks.harness import MODEL, embedded_engine, lightning
from benchmarks.methods import task
from lightning_rl import InputError
from lightning_rl.store import Store

HERE, OUT = Path(__file__).parent, Path("runs/methods").absolute()
TARGET, BUDGET, SHORT_BUDGET, LONG_BUDGET = 0.75, 20_000, 10_000, 60_000
COMMON = {"batch_size": 4, "group_size": 4, "steps": 200, "max_tokens": 8, "evaluation.every": 4, "dtype": "float32"}
RATE = "learner.learning_rate"

# Each contender gets the same tries, on seed 0: three rates, each at 16 episodes a step and at 8.
TRIES = [{RATE: rate, "batch_size": tasks} for tasks in (4, 2) for rate in (1e-3, 2e-3, 4e-3)]
CRITIC = {"credit": "critic", "methods.critic.trace": 0, "methods.critic.discount": 1}
BRANCH = {"credit": "branch", "group_size": 2, "branches": 2}
CONTENDERS = {"grpo": {}, "critic": CRITIC}
SMOLLM = {"model": MODEL, "seed": 1, RATE: 1e-4}
CREDIT = "grpo lightning rloo dr-grpo reinforce++ lite-ppo discounted gigpo per-agent mars per-family critic"
CATALOGUE = {
    **{name: {"credit": name} for name in CREDIT.split()},
    "critic, trace 0": CRITIC,
    "branch": BRANCH,
    "branch, uncertain": BRANCH | {"branch_at": "uncertain"},
    **{name: {"loss": name} for name in ("dapo", "gspo", "cispo", "entropy-bonus")},
    "loop": {"credit": "rloo", "loss": "loop"},
    **{name: {"selection": name} for name in ("informative", "refill", "variance")},
    "resample-correct": {"selection": "resample-correct", "batch_size": 2, "group_size": 8},
    "self-imitation": {"selection": "self-imitation", "methods.self-imitation.warm_up": 10},
    "overlong": {"shaping": "overlong", "methods.overlong.min_limit": 1},
    "tool-errors": {"shaping": "tool-errors"},
    "pass-rate": {"schedule": "pass-rate"},
    "scaling-inter": {
        "schedule": "scaling-inter",
        "methods.scaling-inter.caps": [4, 6],
        "methods.scaling-inter.every": 4,
    },
}


def outcome(run_dir, budget):
    """None while it goes on. Tokens count every episode sampled for training, whether trained or discarded."""
    with suppress(InputError), closing(Store(run_dir)) as store:
        status = store.status()
        for entry in status["evals"]:
            tokens = sum(step["tokens_sampled"] for step in status["steps"][: entry["step"]])
            if entry["reward"] >= TARGET or tokens >= budget or entry["step"] == COMMON["steps"]:
                return {"reached": entry["reward"] >= TARGET, "tokens": tokens} | entry
    return None


def train(settings, engine=("--engine", "embedded"), budget=BUDGET):
    settings = COMMON | {"model": str(OUT / "model"), "seed": 0} | settings
    settings = {key: value for key, value in sorted(settings.items()) if (key, value) != ("credit", "grpo")}
    name = ",".join(f"{key.rpartition('.')[2]}={Path(str(value)).name}" for key, value in settings.items())
    run_dir = OUT / name
    if not outcome(run_dir, budget):
        argv = lightning("train", "--run-dir", run_dir, *engine)
        argv += ["--tasks", OUT / "train.jsonl", "--eval-tasks", OUT / "held_out.jsonl"]
        argv += ["--reward", f"{HERE}/reward.py:opened", *(f"--set={k}={json.dumps(v)}" for k, v in settings.items())]
        with (OUT / f"{name}.log").open("w") as log:
            process = subprocess.Popen([*argv, "--", "python", HERE / "agent.py", "{route}"], stderr=log)
            while process.poll() is None and not outcome(run_dir, budget):
                time.sleep(0.5)
            process.terminate()
            if process.wait() in (1, 2):
                sys.exit(f"A run failed. See {log.name}")
    return outcome(run_dir, budget)


@contextmanager
def shared_engine():
    """The flags for one embedded engine, which all of the tiny model's runs share."""
    settings = {"model": str(OUT / "model"), "dtype": "float32", "learner": {"device": COMMON["learner.device"]}}
    key = secrets.token_hex(16)
    with embedded_engine(settings | {"cache_gb": 0.05}, task.TEMPLATE, key, OUT / "engine.log") as (url, _):
        yield ["--engine", url, "--engine-key", key, "--set", "preflight=false"]


def row(name, results):
    cells = [
        f"{each['tokens']:,} ({each['step']})" if each["reached"] else f"over {each['tokens']:,}: {each['reward']:.2f}"
        for each in results
    ]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def cost(result):
    return (result["tokens"], 0) if result["reached"] else (math.inf, -result["reward"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["seeds", "catalogue"], help="seeds, catalogue, or smollm")
    parser.add_argument("--jobs", type=int, default=3, help="runs at once")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    COMMON["learner.device"] = arguments.device
    if not (OUT / "model").exists():
        OUT.mkdir(parents=True, exist_ok=True)
        task.write_tasks(OUT)
        task.write_model(OUT / "model")

    print("Sampled tokens (and steps) until the target, or the tokens and the reward at the end.")
    tuned = {}
    with (
        patch.dict(os.environ, OMP_NUM_THREADS="1"),
        shared_engine() as engine,
        ThreadPoolExecutor(arguments.jobs) as pool,
    ):
        run = partial(train, engine=engine)
        for name, own in CONTENDERS.items():
            tries = [own | each for each in TRIES]
            results = list(pool.map(run, tries))
            row(f"{name}, tuning", results)
            tuned[name] = tries[min(range(len(tries)), key=lambda place: cost(results[place]))]
        for name, settings in tuned.items() if "seeds" in arguments.parts else ():
            seeded = [settings | {"seed": seed} for seed in (1, 2, 3)]
            row(f"{name} {settings}, seeds 1 to 3", pool.map(partial(run, budget=LONG_BUDGET), seeded))
        if "catalogue" in arguments.parts:
            runs = [{RATE: 2e-3} | settings for settings in CATALOGUE.values()]
            for name, result in zip(CATALOGUE, pool.map(partial(run, budget=SHORT_BUDGET), runs), strict=True):
                row(name, [result])
            for name in ("loop", "gspo"):  # the catalogue's best, on other seeds
                seeded = [{RATE: 2e-3, "seed": seed} | CATALOGUE[name] for seed in (1, 2, 3)]
                row(f"{name}, seeds 1 to 3", pool.map(run, seeded))
    for name in ("critic", "grpo") if "smollm" in arguments.parts else ():
        row(f"{name} on SmolLM2", [train(tuned[name] | SMOLLM)])


if __name__ == "__main__":
    main()
