"""Makes a chat template show every conversation that agents send, by putting preludes before it.

A prelude rewrites `messages` in Jinja, so that both engines, the learner and an exported model all see the same. It is
added only where a trial shows that the template refuses or loses something, and that the prelude mends it.
"""

import functools
import json
import re
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lightning_rl.records import Json

_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "Any"}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "look", "description": "zqtoolqz", "parameters": _PARAMETERS}}]
_BARE_TOOLS = [{"type": "function", "function": {"name": "zqbareqz"}}]
_LONG_ID, _SHORT_ID = "call_0123456789abcdef", "a0000000"

_TRIALS = [
    ("first_user", "assistant user", ""),
    ("by_turns", "user user assistant assistant user", ""),
    ("no_system", "system user", ""),
    ("short_call_ids", "user call tool", _LONG_ID),
    ("one_call", "user calls tool tool", _SHORT_ID),
    ("user_after_tool", "user call tool user", _SHORT_ID),
    ("no_system", "system user call tool", _SHORT_ID),
    ("one_system", "system system user assistant system user", ""),
    ("tools", "user call tool", _LONG_ID),
    ("not_empty", "user silence user", ""),
    ("thinking", "user reasoned_call tool", _SHORT_ID),
    ("described_tools", "user", _SHORT_ID),
]
"""A prelude, the turns that it is for, and how their calls' ids begin. Each goes before the earlier ones."""

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
HARMONY_EFFORTS = ("low", "medium", "high")
"""Those that gpt-oss was trained on. Its template takes any word, and vLLM refuses the others."""


def nearest_efforts(known: Sequence[str]) -> dict[str, str]:
    """For each other effort, the known one that is nearest, or the lower of two."""
    return {
        effort: min(known, key=lambda each: abs(EFFORTS.index(each) - place))
        for place, effort in enumerate(EFFORTS)
        if known and effort not in known
    }


def prelude(name: str) -> str:
    return (Path(__file__).parent / "preludes" / f"{name}.jinja").read_text()


@functools.cache
def adapted(template: str) -> str:
    for name, turns, call_id in _TRIALS:
        messages = _conversation(turns.split(), call_id)
        tools = _BARE_TOOLS if name == "described_tools" else _TOOLS if call_id else None
        if not _shows_all(template, messages, tools) and _shows_all(prelude(name) + template, messages, tools):
            template = prelude(name) + template
    return _taking_any_effort(template) if "reasoning_effort" in template else template


def _taking_any_effort(template: str) -> str:
    asked = _conversation(["user"], "")
    taken = [effort for effort in EFFORTS if _shows_all(template, asked, None, reasoning_effort=effort)]
    nearest = nearest_efforts(HARMONY_EFFORTS if "<|channel|>" in template else taken)
    mapping = prelude("known_efforts").replace("NEAREST", json.dumps(nearest))
    return mapping + template if nearest and mapping not in template else template


def _conversation(turns: list[str], call_id: str) -> list[Json]:
    """Each text in it is a word of its own, which can be looked for in the prompt."""
    messages: list[Json] = []
    for place, turn in enumerate(turns):
        if "call" in turn:
            functions = [{"name": "look", "arguments": {"text": f"zq{n}callqz"}} for n in range(1 + (turn == "calls"))]
            calls = [{"id": f"{call_id}{n}", "type": "function", "function": each} for n, each in enumerate(functions)]
            thought = {"reasoning_content": "zqthoughtqz"} if turn == "reasoned_call" else {}
            messages.append({"role": "assistant", "content": "", "tool_calls": calls} | thought)
        elif turn == "silence":
            messages.append({"role": "assistant", "content": ""})
        else:
            answers = {"tool_call_id": f"{call_id}{turns[:place].count('tool')}"} if turn == "tool" else {}
            messages.append({"role": turn, "content": f"zq{place}qz"} | answers)
    return messages


def _shows_all(template: str, messages: list[Json], tools: list[Json] | None, **variables: str) -> bool:
    try:
        prompt = _compiled(template).render(messages=messages, tools=tools, add_generation_prompt=True, **variables)
    except Exception:  # a template is a program, and may raise anything
        return False
    return all(word in prompt for word in re.findall(r"zq\w+qz", json.dumps([messages, tools])))


@functools.lru_cache(4)
def _compiled(template: str) -> jinja2.Template:
    """With what transformers offers a template. That library takes seconds to import, and this runs at every start."""

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = to_json
    jinja.globals |= {"raise_exception": refuse, "strftime_now": datetime.now().strftime}
    jinja.globals |= dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token"), "")
    return jinja.from_string(re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", template))
