"""The OpenAI Agents SDK."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightning_rl.episodes.inside.kit import Kit


def adapt(kit: Kit) -> None:
    if not hasattr(sys.modules["agents"], "RunContextWrapper"):  # many projects have their own package of this name
        return
    for function in ("run_single_turn", "run_single_turn_streamed"):
        kit.agent(f"agents.run_internal.run_loop:{function}", lambda given: given["bindings"].public_agent.name)
    kit.tool(
        "agents.tool:_invoke_function_tool_with_metadata",
        lambda given: (given["function_tool"].name, given["context"].tool_call_id),
    )
    # The SDK turns a tool's exception into an ordinary result.
    kit.before("agents.tool:maybe_invoke_function_tool_failure_error_function", lambda given: kit.fail(given["error"]))
    for method in ("export", "_export_with_deadline"):
        kit.switch_off(f"agents.tracing.processors:BackendSpanExporter.{method}")
