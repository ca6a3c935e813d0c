"""`train` and `evaluate` on an agent and a reward function that exist only in this process."""

import json
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from lightning_rl.errors import InputError, RunError
from lightning_rl.records import Json

Tasks = Iterable[Mapping[str, Any]] | str | os.PathLike[str]
Scoring = Callable[..., Any] | str

_HELD = "python_session"
"""The module in which the copy of this process finds the agent and the reward function."""


def wrap(agent: Any, field: str | None = None) -> Callable[..., Any]:
    """A function from task fields to the answer, made of a framework's agent. A function is returned as it is.

    `field` names the task field that the agent is given. The result is awaitable where the framework's is.
    """
    from lightning_rl.episodes.inside.invoke import as_function, class_refusal

    if refusal := class_refusal(agent):
        raise InputError(refusal)
    if (function := as_function(agent, field)) is None:
        raise InputError(f"{type(agent).__name__} is neither a function nor an agent of a framework that we know.")
    return function


def train(agent: Any, tasks: Tasks, *, reward: Scoring, **settings: Any) -> Json:
    """Does what `lightning-rl train` does, and returns what it prints with `--json`. Any setting is a keyword."""
    return _run("train", agent, {"tasks": tasks, "reward": reward, **settings})


def evaluate(agent: Any, tasks: Tasks, *, reward: Scoring | None = None, **settings: Any) -> Json:
    """Does what `lightning-rl eval` does, and returns what it prints with `--json`. Any setting is a keyword."""
    result = _run("eval", agent, {"tasks": tasks, "reward": reward, **settings})
    if not result["completed"]:
        raise RunError(f"No episode completed. The record is in {result['run_dir']}.")
    return result


def _run(command: str, agent: Any, values: Json) -> Json:
    from lightning_rl.commands import evaluate, settings_files, train
    from lightning_rl.commands.python_api.fingerprint import fingerprint
    from lightning_rl.commands.python_api.snapshot import in_snapshot
    from lightning_rl.commands.settings import resolve
    from lightning_rl.system.concurrency import interruptible
    from lightning_rl.system.logs import log_to_terminal

    if refused := values.keys() & {"command", "python", "fork"}:
        raise InputError(f"The setting {refused.pop()} is for agents that the command line starts.")
    if isinstance(values.get("runner"), Mapping) and values["runner"].get("backend", "local") != "local":
        raise InputError("Workers cannot reach an agent in this process. Put it in a file, and use the command line.")
    # A resumed run notices a change in the agent's name and in the reward's file, so each carries a fingerprint.
    agent_name = f"agent_{fingerprint(agent)}"
    held = {agent_name: wrap(agent), "reward": values["reward"]}
    values = {name: value for name, value in values.items() if value is not None}
    with tempfile.TemporaryDirectory(prefix="lightning-rl-") as name:
        folder = Path(name)
        for setting in values.keys() & {"tasks", "eval_tasks"}:
            if not isinstance(values[setting], str | os.PathLike):
                given = values[setting].to_dict("records") if hasattr(values[setting], "iloc") else values[setting]
                rows = (json.dumps(row, default=_plain) + "\n" for row in given)
                values[setting] = folder / f"{setting}.jsonl"
                values[setting].write_text("".join(rows))
        if callable(held["reward"]):
            (folder / "held_reward.py").write_text(f"from {_HELD} import reward  # {fingerprint(held['reward'])}\n")
            values["reward"] = f"{folder}/held_reward.py:reward"
        values = json.loads(json.dumps(values | {"agent": f"{_HELD}:{agent_name}", "fork": True}, default=str))
        settings = resolve(command, {}, settings_files.anchored(values, Path.cwd()))

        def job() -> Json:
            log_to_terminal()
            start = train.train if command == "train" else evaluate.evaluate
            return interruptible(start(settings))

        return in_snapshot(job, _HELD, held, folder / "outcome.json")


def _plain(value: Any) -> Any:
    """What a row from numpy, pandas or a mapping of another kind holds, as JSON can."""
    return dict(value) if isinstance(value, Mapping) else value.tolist() if hasattr(value, "tolist") else str(value)
