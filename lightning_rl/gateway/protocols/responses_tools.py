"""The Responses API's kinds of tool as plain functions, and the policy's calls of them in their own form again."""

import json
from dataclasses import dataclass

from lightning_rl.gateway.errors import ApiError
from lightning_rl.gateway.protocols import Block, picked, unservable
from lightning_rl.gateway.requests import object_text
from lightning_rl.records import Json
from lightning_rl.text import as_text, parse_json

_HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp", "tool_search")
_SEARCH = "tool_search"


@dataclass(frozen=True)
class _Origin:
    """What a function was, as the agent declared it."""

    kind: str
    name: str
    namespace: str | None


def flat_name(named: Json, namespace: str | None = None) -> str:
    namespace = namespace or named.get("namespace")
    return f"{namespace}__{named['name']}" if namespace else named["name"]


def as_function_call(item: Json) -> Json:
    """The name and the arguments of an item that calls a tool."""
    if item["type"] == "tool_search_call":
        return {"name": _SEARCH, "arguments": as_text(item["arguments"])}
    if item["type"] not in ("function_call", "custom_tool_call"):  # such as a click, which only a provider asks for
        details = {name: value for name, value in item.items() if name not in ("type", "id", "call_id", "status")}
        return {"name": item["type"].removesuffix("_call"), "arguments": as_text(details)}
    if item["type"] == "custom_tool_call":
        return {"name": flat_name(item), "arguments": json.dumps({"input": item["input"]}, ensure_ascii=False)}
    return picked(item, "arguments") | {"name": flat_name(item)}


class Tools:
    """Those of one request."""

    def __init__(self) -> None:
        self.functions: dict[str, Json] = {}
        self.left_out: list[str] = []
        self.unserved: list[ApiError] = []
        self._origins: dict[str, _Origin] = {}

    def add(self, tools: list[Json], namespace: str | None = None) -> list[str]:
        """Returns the names that the policy knows them by."""
        return [name for tool in tools for name in self._add(tool, namespace)]

    def _add(self, tool: Json, namespace: str | None) -> list[str]:
        match kind := tool["type"]:
            case "namespace":
                return self.add(tool["tools"], tool["name"])
            case "function":
                function = picked(tool, "name", "description", "parameters", "strict")
            case "custom":
                function = _taking_text(tool)
            case "tool_search" if tool.get("execution") == "client":
                function = {"name": _SEARCH} | picked(tool, "description", "parameters")
            case _ if kind.startswith(_HOSTED):
                self.left_out.append(kind[:100])
                return []
            case _:
                self.unserved.append(unservable(f"A tool of type {kind!r:.100}"))
                return []
        name = flat_name(function, namespace)
        self._origins[name] = _Origin(kind, function["name"], namespace)
        self.functions[name] = {"type": "function", "function": function | {"name": name}}
        return [name]

    def item(self, block: Block) -> Json:
        """A call of the policy's, as an item without its id and status."""
        origin = self._origins.get(block.name, _Origin("function", block.name, None))
        if origin.kind == "tool_search":
            arguments = parse_json(object_text(block.text))
            return {"type": "tool_search_call", "call_id": block.call_id, "execution": "client", "arguments": arguments}
        named = {"call_id": block.call_id, "name": origin.name} | picked(vars(origin), "namespace")
        if origin.kind == "custom":
            text = parse_json(object_text(block.text)).get("input", block.text)
            return {"type": "custom_tool_call", **named, "input": as_text(text)}
        return {"type": "function_call", **named, "arguments": block.text}


def _taking_text(tool: Json) -> Json:
    """A custom tool's grammar is shown to the policy, and not enforced."""
    form = tool.get("format") or {}
    grammar = f" It follows this {form['syntax']} grammar:\n{form['definition']}" if form.get("definition") else ""
    text = {"type": "string", "description": f"The tool's whole input, as plain text.{grammar}"}
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return picked(tool, "name", "description") | {"parameters": parameters}
