"""smolagents. It has no cache and uploads nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightning_rl.episodes.inside.kit import Kit


def adapt(kit: Kit) -> None:
    kit.agent("smolagents.agents:MultiStepAgent._run_stream", lambda it: it["self"].name or it["self"].agent_name)
    kit.tool("smolagents.agents:ToolCallingAgent.execute_tool_call", lambda given: (given["tool_name"], None))
    kit.tool("smolagents.tools:Tool.__call__", lambda given: (given["self"].name, None))
