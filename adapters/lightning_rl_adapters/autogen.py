"""AutoGen."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightning_rl.episodes.inside.kit import Kit


def adapt(kit: Kit) -> None:
    agents, teams = "autogen_agentchat.agents", "autogen_agentchat.teams._group_chat"
    for method in (
        *(f"{kind}.on_messages_stream" for kind in ("AssistantAgent", "CodeExecutorAgent", "SocietyOfMindAgent")),
        *("BaseChatAgent.run", "BaseChatAgent.run_stream"),
    ):
        kit.agent(f"{agents}:{method}", lambda given: given["self"].name)
    kit.agent(f"{teams}._chat_agent_container:ChatAgentContainer.handle_request", lambda it: it["self"]._agent.name)
    kit.agent(f"{teams}._selector_group_chat:SelectorGroupChatManager._select_speaker", lambda _: "selector")
    orchestrator = f"{teams}._magentic_one._magentic_one_orchestrator:MagenticOneOrchestrator"
    for method in ("handle_start", "handle_agent_response"):
        kit.agent(f"{orchestrator}.{method}", lambda _: "orchestrator")
    kit.tool(
        f"{agents}:AssistantAgent._execute_tool_call",
        lambda given: (given["tool_call"].name, given["tool_call"].id),
        lambda result: result[1].is_error and (result[1].content or "error"),
    )
    kit.tool("autogen_core.tools:BaseTool.run_json", lambda given: (given["self"].name, given["call_id"]))
    kit.switch_off("autogen_ext.models.cache:ChatCompletionCache._check_cache", (None, "never-read"))
