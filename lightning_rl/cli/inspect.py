"""The commands that only look: status, and the version."""

import json
from argparse import Namespace
from contextlib import closing

from lightning_rl.store import Store


def about(arguments: Namespace) -> int:
    from importlib.metadata import version

    print(f"lightning-rl {version('lightning-rl')}" if arguments.version else arguments.help())
    return 0


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def status(arguments: Namespace) -> int:
    with closing(Store(arguments.run_dir)) as store:
        state = store.status()
    if arguments.json:
        print(json.dumps(state))
        return 0
    calls, usage = state["calls"], state["usage"]
    print(f"Step {state['step']}, policy version {state['policy_version']}")
    skipped = "".join(f", {count:,} skipped as {reason}" for reason, count in calls["skipped"].items())
    print(f"Calls: {calls['recorded']:,} recorded, {calls['trainable']:,} trainable{skipped}")
    print(
        f"Tokens: {usage['input_tokens']:,} in, {usage['output_tokens']:,} out"
        + f", ${usage['cost']:.4f}" * bool(usage["cost"])
    )
    if state["evals"]:
        print("\nHeld out\n  step  version  reward  episodes")
    for entry in state["evals"]:
        reward = _number(entry["reward"], ".3f")
        print(f"  {entry['step']:4}  {entry['policy_version']:7}  {reward:>6}  {entry['episodes']:8}")
    if state["steps"]:
        print("\nLatest steps\n  step  reward  signal  seconds  tokens flat  packed      gap")
    for step in state["steps"][-10:]:
        signal = f"{step['groups_with_signal']}/{step['groups']}"
        print(
            f"  {step['step']:4}  {_number(step['reward'], '.3f'):>6}  {signal:>6}  {step['seconds']:7.1f}"
            f"  {step['tokens_flat']:11,}  {step['tokens_packed']:6,}  {_number(step['logprob_gap'], '.1e'):>7}"
        )
    return 0
