"""`status`: how far a run has come, and what is wrong with it."""

import json
from argparse import Namespace
from contextlib import closing

import msgspec

from lightning_rl.observe.diagnosis import diagnose
from lightning_rl.observe.evaluations import are_alike
from lightning_rl.store import Store
from lightning_rl.store.history import Evaluation, Step
from lightning_rl.text import printable

SHOWN_STEPS = 10
STEP_COLUMNS = """\
  signal: groups that had better and worse episodes    guided: episodes that were imitated
  flat: tokens as a row per call    packed: tokens that the learner computed
  gap: how far the engine's log-probabilities are from the learner's"""


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _print_evaluations(title: str, evals: list[Evaluation], latest: Evaluation) -> None:
    print(f"\n{title}\n  step  version  reward  episodes  95% interval")
    for entry in evals:
        figures = f"{entry['step']:4}  {entry['policy_version']:7}  {_number(entry['reward'], '.3f'):>6}"
        interval = "{:.3f} to {:.3f}".format(*bounds) if (bounds := entry.get("interval")) else ""
        notes = [entry.get("task_file"), "" if are_alike(entry, latest) else "(other conditions)"]
        print(printable(f"  {figures}  {entry['episodes']:8}  {interval:14}  {' '.join(filter(None, notes))}").rstrip())


def _print_steps(steps: list[Step]) -> None:
    prompts = [(step, step["prompt"]) for step in steps if "prompt" in step]
    if prompts:
        print("\nThe prompt\n  step  reward  new examples  in all  instructions")
    for step, prompt in prompts:
        print(
            f"  {step['step']:4}  {_number(step['reward'], '.3f'):>6}  {prompt['new_examples']:12,}"
            f"  {prompt['examples']:6,}  {'changed' if prompt['has_new_instructions'] else '-'}"
        )
    if of_weights := [step for step in steps if not step.get("prompt", {}).get("is_alone")]:
        print("\nLatest steps\n  step  reward  signal  guided  seconds  tokens flat  packed      gap")
    for step in of_weights:
        guided = step.get("guided", 0) / max(step.get("guided", 0) + step["episodes"], 1)
        signal = f"{step['groups_with_signal']}/{step['groups']}"
        print(
            f"  {step['step']:4}  {_number(step['reward'], '.3f'):>6}  {signal:>6}  {guided:6.0%}"
            f"  {step['seconds']:7.1f}"
            f"  {step['tokens_flat']:11,}  {step['tokens_packed']:6,}  {_number(step['logprob_gap'], '.1e'):>7}"
        )
    if of_weights:
        print(STEP_COLUMNS)


def status(arguments: Namespace) -> int:
    with closing(Store(arguments.run_dir)) as store:
        state, found, others = store.status(), diagnose(store), store.state.other_evaluations.read()
    if arguments.json:
        print(json.dumps(state | {"other_evals": others, "findings": msgspec.to_builtins(found)}))
        return 0
    calls, usage = state["calls"], state["usage"]
    served = f"; version {state['served_version']} is promoted" if state["decisions"] else ""
    print(f"Step {state['step']}, policy version {state['policy_version']}" + served)
    skipped = "".join(f", {count:,} skipped as {reason}" for reason, count in calls["skipped"].items())
    print(f"Calls: {calls['recorded']:,} recorded, {calls['trainable']:,} trainable{skipped}")
    print(
        f"Tokens: {usage['input_tokens']:,} in, {usage['output_tokens']:,} out"
        + (f", ${usage['cost']:.4f}" if usage["cost"] else "")
    )
    for title, evals in (("Held out", state["evals"]), ("Evaluated with `eval`", others)):
        if evals:
            _print_evaluations(title, evals, latest=(state["evals"] or others)[-1])
    _print_steps(state["steps"][-SHOWN_STEPS:])
    for finding in found:
        print(f"\n{finding}")
    return 0
