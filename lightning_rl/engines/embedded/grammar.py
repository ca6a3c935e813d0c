"""Constrains a reply to a JSON schema, a regular expression or well-formed tool calls, with llguidance."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import llguidance
import llguidance.hf
import numpy as np
import torch

from lightning_rl.engines.embedded.tool_calls import CALL_CLOSE, CALL_OPEN
from lightning_rl.records import Json

# The layout of json.dumps. Free whitespace lets a weak model fill its reply with blanks.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "lenient": True}


class Constraint:
    """One sequence's place in a grammar."""

    def __init__(self, tokenizer: llguidance.LLTokenizer, grammar: str) -> None:
        self._size = tokenizer.vocab_size
        self._matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0)
        if self._matcher.is_error():
            raise ValueError(f"The schema cannot be enforced: {self._matcher.get_error()[:500]}")

    def forbidden(self) -> torch.Tensor:
        allowed = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
        return torch.from_numpy(allowed[: self._size] == 0)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)


@dataclass
class Grammars:
    """Writes the grammar that a request asks for, over one model's vocabulary."""

    tokenizer: Any
    vocabulary_size: int
    end_tokens: list[int]
    tagged_calls: bool  # whether the model writes its calls between <tool_call> tags
    reasoning_tokens: list[int]  # those that mark its reasoning, which llguidance does not count as text

    @cached_property
    def _indexed_tokenizer(self) -> llguidance.LLTokenizer:
        return llguidance.hf.from_tokenizer(self.tokenizer, self.vocabulary_size, self.end_tokens)

    def constraint(self, body: Json) -> Constraint | None:
        """What the request demands of its reply, if anything. Raises ValueError if that cannot be enforced."""
        answer, choice = _answer_rule(body), body.get("tool_choice") or "auto"
        tools = [tool["function"] for tool in body.get("tools") or []] if choice != "none" else []
        if isinstance(choice, dict):
            tools = [tool for tool in tools if tool["name"] == choice["function"]["name"]]
        forced = choice not in ("auto", "none")
        if forced and not tools:
            raise ValueError("`tool_choice` names a tool that is not in `tools`.")
        if not (answer or forced or (self.tagged_calls and any(tool.get("strict") for tool in tools))):
            return None
        if forced and not self.tagged_calls:
            raise ValueError("The embedded engine can force tool calls only in the <tool_call> format. Use vLLM.")

        rules = [f"answer: {answer}"] if answer else []
        if tools and self.tagged_calls:
            opening, closing = self._tag(CALL_OPEN), self._tag(CALL_CLOSE)
            single = isinstance(choice, dict) or body.get("parallel_tool_calls") is False
            rules += [
                f'calls: "\\n" call "\\n" {closing}' + ("" if single else f' ("\\n" {opening} calls)?'),
                "call: " + " | ".join(map(_call_rule, tools)),
            ]
            if forced or answer:
                start = f"{opening} calls" + ("" if forced else " | answer")
            else:
                start = "TEXT | lead calls"
                if self.reasoning_tokens:
                    start = f"(TEXT <[{','.join(map(str, self.reasoning_tokens))}]>)* ({start})"
                lazy = "[lazy]" if opening.startswith('"') else ""
                rules += [f"lead{lazy}: TEXT {opening}", r"TEXT: /(.|\n)*/"]
        else:
            start = "answer"
        return Constraint(self._indexed_tokenizer, "\n".join([f"start: {start}", *rules]))

    def _tag(self, text: str) -> str:
        token = self.tokenizer.get_added_vocab().get(text)
        return json.dumps(text) if token is None else f"<[{token}]>"


def _json_rule(schema: Json) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT})


def _call_rule(tool: Json) -> str:
    head = '{"name": ' + json.dumps(tool["name"]) + ', "arguments": '
    schema = tool.get("parameters") or {"properties": {}}
    return f'{json.dumps(head)} {_json_rule({"type": "object", "additionalProperties": False} | schema)} "}}"'


def _answer_rule(body: Json) -> str | None:
    form, structured = body.get("response_format") or {}, body.get("structured_outputs") or {}
    if form.get("type") == "json_schema":
        return _json_rule(form["json_schema"].get("schema") or {})
    if form.get("type") == "json_object":
        return _json_rule({"type": "object"})
    match structured:
        case {"json": dict(schema)}:
            return _json_rule(schema)
        case {"choice": list(options)}:
            return " | ".join(json.dumps(option, ensure_ascii=False) for option in options)
        case {"regex": str(pattern)}:
            return "/" + pattern.replace("\\/", "/").replace("/", "\\/").replace("\n", "\\n") + "/"
    if structured:
        raise ValueError("`structured_outputs` must hold `json`, `choice` or `regex`.")
    return None
