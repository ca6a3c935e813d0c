"""Real agents: their environments, a model that can work their calculator, and what a run recorded of them."""

import json
from contextlib import closing
from pathlib import Path

from lightning_rl.store import Store
from support import require
from support.scripted import Say

ROOT = Path(__file__).parents[2]
CLIENTS = ROOT / "tests" / "episodes" / "clients"
ARGUMENTS = '{ "note":  "6×7","b":  7,"a":  6}'  # noqa: RUF001


def python(name="agents"):
    """An interpreter that has the frameworks, and does not have lightning-rl."""
    venv = ROOT / (".venv-crewai" if name.startswith("crewai") else ".venv-agents")
    require((venv / ".installed").exists(), "the frameworks of scripts/install-agents.sh")
    return venv / "bin" / "python"


def calculator(body):
    """Calls `multiply` once if it is offered, and then answers 42 in the form that the request asks for."""
    tools = [tool["function"]["name"] for tool in body.get("tools", [])]
    history = json.dumps(body["messages"][1:])
    if "transfer_to_calculator" in tools:
        return Say(None, [("transfer_to_calculator", "{}")])
    if "multiply" in tools and "multiply" not in history:
        return Say(None if "response_format" in body else "Let me see.", [("multiply", ARGUMENTS)])
    if "</code>" in body.get("stop", []):
        return "Thought: multiply.\n<code>\nfinal_answer(multiply(6, 7, 'note'))\n"
    endings = {"final_result": '{"response": 42}', "final_answer": '{"answer": "42"}', "submit": '{"answer": "42"}'}
    for name in endings.keys() & tools:
        return Say(None, [(name, endings[name])])
    if "[[ ## answer ## ]]" in json.dumps(body["messages"]):
        return "[[ ## answer ## ]]\n42\n\n[[ ## completed ## ]]"
    return '{"value": 42}' if "response_format" in body else "42"


def evaluate(project, engine, *arguments, tasks=1, **options):
    project.tasks(tasks)
    start = ["eval", "--engine", engine.url, "--tasks", "tasks.jsonl", "--reward", "exact", "--json"]
    return project.run(*start, *arguments, **options)


def recorded(run_dir):
    """The run's episodes with their calls, and each one's spans of tool calls, by the episode's id."""
    with closing(Store(run_dir)) as store:
        episodes = [store.with_details(episode, {}) for group in store.groups() for episode in group]
        episodes.sort(key=lambda episode: episode.task_id)
        spans = {episode.id: store.spans(episode.trace_id) for episode in episodes}
    return episodes, {id: sorted(found, key=lambda span: span.started) for id, found in spans.items()}
