"""Recognises the calls of coding agents: their session, who is calling, and whether it is the work or a side call."""

from collections.abc import Mapping
from contextlib import suppress

from lightning_rl.records import Json
from lightning_rl.system.wire import INSTRUCTING_ROLES
from lightning_rl.text import message_text, parse_json

SESSION_HEADERS = {
    "x-codex-turn-metadata": ("session-id",),
    "x-claude-code-session-id": ("x-claude-code-session-id",),
    "x-opencode-session-id": ("x-parent-session-id", "x-opencode-session-id"),  # a subagent has a session of its own
}
"""By the header that shows which agent it is. Other clients use such names for sessions of many conversations."""
_CLAUDE_CLASSES = {"subagent": "subagent", "compaction": "summary", "auxiliary": "auxiliary"}
_SIDE_JOBS = ("title", "summary", "auxiliary")
_MINI_PROMPT = "You are a helpful assistant that can interact with a computer"


def caller(headers: Mapping[str, str], chat: Json) -> tuple[str | None, bool]:
    """A name such as `codex` or `opencode-title`, and whether the call is a side call."""
    prompt = message_text(chat["messages"][0]) if chat["messages"][0]["role"] in INSTRUCTING_ROLES else ""
    if "x-codex-turn-metadata" in headers:
        program, job = "codex", _codex_job(headers)
    elif "x-claude-code-session-id" in headers:
        stated = _CLAUDE_CLASSES.get(headers.get("x-claude-code-request-class", ""))
        program, job = "claude-code", stated or ("subagent" if "x-claude-code-agent-id" in headers else None)
    elif "x-opencode-session-id" in headers:
        aside = None if chat.get("tools") else "title" if "title generator" in prompt[:200] else "summary"
        program, job = "opencode", aside or ("subagent" if "x-parent-session-id" in headers else None)
    else:
        return "mini-swe-agent" if prompt.startswith(_MINI_PROMPT) else None, False
    return f"{program}-{job}" if job else program, job in _SIDE_JOBS


def _codex_job(headers: Mapping[str, str]) -> str | None:
    kind = "turn"
    with suppress(ValueError, AttributeError):
        kind = parse_json(headers["x-codex-turn-metadata"]).get("request_kind", kind)
    if kind != "turn":
        return "summary" if kind == "compaction" else "auxiliary"
    return "subagent" if "x-openai-subagent" in headers else None
