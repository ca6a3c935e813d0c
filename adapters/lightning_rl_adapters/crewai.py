"""CrewAI."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_rl.episodes.inside.kit import Kit


def adapt(kit: Kit) -> None:
    for method in ("execute_task", "aexecute_task", "kickoff", "kickoff_async"):
        kit.agent(f"crewai.agent.core:Agent.{method}", _role)
    kit.tool(
        "crewai.agents.agent_executor:AgentExecutor._execute_single_native_tool_call",
        _native_call,
        lambda result: result.get("tool_failure") and result["result"],
    )
    for method in ("invoke", "ainvoke"):  # tools that the model calls in text
        kit.tool(f"crewai.tools.structured_tool:CrewStructuredTool.{method}", lambda given: (given["self"].name, None))
    kit.switch_off("crewai.events.listeners.tracing.utils:should_enable_tracing", False)
    kit.switch_off("crewai.telemetry.telemetry:Telemetry._is_telemetry_disabled", True)


def _role(given: dict[str, Any]) -> str:
    """As it was written: with its {placeholders} filled in, the role would differ from task to task."""
    return given["self"]._original_role or given["self"].role


def _native_call(given: dict[str, Any]) -> tuple[str, str | None]:
    read = sys.modules["crewai.utilities.agent_utils"].extract_tool_call_info
    call_id, name, _ = read(given["tool_call"]) or (None, "unknown", None)
    return name, call_id
