"""The spans of an episode and of its calls, with the GenAI semantic conventions' attributes."""

import os

import orjson

from lightning_rl.records import Call, Episode, Json, Span
from lightning_rl.text import message_text

CONTENT_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_SAMPLING_FIELDS = ("temperature", "top_p", "max_tokens", "seed")


def is_client(span: Span) -> bool:
    """Whether it is a call to a model, as against work inside the agent."""
    return span.attributes.get("gen_ai.operation.name") in ("chat", "embeddings")


def episode_span(episode: Episode) -> Span:
    attributes = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.provider.name": "lightning_rl",
        "gen_ai.conversation.id": episode.id,
        "lightning_rl.task_id": episode.task_id,
        "lightning_rl.phase": episode.phase.value,
        "lightning_rl.status": episode.status.value,
        "lightning_rl.policy_version": episode.policy_version,
        "lightning_rl.reward": episode.reward,
        "error.type": episode.fault and episode.fault.value,
    }
    return Span(
        trace_id=episode.trace_id,
        span_id=episode.span_id,
        parent_id=None,
        name="invoke_agent",  # without an agent's name, since an episode may be a team's
        started=episode.started,
        ended=episode.ended or episode.started,
        attributes=_present(attributes),
        error=episode.fault and episode.fault.value,
    )


def call_span(call: Call, episode: Episode) -> Span:
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "lightning_rl",
        "gen_ai.conversation.id": episode.id,
        "gen_ai.agent.name": call.agent,
        "gen_ai.request.model": call.model,
        **{f"gen_ai.request.{name}": call.sampling.get(name) for name in _SAMPLING_FIELDS},
        "gen_ai.response.id": call.response_id,
        "gen_ai.response.finish_reasons": call.finish_reason and [call.finish_reason],
        "gen_ai.usage.input_tokens": call.input_tokens,
        "gen_ai.usage.output_tokens": call.output_tokens,
        "lightning_rl.policy_version": call.policy_version,
        "lightning_rl.skipped": call.skipped and str(call.skipped),
        "error.type": call.error and str(call.skipped),
    }
    if os.environ.get(CONTENT_VARIABLE, "").lower() in ("true", "span_only", "span_and_event"):
        outputs = [_message(call.response) | {"finish_reason": call.finish_reason}] if call.response else []
        attributes["gen_ai.input.messages"] = orjson.dumps(list(map(_message, call.messages))).decode()
        attributes["gen_ai.output.messages"] = orjson.dumps(outputs).decode()
    return Span(
        trace_id=episode.trace_id,
        span_id=call.span_id,
        parent_id=episode.span_id,
        name=f"chat {call.model}".strip(),
        started=call.started,
        ended=call.ended,
        attributes=_present(attributes),
        error=call.error,
    )


def _message(message: Json) -> Json:
    text = message_text(message)
    if message["role"] == "tool":
        parts = [{"type": "tool_call_response", "id": message.get("tool_call_id"), "response": text}]
    else:
        parts = [{"type": "text", "content": text}] if text else []
        for call in message.get("tool_calls") or []:
            parts.append({"type": "tool_call", "id": call.get("id"), **call["function"]})
    return {"role": message["role"], "parts": parts}


def _present(attributes: Json) -> Json:
    return {name: value for name, value in attributes.items() if value is not None}
