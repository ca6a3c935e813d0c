"""Rewrites what our preludes use and llama.cpp's Jinja lacks. The result renders as the run's template does."""

import ast
import re
from contextlib import suppress

MOST_KEYS = 8
"""Of a message, a call or a tool."""
_FILTERS = {
    r"\[([\w.]+), ([\w.]+)\] \| select \|": r"(([\1] if \1 else []) + ([\2] if \2 else [])) |",
    r"\| reject\('sameas', call\)": "| rejectattr('id', 'eq', call.id)",
}


def for_llama_cpp(template: str) -> str:
    """Two filters are spelt otherwise, and each `dict(other, key=value)` becomes a literal."""
    for ours, theirs in _FILTERS.items():
        template = re.sub(ours, theirs, template)
    for opening in reversed(list(re.finditer(r"(?<![\w.])dict\(", template))):
        before, rest = template[: opening.start()], template[opening.start() :]
        for closing in re.finditer(r"\)", rest.partition("\n")[0]):
            with suppress(SyntaxError):  # that bracket is an inner one
                template = before + _as_literal(rest[: closing.end()]) + rest[closing.end() :]
                break
    return template


def _as_literal(source: str) -> str:
    """It copies the keys by their place. A place that has none takes a changed key, which is set last."""
    call = ast.parse(source, mode="eval").body
    if not (isinstance(call, ast.Call) and len(call.args) == 1 and call.keywords and all(k.arg for k in call.keywords)):
        return source
    other, spare = ast.get_source_segment(source, call.args[0]), call.keywords[0].arg
    keys = [f"(({other}.keys() | list)[{place}] or '{spare}')" for place in range(MOST_KEYS)]
    changed = [f"'{each.arg}': ({ast.get_source_segment(source, each.value)})" for each in call.keywords]
    return "{" + ", ".join([*(f"{key}: {other}[{key}]" for key in keys), *changed]) + "}"
