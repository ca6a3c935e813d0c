"""The environment variables that point an unchanged agent at the gateway."""

import os
from urllib.parse import urlsplit

from lightning_rl.config import KEY_VARIABLE
from lightning_rl.records import Episode

_QUIET = {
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
    "DO_NOT_TRACK": "1",
}
"""Frameworks would otherwise upload thousands of training episodes. Some read these as they are imported."""


def shared_environment(gateway: str) -> dict[str, str]:
    """What every episode has, and the fork server too: the user's own, less our secrets and their collector."""
    withheld = (KEY_VARIABLE, "OTEL_EXPORTER_OTLP_", "OPENAI_PROXY")
    env = {name: value for name, value in os.environ.items() if not name.startswith(withheld)} | _QUIET
    direct = [env.get("no_proxy") or env.get("NO_PROXY"), "localhost", urlsplit(gateway).hostname]
    env["no_proxy"] = env["NO_PROXY"] = "*" if direct[0] == "*" else ",".join(filter(None, direct))
    return env


def episode_environment(gateway: str, episode: Episode, key: str) -> dict[str, str]:
    root = f"{gateway}/e/{episode.id}"
    return {
        "OPENAI_BASE_URL": f"{root}/v1",
        "OPENAI_API_BASE": f"{root}/v1",
        "OPENAI_API_KEY": key,
        "ANTHROPIC_BASE_URL": root,
        "ANTHROPIC_API_KEY": key,
        "TRACEPARENT": f"00-{episode.trace_id}-{episode.span_id}-01",
        "OTEL_EXPORTER_OTLP_ENDPOINT": root,
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        "OTEL_EXPORTER_OTLP_HEADERS": f"x-api-key={key}",
    }
