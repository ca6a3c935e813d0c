"""How many tokens each method samples before the held-out reward reaches its target.

Every figure comes from a real `lightning-rl train`, which is stopped at the target. Finished runs are not repeated.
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

from benchmarks.methods import task
from lightning_rl import InputError
from lightning_rl.store import Store

HERE, OUT = Path(__file__).parent, Path("runs/methods").absolute()
TARGET = 0.9
COMMON = {"batch_size": 4, "group_size": 4, "steps": 30, "max_tokens": 8, "evaluation.every": 2, "dtype": "float32"}
RATE = "learner.learning_rate"

# Each contender gets the same number of tries, on seed 0: three rates, each with two values of its main setting.
RATES = [1e-3, 2e-3, 4e-3]
CONTENDERS = {
    "grpo": [{}, {"batch_size": 2, "group_size": 8}],
    "critic": [{"credit": "critic", "methods.critic.trace": trace} for trace in (0, 0.5)],
    "branch": [{"credit": "branch", "group_size": 2, "branches": 2, "branch_width": width} for width in (1, 2)],
}
CREDIT = "grpo lightning rloo dr-grpo reinforce++ lite-ppo discounted gigpo per-agent mars per-family critic"
CATALOGUE = {
    **{name: {"credit": name} for name in CREDIT.split()},
    "branch": CONTENDERS["branch"][1],
    "branch, uncertain": CONTENDERS["branch"][1] | {"branch_at": "uncertain"},
    **{name: {"loss": name} for name in ("dapo", "gspo", "cispo", "entropy-bonus")},
    "loop": {"credit": "rloo", "loss": "loop"},
    **{name: {"selection": name} for name in ("informative", "refill", "variance")},
    "resample-correct": {"selection": "resample-correct", "batch_size": 2, "group_size": 8},
    "self-imitation": {"selection": "self-imitation", "methods.self-imitation.warm_up": 10},
    "overlong": {"shaping": "overlong"},
    "tool-errors": {"shaping": "tool-errors"},
    "pass-rate": {"schedule": "pass-rate"},
    "scaling-inter": {
        "schedule": "scaling-inter",
        "methods.scaling-inter.caps": [4, 6],
        "methods.scaling-inter.every": 4,
    },
}


def outcome(run_dir):
    """Tokens count every episode that was sampled for training, whether it was trained or discarded."""
    with suppress(InputError), closing(Store(run_dir)) as store:
        status = store.status()
        reached = next((entry for entry in status["evals"] if entry["reward"] >= TARGET), None)
        last = reached or (status["evals"] or [{"step": 0, "reward": None}])[-1]
        tokens = sum(step["tokens_sampled"] for step in status["steps"][: last["step"]])
        return {"reached": bool(reached), "steps": last["step"], "tokens": tokens, "reward": last["reward"]}
    return {"reached": False}


def train(settings, engine=("--engine", "embedded")):
    settings = COMMON | {"model": str(OUT / "model"), "seed": 0} | settings
    settings = {key: value for key, value in sorted(settings.items()) if (key, value) != ("credit", "grpo")}
    name = ",".join(f"{key.rpartition('.')[2]}={Path(str(value)).name}" for key, value in settings.items())
    run_dir, result = OUT / name, OUT / f"{name}.json"
    if not result.exists():
        argv = [sys.executable, "-m", "lightning_rl", "train", "--run-dir", run_dir, *engine]
        argv += ["--tasks", OUT / "train.jsonl", "--eval-tasks", OUT / "held_out.jsonl"]
        argv += ["--reward", f"{HERE}/reward.py:opened", *(f"--set={k}={json.dumps(v)}" for k, v in settings.items())]
        with (OUT / f"{name}.log").open("w") as log:
            process = subprocess.Popen([*argv, "--", "python", HERE / "agent.py", "{route}"], stderr=log)
            while process.poll() is None and not outcome(run_dir)["reached"]:
                time.sleep(0.5)
            process.terminate()
            if process.wait() in (1, 2):
                sys.exit(f"A run failed. See {log.name}")
        result.write_text(json.dumps(outcome(run_dir)))
    return json.loads(result.read_text())


@contextmanager
def shared_engine():
    """The flags for one embedded engine, which all of the tiny model's runs share."""
    settings = {"model": str(OUT / "model"), "dtype": "float32", "learner": {"device": COMMON["learner.device"]}}
    argv = [sys.executable, "-m", "lightning_rl.service", "lightning_rl.engine.embedded.server"]
    spec = {"settings": settings | {"cache_gb": 0.05}, "template": task.TEMPLATE, "key": secrets.token_hex(16)}
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            print(json.dumps(spec), file=process.stdin, flush=True)
            url = json.loads(process.stdout.readline())["result"]
            yield ["--engine", url, "--engine-key", spec["key"], "--set", "preflight=false"]
        finally:
            process.kill()


def row(name, results):
    cells = [
        f"{each['tokens']:,} ({each['steps']})" if each["reached"] else f"over {each['tokens']:,}: {each['reward']:.2f}"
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
        for name, variants in CONTENDERS.items():
            tries = [variant | {RATE: rate} for variant in variants for rate in RATES]
            results = list(pool.map(run, tries))
            row(f"{name}, tuning", results)
            tuned[name] = tries[min(range(len(tries)), key=lambda place: cost(results[place]))]
        for name, settings in tuned.items() if "seeds" in arguments.parts else ():
            row(f"{name} {settings}, seeds 1 to 3", pool.map(run, [settings | {"seed": seed} for seed in (1, 2, 3)]))
        if "catalogue" in arguments.parts:
            runs = [settings | {RATE: tuned["grpo"][RATE]} for settings in CATALOGUE.values()]
            for name, result in zip(CATALOGUE, pool.map(run, runs), strict=True):
                row(name, [result])
    for name in ("grpo", "critic") if "smollm" in arguments.parts else ():
        settings = {key: value for key, value in tuned[name].items() if key != RATE}
        row(f"{name} on SmolLM2", [train(settings | {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "seed": 1})])


if __name__ == "__main__":
    main()
