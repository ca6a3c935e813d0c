"""Settings as they are written: read from a TOML file, with paths made absolute, and laid over each other."""

import os
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning_rl.config import split_names
from lightning_rl.errors import InputError
from lightning_rl.records import Json
from lightning_rl.text import read_text

SWEEP = "sweep"
"""The table whose lists make several runs of one `train`."""


def read_file(path: Path) -> Json:
    """The settings in a TOML file, whose paths are relative to the file."""
    text = read_text(path).replace("\r\n", "\n").replace("\r", "\n")
    try:
        return anchored(tomllib.loads(text), path.parent.resolve())
    except tomllib.TOMLDecodeError as error:
        hint = "Text needs straight quotes, and a path with backslashes needs 'single quotes'."
        raise InputError(f"{path} is not valid TOML: {error}. {hint}") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be a settings file.") from None


def anchored(values: Json, folder: Path) -> Json:
    """The settings with every path made absolute, so that they mean the same from any directory."""

    def place(name: Any) -> Any:
        return os.path.normpath(folder / Path(name).expanduser()) if isinstance(name, str | Path) else name

    def place_if_there(name: Any) -> Any:
        return place(name) if isinstance(name, str) and name and Path(place(name)).exists() else name

    def place_file(name: Any) -> Any:
        if isinstance(name, list):
            return list(map(place_file, name))
        return place(name) if isinstance(name, str) and re.search(r"\.py(:\w+)?$", name) else name

    def place_program(name: Any) -> Any:
        return place(name) if isinstance(name, str) and "/" in name else name

    rules = {
        **dict.fromkeys(["directory", "workspace", "run_dir", "chat_template", "learner.start_from"], place),
        **dict.fromkeys(["model", "teacher", "tasks", "eval_tasks", "sft.data"], place_if_there),
        **dict.fromkeys(["agent", "reward", "credit", "loss"], place_file),
        **dict.fromkeys(
            ["shaping", "selection", "schedule", "guidance", "redaction", "sinks", "environment", "prompt.methods"],
            lambda v: place_file(split_names(v)),
        ),
        "isolation.show": lambda names: (
            list(map(place, found)) if isinstance(found := split_names(names), list) else names
        ),
        **dict.fromkeys(["python", "vllm.command"], place_program),
    }

    def walk(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: walk(f"{name}.{key}".removeprefix("."), each) for key, each in value.items()}
        if name.startswith(f"{SWEEP}.") and isinstance(value, list):
            return [walk(name.removeprefix(f"{SWEEP}."), each) for each in value]
        return rules.get(name, lambda same: same)(value)

    tables = (values, swept if isinstance(swept := values.get(SWEEP), dict) else {})
    names_agent = any(table.get("command") or table.get("agent") for table in tables)
    return walk("", {"directory": ".", **values} if names_agent else values)


def nested(name: str, value: Any) -> Json:
    """A setting with a dotted name, as tables. The name of a route or of a reward may itself hold dots."""
    has_free_name = re.match(rf"({SWEEP}\.)?(route|reward_weights)\.", name)
    for part in reversed(name.split(".", has_free_name[0].count(".") if has_free_name else -1)):
        value = {part: value}
    return value


def dotted(table: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        yield from dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def fixed_by(flags: Json) -> set[str]:
    """The dotted names of the settings that they take out of a sweep."""
    return dict(dotted(flags)).keys() | ({"command", "agent"} if flags.keys() & {"command", "agent"} else set())


def merged(*layers: Json) -> Json:
    """Later layers win, table by table. Naming the agent one way replaces the other way."""
    result: Json = {}
    for layer in layers:
        if layer.get("command") or layer.get("agent"):
            result = {key: value for key, value in result.items() if key not in ("command", "agent")}
        for key, value in layer.items():
            both_tables = isinstance(value, dict) and isinstance(result.get(key), dict)
            result[key] = merged(result[key], value) if both_tables else value
    return result
