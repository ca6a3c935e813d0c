"""Ollama takes no Jinja, so the run's template is rewritten in Go's language, from what it makes of some conversations.

That works where a prompt is the parts of its conversation, with text between them that depends only on their kinds.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from lightning_rl.records import Json

Render = Callable[[list[Json], list[Json] | None], str]
"""From messages and tools to the prompt."""

Between = dict[str, str]
"""Text, by the kinds of the parts before and after it, as in "user assistant"."""

_USUAL = ["user", "user assistant user assistant user", "opening user", "opening user assistant user assistant user"]
_RARE = ["opening", "opening assistant user", "assistant user", "user system assistant system user", "user system"]
_WITH_CALLS = [
    "user call tool",
    "opening user call tool call tool assistant user call tool",
    "user calls tool tool",
    "user remark tool remark tool",
]
_RARE_WITH_CALLS = ["user call tool user", "user call tool system call tool"]
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
_FUNCTIONS: list[Json] = [{"name": f"zq{name}", "description": "Any", "parameters": _PARAMETERS} for name in "abc"]
_REFUSAL = '{{ template "for messages in this order" . }}'
"""Go cannot raise, but it fails with the name of a template that is not defined."""


class OllamaTemplate(NamedTuple):
    """Without tools in it, Ollama refuses a request that has some."""

    text: str
    has_tools: bool


class _Irregular(Exception):
    """The template does something that text between parts cannot."""


def _conversation(turns: str) -> tuple[list[Json], list[tuple[str, str]]]:
    """Its messages, and each part's kind with a text that can be found in the prompt."""
    messages, parts, waiting = list[Json](), list[tuple[str, str]](), list[str]()

    def part(kind: str) -> str:
        parts.append((kind, f"zq{len(parts)}qz"))
        return parts[-1][1]

    for turn in turns.split():
        if turn in ("call", "calls", "remark"):
            message: Json = {"role": "assistant", "content": part("assistant") if turn == "remark" else ""}
            for _ in range(1 + (turn == "calls")):
                function = {"name": part("name"), "arguments": {"text": f"zq{len(parts)}qz", "count": 1}}
                parts.append(("arguments", json.dumps(function["arguments"])))
                waiting.append(f"call{len(parts):05}")
                message.setdefault("tool_calls", []).append(
                    {"id": waiting[-1], "type": "function", "function": function}
                )
        else:
            message = {"role": "system" if turn == "opening" else turn, "content": part(turn)}
            message |= {"tool_call_id": waiting.pop(0)} if turn == "tool" else {}
        messages.append(message)
    return messages, parts


def _between(render: Render, conversations: list[str], tools: list[Json] | None) -> Between:
    found: Between = {}
    for turns in conversations:
        messages, parts = _conversation(turns)
        try:
            prompt = render(messages, tools)
        except Exception:  # a template is a program, and may raise anything
            raise _Irregular from None
        if not (gaps := re.fullmatch("(.*)".join(["", *(re.escape(text) for _, text in parts), ""]), prompt, re.S)):
            raise _Irregular
        for pair, gap in zip(pairwise(["start", *(kind for kind, _ in parts), "end"]), gaps.groups(), strict=True):
            if re.search(r"zq\d+qz|call\d{5}", gap) or found.setdefault(" ".join(pair), gap) != gap:
                raise _Irregular
    return found


def _with_regular(render: Render, conversations: list[str], rare: list[str], tools: list[Json] | None) -> list[str]:
    """Those, and each rare one that fits in. Ollama refuses a conversation like one that does not."""
    for turns in rare:
        with suppress(_Irregular):
            _between(render, [*conversations, turns], tools)
            conversations = [*conversations, turns]
    return conversations


def _literal(text: str) -> str:
    return "{{- " + json.dumps(text, ensure_ascii=False) + " }}"


def _listing(text: str) -> str:
    """Go for a text that may list the three functions, each as JSON on one line."""
    if _FUNCTIONS[0]["name"] not in text:
        return _literal(text)
    first, second, third = (re.escape(json.dumps(function)) for function in _FUNCTIONS)
    if not (found := re.fullmatch(rf"(.*){first}(.*){second}\2{third}(.*)", text, re.S)):
        raise _Irregular
    before, separator, after = map(_literal, found.groups())
    each = "{{ if $place }}" + separator + '{{ end }}{{ template "function" $tool.Function }}'
    return before + "{{ range $place, $tool := $.Tools }}" + each + "{{ end }}" + after


def _with_tools(render: Render, conversations: list[str], plain: Between) -> tuple[Between, Between]:
    """The text around calls and their results too, and Go for each text that tools change."""
    tools = [{"type": "function", "function": each} for each in _FUNCTIONS]
    found = _between(render, _with_regular(render, conversations + _WITH_CALLS, _RARE_WITH_CALLS, tools), tools)
    if not (changed := {pair: _listing(text) for pair, text in found.items() if plain.get(pair, text) != text}):
        raise _Irregular
    return found | plain, changed


def _branches(cases: dict[str, str], otherwise: str) -> str:
    """Go that runs the first case whose condition holds."""
    tried = "".join("if " + condition + " }}" + go + "\n    {{- else " for condition, go in cases.items())
    return "\n    {{- " + tried + "}}" + otherwise + "{{ end }}" if cases else otherwise


def ollama_template(render: Render, has_tagged_calls: bool) -> OllamaTemplate | None:
    """None if it cannot be rewritten. `has_tagged_calls` says that the model writes JSON inside <tool_call>."""
    conversations = _with_regular(render, _USUAL, _RARE, None)
    try:
        between, changed = _between(render, conversations, None), Between()
    except _Irregular:
        return None
    with suppress(_Irregular):
        if has_tagged_calls:
            between, changed = _with_tools(render, conversations, between)
    between["assistant end"] = ""  # the model goes on from there
    usual = {f'eq . "{pair}"': _literal(text) for pair, text in between.items()}
    with_tools = {f'and $.Tools (eq $pair "{pair}")': go for pair, go in changed.items()}
    pieces = {
        "BETWEEN": _branches(usual, _REFUSAL),
        "WITH_TOOLS": _branches(with_tools, '{{ template "between" $pair }}'),
    }
    frame = Path(__file__).with_name("ollama.gotmpl").read_text().strip()
    return OllamaTemplate(re.sub("@([A-Z_]+)@", lambda found: pieces[found[1]], frame), bool(changed))


def modelfile(weights: str, template: str, context: int, stops: list[str]) -> str:
    """Ollama's own sampling would penalise repetition, which changes even greedy replies."""
    parameters = ["repeat_penalty 1", "top_k 0", "top_p 1", f"num_ctx {context}", *(f'stop "{each}"' for each in stops)]
    lines = [f"FROM ./{weights}", *(f"PARAMETER {each}" for each in parameters), f'TEMPLATE """{template}"""']
    return "\n".join(lines) + "\n"
