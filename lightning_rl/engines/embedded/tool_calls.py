"""Reads each family's way to write a tool call, under the name that vLLM has for it.

An argument may hold any text, the format's own tags included. So a value ends where JSON or Python says that it does,
and in the formats without quoting, only at a closing tag that the next tag of the call follows.
"""

import ast
import contextlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning_rl.records import Json
from lightning_rl.text import parse_json

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"

_Read = Callable[[str, list[Json]], tuple[list[Json], str]]
"""From the text after an opening, and the request's tools, to its calls and the text after them. Raises ValueError."""


@dataclass(frozen=True)
class CallFormat:
    """How one family writes its calls."""

    opening: str
    """Empty if a reply is all calls or all text."""
    read: _Read

    def parse(self, text: str, tools: list[Json]) -> tuple[str, list[Json]]:
        """The text before the calls, and each one's `name` and `arguments`. If any is malformed, all of it is text."""
        separator = self.opening or ";"
        lead, opened, rest = text.partition(separator) if self.opening else ("", separator, text)
        calls: list[Json] = []
        try:
            while opened:
                found, rest = self.read(rest, tools)
                calls += found
                _, opened, rest = rest.partition(separator)
            # Whatever was read must survive being sent as JSON.
            return lead, parse_json(json.dumps(calls))
        except (ValueError, SyntaxError, TypeError, RecursionError):
            return text, []


def _json(text: str) -> tuple[Any, str]:
    value, end = json.JSONDecoder(strict=False).raw_decode(text := text.lstrip())
    return value, text[end:]


def _matched(pattern: str, text: str) -> tuple[tuple[str, ...], str]:
    if not (found := re.match(pattern, text, re.S)):
        raise ValueError("This is no tool call.")
    return found.groups(), text[found.end() :]


def _named(call: Any) -> Json:
    if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
        raise ValueError("This is no tool call.")
    return {"name": call["name"], "arguments": call.get("arguments", call.get("parameters", {}))}


def _hermes(text: str, tools: list[Json]) -> tuple[list[Json], str]:
    call, rest = _json(text)
    return [_named(call)], _matched(rf"\s*(?:{CALL_CLOSE}|(?={CALL_OPEN})|\Z)", rest)[1]


def _llama(text: str, tools: list[Json]) -> tuple[list[Json], str]:
    call, rest = _json(text)
    if not (isinstance(call, dict) and call.keys() & {"arguments", "parameters"}):
        raise ValueError("This is an answer in JSON.")
    return [_named(call)], rest


def _mistral(text: str, tools: list[Json]) -> tuple[list[Json], str]:
    if text.lstrip().startswith("["):  # its older models write one list
        calls, rest = _json(text)
        return list(map(_named, calls)), rest
    (name,), rest = _matched(r"\s*([\w.-]+)(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?", text)
    arguments, rest = _json(rest)
    return [{"name": name, "arguments": arguments}], rest


def _deepseek(text: str, tools: list[Json]) -> tuple[list[Json], str]:
    head = r"\s*<.tool.call.begin.>(?:function<.tool.sep.>([\w.-]+)\s*```json|([\w.-]+)<.tool.sep.>)"
    calls: list[Json] = []
    while not calls or re.match(head, text):
        names, text = _matched(head, text)
        arguments, text = _json(text)
        _, text = _matched(r"\s*(?:```)?\s*<.tool.call.end.>", text)
        calls.append({"name": names[0] or names[1], "arguments": arguments})
    return calls, text


def _harmony(text: str, tools: list[Json]) -> tuple[list[Json], str]:
    (name,), rest = _matched(r"(?:(?!<\|message\|>).)*? to=functions\.([\w.-]+).*?<\|message\|>", text)
    arguments, rest = _json(rest)
    return [{"name": name, "arguments": arguments}], rest


def _gemma(text: str, tools: list[Json]) -> tuple[list[Json], str]:
    (name,), rest = _matched(r"\s*call:([\w.-]+)(?=\{)", text)
    arguments, rest = _gemma_value(rest)
    return [{"name": name, "arguments": arguments}], _matched(r"\s*(?:<tool_call\|>|\Z)", rest)[1]


def _gemma_value(text: str) -> tuple[Any, str]:
    """Like JSON, but keys are bare, and a string stands unescaped between two tokens of its own."""
    text = text.lstrip()
    if text.startswith('<|"|>'):
        (string,), rest = _matched(r'<\|"\|>(.*?)<\|"\|>', text)
        return string, rest
    if not text.startswith(("{", "[")):
        return (None, text[4:]) if text.startswith("None") else _json(text)  # its first templates print Python's
    closing, rest = "}" if text[0] == "{" else "]", text[1:].lstrip()
    keys, values = [], []
    while not rest.startswith(closing):
        if closing == "}":
            (key,), rest = _matched(r'(?:<\|"\|>)?([^:{}<]+?)(?:<\|"\|>)?\s*:', rest)
            keys.append(key)
        value, rest = _gemma_value(rest)
        values.append(value)
        _, rest = _matched(rf"\s*(?:,\s*|(?=\{closing}))", rest)
    return dict(zip(keys, values, strict=True)) if closing == "}" else values, rest[1:]


def _unquoted(head: str, argument: str, tail: str) -> _Read:
    """A format whose values are bare text, of the type that the tool's schema gives them."""

    def read(text: str, tools: list[Json]) -> tuple[list[Json], str]:
        (name,), text = _matched(head, text)
        schema = next((each["function"].get("parameters") for each in tools if each["function"]["name"] == name), None)
        properties, arguments = (schema or {}).get("properties") or {}, {}
        while not re.match(tail, text):
            (key, value), text = _matched(argument, text)
            arguments[key] = _typed(value, properties.get(key))
        return [{"name": name, "arguments": arguments}], _matched(tail, text)[1]

    return read


def _typed(value: str, schema: Any) -> Any:
    choices = [schema, *schema.get("anyOf", []), *schema.get("oneOf", [])] if isinstance(schema, dict) else []
    kinds = json.dumps([choice.get("type") for choice in choices if isinstance(choice, dict) and choice.get("type")])
    if kinds == "[]" or ('"string"' in kinds and not ('"null"' in kinds and value in ("null", "None"))):
        return value
    for read in (json.loads, ast.literal_eval):  # templates print True and None as Python does
        with contextlib.suppress(ValueError, SyntaxError):
            return read(value)
    return value


def _pythonic(closing: str) -> _Read:
    """Calls in Python's syntax, in a list or one to a line."""

    def read(text: str, tools: list[Json]) -> tuple[list[Json], str]:
        for end in re.finditer(rf"{re.escape(closing)}|\Z", text):
            with contextlib.suppress(SyntaxError):  # that tag is inside a string
                lines = [getattr(line, "value", None) for line in ast.parse(text[: end.start()].strip()).body]
                nodes = [node for line in lines for node in (line.elts if isinstance(line, ast.List) else [line])]
                if nodes:
                    return list(map(_python_call, nodes)), text[end.end() :]
        raise ValueError("This is no tool call.")

    return read


class _JsonNames(ast.NodeTransformer):
    """Lets true, false and null stand in Python's literals."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(json.loads(node.id))


def _python_call(node: Any) -> Json:
    if not isinstance(node, ast.Call) or node.args:
        raise ValueError("This is no tool call.")
    arguments = {each.arg: ast.literal_eval(_JsonNames().visit(each.value)) for each in node.keywords}
    return {"name": ast.unparse(node.func), "arguments": arguments}


FORMATS = {
    "hermes": CallFormat(CALL_OPEN, _hermes),
    "llama3_json": CallFormat("", _llama),
    "mistral": CallFormat("[TOOL_CALLS]", _mistral),
    "deepseek_v3": CallFormat("<\uff5ctool\u2581calls\u2581begin\uff5c>", _deepseek),
    "openai": CallFormat("<|start|>", _harmony),
    "gemma4": CallFormat("<|tool_call>", _gemma),
    "lfm2": CallFormat("<|tool_call_start|>", _pythonic("<|tool_call_end|>")),
    "olmo3": CallFormat("<function_calls>", _pythonic("</function_calls>")),
    "qwen3_xml": CallFormat(
        CALL_OPEN,
        _unquoted(
            r"\s*<function=([^>\n]+)>",
            r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))",
            rf"\s*</function>\s*(?:{CALL_CLOSE}|\Z)",
        ),
    ),
    "glm45": CallFormat(
        CALL_OPEN,
        _unquoted(
            r"\s*([\w.-]+)",
            rf"\s*<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*(?:<arg_key>|{CALL_CLOSE}))",
            rf"\s*{CALL_CLOSE}",
        ),
    ),
}
