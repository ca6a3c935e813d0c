"""Runs an agent that is named as FILE.py:NAME or package.module:NAME.

invoke.py describe TARGET OUT         writes the names of the task fields that the agent takes, or why it is no agent
invoke.py call TARGET OUT ARGUMENTS   writes the agent's answer
"""

from __future__ import annotations

import asyncio
import functools
import importlib
import importlib.util
import inspect
import json
import os
import sys
from collections.abc import Awaitable, Callable
from typing import Any

TEXT_FIELDS = ("question", "input", "prompt", "task", "query", "problem", "text")
"""An agent that takes one text is given the first of these that the task has."""


def load(target: str) -> Any:
    """The object, or None if the module has no such name."""
    source, name = target.rsplit(":", 1)
    if not source.endswith(".py"):
        sys.path.insert(0, os.environ["LIGHTNING_RL_AGENT_DIRECTORY"])
        return getattr(importlib.import_module(source), name, None)
    sys.path.insert(0, os.path.dirname(source))
    spec = importlib.util.spec_from_file_location(os.path.basename(source)[:-3], source)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(spec.name, module)
    spec.loader.exec_module(module)
    return getattr(module, name, None)


def _framework_runner(agent: Any) -> tuple[Callable[[Any], Any], list[str]] | None:
    """How to run a framework's object, and the names of its inputs. Without names it takes a text, else a dict."""
    kinds = {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(agent).__mro__}

    def awaiting(start: Callable[[Any], Any], answer: Callable[[Any], Any]) -> Callable[[Any], Any]:
        async def run(given: Any) -> Any:
            return answer(await start(given))

        return run

    if "langchain_core.Runnable" in kinds:
        if "langgraph.CompiledStateGraph" in kinds:  # pydantic cannot describe every state
            names = [name for name in agent.builder.schemas[agent.builder.input_schema] if name != "__root__"]
        else:
            names = list(agent.get_input_jsonschema().get("properties", []))
        chats = "messages" in names and not {*names} & {*TEXT_FIELDS}

        def start(given: Any) -> Any:
            config = {"configurable": {"thread_id": os.urandom(8).hex()}}  # a checkpointer needs one
            return agent.ainvoke({"messages": [{"role": "user", "content": given}]} if chats else given, config)

        return awaiting(start, _langchain_answer), [] if chats else names
    if kinds & {"autogen_agentchat.ChatAgent", "autogen_agentchat.Team"}:
        return awaiting(lambda text: agent.run(task=text), lambda result: result.messages[-1].to_text()), []
    if "agents.AgentBase" in kinds:
        return awaiting(lambda text: sys.modules["agents"].Runner.run(agent, text), lambda it: it.final_output), []
    if "pydantic_ai.AbstractAgent" in kinds:
        return awaiting(agent.run, lambda result: result.output), []
    if "smolagents.MultiStepAgent" in kinds:
        return agent.run, []
    if "crewai.Crew" in kinds:
        return lambda inputs: agent.kickoff(inputs=inputs).raw, sorted(agent.fetch_inputs()) or ["question"]
    if "crewai.Agent" in kinds:
        return lambda text: agent.kickoff(text).raw, []
    if "dspy.Module" in kinds:
        signature = getattr(getattr(agent, "predict", agent), "signature", None)
        names = list(signature.input_fields) if signature else describe(agent.forward)["required"]
        output = list(signature.output_fields)[-1] if signature else "answer"
        return lambda inputs: getattr(result := agent(**inputs), output, result), names
    return None


def _langchain_answer(result: Any) -> Any:
    if isinstance(result, dict):
        key = next((key for key in ("structured_response", "answer", "output", "result") if key in result), None)
        result = result[key] if key else (result.get("messages") or [result])[-1]
    return str(result.text) if hasattr(result, "content_blocks") else result


def class_refusal(given: Any) -> str:
    """What to tell a user who gave a class, since calling one only builds an object. Empty for anything else."""
    built = given.func if isinstance(given, functools.partial) else given
    if not inspect.isclass(built):
        return ""
    return f"{built.__name__} is a class. Give a function, or an object such as `{built.__name__}()` or its method."


def as_function(agent: Any, field: str | None = None) -> Callable[..., Any] | None:
    """A function whose parameters are task fields, and whose result is the answer. None if `agent` is no agent."""
    if not (known := _framework_runner(agent)):
        return agent if callable(agent) else None
    run, names = known

    def function(*values: Any, **fields: Any) -> Any:
        fields = dict(signature.bind(*values, **fields).arguments)
        if names:
            return run({field if field in names else names[0]: fields[field]} if field else fields)
        text = next(iter(fields.values()))
        return run(text if isinstance(text, str) else json.dumps(text, ensure_ascii=False))

    kind, default = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty if field else None
    parameters = [field] if field else [name for name in names if name.isidentifier()] or TEXT_FIELDS
    signature = inspect.Signature([inspect.Parameter(name, kind, default=default) for name in parameters])
    vars(function).update(__signature__=signature, guessed=not field)
    return function


def describe(function: Callable[..., Any]) -> dict[str, Any]:
    named = [
        parameter
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    return {
        "required": [parameter.name for parameter in named if parameter.default is parameter.empty],
        "optional": [parameter.name for parameter in named if parameter.default is not parameter.empty],
        "guessed": getattr(function, "guessed", False),
    }


def call(function: Callable[..., Any], arguments: dict[str, Any]) -> str:
    async def awaited(pending: Awaitable[Any]) -> Any:
        return await pending

    result = function(**arguments)
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise TypeError("The agent yields its answer. Give a function that collects the pieces and returns them.")
    if inspect.isawaitable(result):
        result = asyncio.run(awaited(result))
    is_agent = as_function(result) or inspect.ismethod(getattr(result, "run", None))
    if is_agent and not isinstance(result, str):  # LangChain's `.text` is a string that can be called
        raise TypeError(f"The function returns a {type(result).__name__} without running it. Return its answer.")
    if hasattr(result, "model_dump_json"):
        return result.model_dump_json()
    if isinstance(result, (dict, list)):
        return json.dumps(result, ensure_ascii=False, default=str)
    return "" if result is None else str(result)


def main(action: str, target: str, out: str, arguments: str = "") -> None:
    sys.argv = [target.rsplit(":", 1)[0]]
    function = as_function(agent := load(target))
    if function is None:
        result = json.dumps("names nothing that can be called: give a function or an agent object.")
    elif action == "describe":
        result = json.dumps(f"cannot be run. {refusal}" if (refusal := class_refusal(agent)) else describe(function))
    else:
        with open(arguments, encoding="utf-8") as file:
            result = call(function, json.load(file))
    with open(out, "w", encoding="utf-8", errors="replace") as file:
        file.write(result)


if __name__ == "__main__":
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(os.path.realpath(__file__))]
    main(*sys.argv[1:])
