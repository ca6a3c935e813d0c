"""Runs an agent that is named as FILE.py:NAME or package.module:NAME.

invoke.py describe TARGET OUT         writes the names of the task fields that the agent takes
invoke.py call TARGET OUT ARGUMENTS   writes the agent's answer
"""

from __future__ import annotations

import asyncio
import importlib
import importlib.util
import inspect
import json
import os
import sys
from collections.abc import Awaitable, Callable
from typing import Any


def load(target: str) -> Any:
    """The object, or None if the module has no such name."""
    source, name = target.rsplit(":", 1)
    if not source.endswith(".py"):
        sys.path[0] = os.environ["LIGHTNING_RL_AGENT_DIRECTORY"]
        return getattr(importlib.import_module(source), name, None)
    sys.path[0] = os.path.dirname(source)
    spec = importlib.util.spec_from_file_location(os.path.basename(source)[:-3], source)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(spec.name, module)
    spec.loader.exec_module(module)
    return getattr(module, name, None)


def describe(function: Callable[..., Any]) -> dict[str, list[str]]:
    named = [
        parameter
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    return {
        "required": [parameter.name for parameter in named if parameter.default is parameter.empty],
        "optional": [parameter.name for parameter in named if parameter.default is not parameter.empty],
    }


def call(function: Callable[..., Any], arguments: dict[str, Any]) -> str:
    async def awaited(pending: Awaitable[Any]) -> Any:
        return await pending

    result = function(**arguments)
    if inspect.isawaitable(result):
        result = asyncio.run(awaited(result))
    if isinstance(result, (dict, list)):
        return json.dumps(result, ensure_ascii=False, default=str)
    return "" if result is None else str(result)


def main(action: str, target: str, out: str, arguments: str = "") -> None:
    sys.argv = [target.rsplit(":", 1)[0]]
    function = load(target)
    if action == "describe":
        result = json.dumps(describe(function) if callable(function) else None)
    else:
        with open(arguments, encoding="utf-8") as file:
            result = call(function, json.load(file))
    with open(out, "w", encoding="utf-8", errors="replace") as file:
        file.write(result)


if __name__ == "__main__":
    main(*sys.argv[1:])
