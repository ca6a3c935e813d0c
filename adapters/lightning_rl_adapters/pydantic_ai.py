"""Pydantic AI."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightning_rl.episodes.inside.kit import Kit


def adapt(kit: Kit) -> None:
    kit.ask(
        "pydantic_ai._run_context:get_current_run_context", lambda get: (run := get()) and run.agent and run.agent.name
    )
    kit.tool(
        "pydantic_ai.tool_manager:ToolManager.execute_tool_call",
        lambda given: (given["validated"].call.tool_name, given["validated"].call.tool_call_id),
        signals=("CallDeferred", "ApprovalRequired"),
    )
