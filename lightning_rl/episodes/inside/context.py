"""Which episode, agent and tool call the running code belongs to, and the way to the gateway."""

from __future__ import annotations

import concurrent.futures.thread
import contextlib
import functools
import json
import os
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any, TypedDict

EPISODE_VARIABLE = "LIGHTNING_RL_EPISODE"
"""An `Access` in JSON. Unlike the SDKs' variables, nobody else sets it."""
SCRATCH_VARIABLE = "LIGHTNING_RL_SCRATCH"
"""The run's private folder, which holds `environment.json` and `notices`."""


class Access(TypedDict):
    """Where an episode's calls go, and the key that they need."""

    url: str
    key: str


class Block:
    """A `with lightning_rl.episode()` block: the headers that its calls get, and the spans to send at its end."""

    def __init__(self, headers: dict[str, str]) -> None:
        self.headers, self.open = headers, True
        self.spans: list[dict[str, Any]] = []


BLOCK: ContextVar[Block | None] = ContextVar("block", default=None)
TOOL: ContextVar[dict[str, Any] | None] = ContextVar("tool", default=None)
AGENT: ContextVar[tuple[Any, Any]] = ContextVar("agent", default=(None, None))
"""The name that an adapter set, and what `tracked_agent` gave at that moment."""
agent_trackers: list[Callable[[], Any]] = []


def runners_episode() -> Access | None:
    """None unless `train` or `eval` started this process."""
    return json.loads(os.environ.get(EPISODE_VARIABLE) or "null")


def open_block() -> Block | None:
    block = BLOCK.get()
    return block if block and block.open else None


def tracked_agent() -> Any:
    """The current agent according to the frameworks that keep track of it themselves."""
    return next(filter(None, (ask() for ask in agent_trackers)), None)


def agent_name() -> str:
    """The innermost agent's name, on one line. Empty if there is none."""
    (name, tracked_then), tracked_now = AGENT.get(), tracked_agent()
    entered_since = tracked_now if tracked_now != tracked_then else None
    words = str(entered_since or name or tracked_now or "").split()
    return "".join(filter(str.isprintable, " ".join(words)))


@functools.cache
def notice(text: str) -> None:
    """Tells the user, once. The stderr of an episode that succeeds is never shown, so the runner reads a file."""
    try:
        with open(os.path.join(os.environ[SCRATCH_VARIABLE], "notices"), "a", encoding="utf-8") as file:
            file.write(" ".join(text.split()) + "\n")
    except (KeyError, OSError):
        print(f"lightning-rl: {text}", file=sys.stderr)


def post(url: str, key: str, body: Any) -> None:
    """Raises OSError."""
    import urllib.request

    headers = {"Content-Type": "application/json", "x-api-key": key}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60).close()


def send_spans(url: str, key: str, spans: list[dict[str, Any]]) -> None:
    """`url` is an episode's. The gateway puts spans that arrive there into its trace."""
    try:
        post(f"{url}/v1/traces", key, {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]})
    except Exception as error:
        notice(f"The span of a tool call could not be sent: {error}")


def _carried(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, seeing our variables as they are now and all others as it would have."""
    values: list[tuple[ContextVar[Any], Any]] = [(BLOCK, BLOCK.get()), (TOOL, TOOL.get()), (AGENT, AGENT.get())]

    def carried(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for variable, value in values:
                stack.callback(variable.reset, variable.set(value))
            return function(*args, **kwargs)

    return carried


@functools.cache
def follow_threads() -> None:
    """Threads and pools do not inherit context variables, so work that is handed to them would lose its names."""
    pool: Any = concurrent.futures.thread.ThreadPoolExecutor
    thread: Any = threading.Thread
    submit, start = pool.submit, thread.start

    def submit_carried(self: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return submit(self, _carried(function), *args, **kwargs)

    def start_carried(self: Any) -> None:
        if {BLOCK, TOOL, AGENT} & set(copy_context()):
            self.run = _carried(self.run)
        start(self)

    pool.submit, thread.start = submit_carried, start_carried
