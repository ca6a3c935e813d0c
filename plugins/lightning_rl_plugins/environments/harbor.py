"""Harbor's task folders, in which Terminal-Bench and many SWE sets are published."""

import os
import re
import tomllib
from collections.abc import Iterator
from itertools import dropwhile
from pathlib import Path
from typing import Any

import msgspec

from lightning_rl import hookimpl
from lightning_rl.records import Json, Task, TaskEnvironment
from lightning_rl.system.keys import without_secrets
from lightning_rl.text import read_text

_MEGABYTES = {"K": 1 / 1024, "M": 1, "G": 1024}
# A script that was saved on Windows could not be run as it is.
_RUN_TESTS = r"sed -i '1s/^\xef\xbb\xbf//; s/\r$//' /tests/test.sh; chmod +x /tests/test.sh; exec /tests/test.sh"


@hookimpl(specname="tasks")
def harbor(path: Path) -> list[Task] | None:
    tasks = []
    for folder in _task_folders(path):
        try:
            tasks.append(_task(folder.absolute()))
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"the task in {folder} cannot be used: {error}") from None
    return tasks or None


def _task_folders(path: Path) -> Iterator[Path]:
    if (path / "task.toml").is_file() or ((path / "instruction.md").is_file() and (path / "tests").is_dir()):
        yield path
    elif path.is_dir():
        for inner in sorted(path.iterdir()):
            if not inner.name.startswith(".") and inner.resolve() not in (path.resolve(), *path.resolve().parents):
                yield from _task_folders(inner)


def _text(file: Path) -> str:
    return read_text(file).replace("\r\n", "\n")


def _task(folder: Path) -> Task:
    if not (folder / "task.toml").is_file():
        raise ValueError("it has no task.toml. An empty one will do")
    config = tomllib.loads(_text(folder / "task.toml"))
    if unsupported := _unsupported(folder, config):
        raise ValueError(f"it has {unsupported}, which lightning-rl cannot run. Move it out of the folder")
    for needed in ("instruction.md", "tests/test.sh"):
        if not (folder / needed).is_file():
            raise ValueError(f"it has no {needed}")
    lines = _text(folder / "instruction.md").splitlines()
    instruction = "\n".join(dropwhile(re.compile(r"\s*(#|<!--).*canary|\s*$", re.I).match, lines)).rstrip()
    name, script = str(config.get("task", {}).get("name") or folder.name), folder / "solution/solve.sh"
    fields: Json = {"id": name, "instruction": instruction, "solution": _text(script) if script.is_file() else ""}
    return Task(name, fields | {"metadata": config.get("metadata", {})}, _environment(folder, config))


def _unsupported(folder: Path, config: Json) -> str | None:
    own, verifier = config.get("environment", {}), config.get("verifier", {})
    found = {
        "several steps": config.get("steps"),
        "a docker-compose file": any(folder.glob("environment/docker-compose.y*ml")),
        "GPUs": own.get("gpus"),
        "MCP servers": own.get("mcp_servers"),
        "a list of allowed hosts": own.get("network_mode") == "allowlist",
        "an environment for its verifier alone": verifier.get("environment"),
    }
    return next((what for what, value in found.items() if value), None)


def _environment(folder: Path, config: Json) -> TaskEnvironment:
    own, verifier, files = config.get("environment", {}), config.get("verifier", {}), folder / "environment"
    image, is_built = own.get("docker_image"), (files / "Dockerfile").is_file()
    environment = TaskEnvironment(
        workspace=str(files) if files.is_dir() and not (image or is_built) else None,
        workdir=own.get("workdir") or (None if image or is_built else "/app"),
        image=image,
        image_folder=str(files) if is_built else None,
        variables=_variables(own.get("env", {})),
        network=own.get("network_mode") == "public" or own.get("allow_internet") is True,
        memory_mb=own.get("memory_mb") or _megabytes(own.get("memory")),
        disk_mb=own.get("storage_mb") or _megabytes(own.get("storage")),
        agent_seconds=config.get("agent", {}).get("timeout_sec"),
        tests=str(folder / "tests"),
        verifier=_RUN_TESTS,
        verifier_seconds=verifier.get("timeout_sec", 600),
        verifier_variables=_variables(verifier.get("env", {})),
        writes_reward=True,
        solution_field="solution",
        hidden=[str(folder)],
    )
    return msgspec.convert(msgspec.structs.asdict(environment), TaskEnvironment)  # which checks the types


def _megabytes(size: Any) -> int | None:
    if size is None:
        return None
    if not (parts := re.fullmatch(r"([\d.]+)\s*([KMG])I?B?", str(size).strip().upper())):
        raise ValueError(f'{size!r} is no size such as "2G"')
    return round(float(parts[1]) * _MEGABYTES[parts[2]])


def _variables(table: Json) -> dict[str, str]:
    def value_of(named: re.Match[str]) -> str:
        if (value := without_secrets(os.environ).get(named[1]) or named[2]) is None:
            raise ValueError(f"it needs the variable {named[1]}, which is not set or is the run's own secret")
        return value

    return {name: re.sub(r"\$\{(\w+)(?::-(.*?))?}", value_of, str(text)) for name, text in table.items()}
