"""The commands that only look: status, plugins, and the version."""

import json
from argparse import Namespace
from contextlib import closing

import msgspec

from lightning_rl.observe.diagnosis import diagnose
from lightning_rl.observe.evaluations import are_alike
from lightning_rl.records import Json
from lightning_rl.store import Store
from lightning_rl.store.history import Evaluation
from lightning_rl.text import printable

_SETTING_OF_HOOK = {
    "guide": "guidance",
    "prompt": "prompt.methods",
    "shape": "shaping",
    "select": "selection",
    "redact": "redaction",
    "sink": "sinks",
}


def about(arguments: Namespace) -> int:
    from importlib.metadata import version

    if arguments.version:
        print(f"lightning-rl {version('lightning-rl')}")
    else:
        arguments.print_help()
    return 0


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _print_evaluations(title: str, evals: list[Evaluation], latest: Evaluation) -> None:
    print(f"\n{title}\n  step  version  reward  episodes  95% interval")
    for entry in evals:
        figures = f"{entry['step']:4}  {entry['policy_version']:7}  {_number(entry['reward'], '.3f'):>6}"
        interval = "{:.3f} to {:.3f}".format(*bounds) if (bounds := entry.get("interval")) else ""
        notes = [entry.get("task_file"), "" if are_alike(entry, latest) else "(other conditions)"]
        print(printable(f"  {figures}  {entry['episodes']:8}  {interval:14}  {' '.join(filter(None, notes))}").rstrip())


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
    prompts = [(step, step["prompt"]) for step in state["steps"][-10:] if "prompt" in step]
    if prompts:
        print("\nThe prompt\n  step  reward  new examples  in all  instructions")
    for step, prompt in prompts:
        print(
            f"  {step['step']:4}  {_number(step['reward'], '.3f'):>6}  {prompt['new_examples']:12,}"
            f"  {prompt['examples']:6,}  {'changed' if prompt['has_new_instructions'] else '-'}"
        )
    if of_weights := [step for step in state["steps"][-10:] if not step.get("prompt", {}).get("is_alone")]:
        print("\nLatest steps\n  step  reward  signal  guided  seconds  tokens flat  packed      gap")
    for step in of_weights:
        guided = step.get("guided", 0) / max(step.get("guided", 0) + step["episodes"], 1)
        signal = f"{step['groups_with_signal']}/{step['groups']}"
        print(
            f"  {step['step']:4}  {_number(step['reward'], '.3f'):>6}  {signal:>6}  {guided:6.0%}"
            f"  {step['seconds']:7.1f}"
            f"  {step['tokens_flat']:11,}  {step['tokens_packed']:6,}  {_number(step['logprob_gap'], '.1e'):>7}"
        )
    for finding in found:
        print(f"\n{finding}")
    return 0


def plugins(arguments: Namespace) -> int:
    from pydantic_core import to_jsonable_python

    from lightning_rl.config import Section
    from lightning_rl.errors import InputError
    from lightning_rl.hooks import installed, plugin_module

    listed: dict[str, dict[str, Json]] = {}
    for hook, name in ((hook, name) for hook, names in installed().items() for name in names):
        try:
            module = plugin_module(hook, name)
            summary, fields = (module.__doc__ or "").strip(), getattr(module, "Settings", Section).model_fields
        except InputError as error:
            summary, fields = str(error), {}
        settings: dict[str, Json] = {}
        for key, field in fields.items():
            settings[key] = {"description": field.description or ""}
            if not field.is_required():
                settings[key]["default"] = to_jsonable_python(field.get_default(call_default_factory=True))
        listed.setdefault(hook, {})[name] = {"summary": summary.partition("\n")[0], "settings": settings}
    if arguments.json:
        print(json.dumps(listed))
        return 0
    for hook, by_name in listed.items():
        print(f"{hook}, chosen by the setting {_SETTING_OF_HOOK.get(hook, hook)}")
        for name, plugin in by_name.items():
            print(f"  {name:17} {plugin['summary']}")
            for key, each in plugin["settings"].items():
                value = json.dumps(each["default"]) if "default" in each else "(required)"
                print(f"  {'':17}   {key} = {value}  # {each['description']}")
        print()
    print("A plugin's own settings go in [methods.NAME], or --set methods.NAME.KEY=VALUE.")
    return 0
