"""The demo's agent, tasks and reward, for the benchmarks that run its work in another way."""

import json
import shutil
import sqlite3
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks.harness import DEMO

sys.path.append(str(DEMO))
agent_source = (DEMO / "agent.py").read_text()
database, execution_match = import_module("database"), import_module("reward").execution_match
MAX_TOKENS, STOP = 24, ";"
Messages = list[dict[str, str]]


def tasks(name: str) -> list[dict[str, str]]:
    return [json.loads(line) for line in (DEMO / f"{name}.jsonl").read_text().splitlines()]


def opening(question: str) -> Messages:
    """The agent's first request. Its prompt is read from its source, since importing it would build its client."""
    source = agent_source[agent_source.index("PROMPT = [") : agent_source.index("llm = ")]
    names: dict[str, Any] = {"SCHEMA": database.SCHEMA}
    exec(source, names)
    return [{"role": role, "content": text} for role, text in [*names["PROMPT"], ("user", question)]]


def query(reply: str) -> str:
    return reply.partition(STOP)[0].strip() + STOP


def retry(messages: Messages, reply: str) -> Messages | None:
    """The agent's second request, if its query fails."""
    try:
        database.run_query(query(reply))
    except (sqlite3.Error, ValueError) as error:
        told = {"role": "user", "content": f"Error: {error}. Fix the query."}
        return [*messages, {"role": "assistant", "content": query(reply)}, told]
    return None


def score(task: dict[str, str], reply: str) -> float:
    return float(execution_match(task, " ".join(query(reply).split())))


def stop_ids(tokenizer: Any) -> list[int]:
    """The tokens that end a reply, for peers that cannot stop at a string."""
    return [tokenizer.eos_token_id, *(token for text, token in tokenizer.get_vocab().items() if STOP in text)]


def copy_with_one_call(folder: Path) -> None:
    """The demo without its retry, which is the form that TRL's GRPOTrainer can also run."""
    shutil.copytree(DEMO, folder, ignore=shutil.ignore_patterns("__pycache__", "runs"))
    assert "MAX_TRIES = 2" in agent_source
    (folder / "agent.py").write_text(agent_source.replace("MAX_TRIES = 2", "MAX_TRIES = 1"))
