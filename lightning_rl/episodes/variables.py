"""The environment variables that point an unchanged agent at the gateway."""

import json
import os
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

from lightning_rl.episodes.inside.context import EPISODE_VARIABLE, SCRATCH_VARIABLE, Access
from lightning_rl.episodes.inside.outbound import UsersEnvironment
from lightning_rl.errors import InputError
from lightning_rl.records import Episode, Phase
from lightning_rl.system.keys import without_secrets

INSIDE = Path(__file__).parent / "inside"
QUIET = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "LANGCHAIN_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "LOGFIRE_SEND_TO_LOGFIRE": "false",
    "DO_NOT_TRACK": "1",
}
"""Frameworks would otherwise upload thousands of training episodes. Some read these as they are imported."""


def adapters() -> list[tuple[str, str]]:
    """Each installed adapter's library, which is its entry point's name, and its file. The file is not imported."""
    found = []
    for entry in entry_points(group="lightning_rl.adapter"):
        try:
            spec = find_spec(entry.module)
        except ImportError:
            spec = None
        if not (spec and spec.origin):
            raise InputError(f"The adapter {entry.value} is registered but missing. Reinstall or remove its package.")
        found.append((entry.name, spec.origin))
    return sorted(set(found))


def keep_own_environment(scratch: Path, routed: list[str]) -> None:
    """Writes down the user's own providers and keys, which `inside.outbound` needs for calls that are not ours."""
    names = [*QUIET, *episode_environment("", Episode(task_id="", phase=Phase.EVAL), "")]
    own = {name: os.environ.get(name) if name.startswith(("OPENAI_", "ANTHROPIC_")) else None for name in names}
    (scratch / "environment.json").write_text(json.dumps(UsersEnvironment(own=own, routed=routed)))


def shared_environment(gateways: list[str], scratch: Path) -> dict[str, str]:
    """What every episode has, and the fork server too: the user's own, less our secrets and their collector."""
    withheld = ("OTEL_EXPORTER_OTLP_", "OPENAI_PROXY")
    env = {name: value for name, value in without_secrets(os.environ).items() if not name.startswith(withheld)}
    env |= QUIET
    hosts = [urlsplit(url).hostname for url in gateways]
    direct = dict.fromkeys([env.get("no_proxy"), env.get("NO_PROXY"), "localhost", *hosts])
    env["no_proxy"] = env["NO_PROXY"] = "*" if "*" in direct else ",".join(filter(None, direct))
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(INSIDE / "startup"), env.get("PYTHONPATH")]))
    env["LIGHTNING_RL_ADAPTERS"] = "\n".join(map("=".join, adapters()))
    env[SCRATCH_VARIABLE] = str(scratch)
    return env


def episode_environment(gateway: str, episode: Episode, key: str) -> dict[str, str]:
    root = f"{gateway}/e/{episode.id}"
    return {
        "OPENAI_BASE_URL": f"{root}/v1",
        "OPENAI_API_BASE": f"{root}/v1",
        "OPENAI_API_KEY": key,
        "ANTHROPIC_BASE_URL": root,
        "ANTHROPIC_API_KEY": key,
        "AGL_OPENAI_BASE_URL": f"{root}/v1",
        "AGL_EVENT_URL": f"{root}/v1/events",
        "AGL_KEY": key,
        "TRACEPARENT": f"00-{episode.trace_id}-{episode.span_id}-01",
        "OTEL_EXPORTER_OTLP_ENDPOINT": root,
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        "OTEL_EXPORTER_OTLP_HEADERS": f"x-api-key={key}",
        EPISODE_VARIABLE: json.dumps(Access(url=root, key=key)),
    }
