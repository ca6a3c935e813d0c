"""LangChain and LangGraph."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_rl.episodes.inside.kit import Kit


def adapt(kit: Kit) -> None:
    kit.ask("langchain_core.runnables.config:var_child_runnable_config", _caller)
    for method in ("run", "arun"):
        kit.tool(
            f"langchain_core.tools.base:BaseTool.{method}",
            lambda given: (given["self"].name, given["tool_call_id"]),
            lambda result: getattr(result, "status", None) == "error" and getattr(result, "content", "error"),
            signals=("GraphBubbleUp",),  # interrupts and handoffs
        )
    for method in ("_generate_with_cache", "_agenerate_with_cache"):
        kit.override(f"langchain_core.language_models.chat_models:BaseChatModel.{method}", cache=False)
    kit.switch_off("langchain_core.tracers.context:_tracing_v2_is_enabled", False)
    kit.switch_off("langsmith.utils:tracing_is_enabled", False)
    for client in ("chat_models.azure:AzureChatOpenAI", "embeddings.azure:AzureOpenAIEmbeddings"):
        kit.before(f"langchain_openai.{client}.__init__", lambda _: kit.restore("OPENAI_API_BASE"))  # they refuse ours


def _caller(current_config: Any) -> str | None:
    """The agent's name, else the graph's node. A prebuilt agent's own node says less than the one that holds it."""
    metadata = (current_config.get() or {}).get("metadata") or {}
    nodes = [part.split(":")[0] for part in metadata.get("langgraph_checkpoint_ns", "").split("|") if ":" in part]
    telling = [node for node in nodes if node not in ("model", "agent")]
    return metadata.get("lc_agent_name") or (telling[-1] if telling else metadata.get("langgraph_node"))
