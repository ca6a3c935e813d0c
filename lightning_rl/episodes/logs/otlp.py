"""OTLP's traces and log records, with the attributes of the GenAI conventions, old or new, or of OpenInference."""

import base64
import re
from collections.abc import Iterator
from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from lightning_rl.episodes.logs.entries import Log, Passed, as_object, decoded, first, plain_keys, seconds
from lightning_rl.episodes.logs.messages import add_traced_call
from lightning_rl.records import Json

_CHAT_OPERATIONS = ("chat", "generate_content", "text_completion", "completion", "llm")
_INDEXED = re.compile(r"(.+?)\.(\d+)\.(?:(?:message|message_content|tool_call|tool|evaluation|annotation)\.)?(.+)")
_FACTS = {
    "system": ("gen_ai.system_instructions",),
    "model": ("gen_ai.request.model", "gen_ai.response.model", "llm.model_name"),
    "id": ("gen_ai.response.id",),
    "input_tokens": ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt"),
    "output_tokens": ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion"),
}


def is_export(row: Json) -> bool:
    return "resourcespans" in row or "resourcelogs" in row


def is_protobuf(start: bytes) -> bool:
    """A message opens with its field 1, perhaps after its length. No text has the byte that opens a field 2."""
    return b"\x12" in start and (start[0] == 10 or (start[0] == 0 and start[4:5] == b"\n"))


def protobuf_rows(raw: bytes) -> Iterator[tuple[str, Json]]:
    """One export request, or several that each follow their length, as a collector writes them. Raises ValueError."""
    start, number = 0, 0
    while start < len(raw):
        end, number = len(raw), number + 1
        if raw[0] != 10:
            start, end = start + 4, start + 4 + int.from_bytes(raw[start : start + 4])
        try:
            yield f"message {number}", MessageToDict(ExportTraceServiceRequest.FromString(raw[start:end]))
        except DecodeError:
            raise ValueError(f"message {number} is damaged, or is not OTLP's traces") from None
        start = end


def read(row: Json, log: Log) -> None:
    for signal, records in (("spans", "spans"), ("logs", "logrecords")):
        for resource in map(plain_keys, row.get(f"resource{signal}") or []):
            for scope in map(plain_keys, resource.get(f"scope{signal}") or []):
                for record in scope.get(records) or []:
                    _read_span(plain_keys(record), log)


def _read_span(span: Json, log: Log) -> None:
    trace, span_id, own = _id(span.get("traceid")), _id(span.get("spanid")), _attributes(span)
    events = list(map(_attributes, span.get("events") or []))
    found = _nested({name: value for attributes in [*events, own] for name, value in attributes.items()})
    agent = first(found, "gen_ai.agent.name", "agent.name")
    log.add_span(trace, span_id, _id(span.get("parentspanid")), agent)
    prompt = first(found, "gen_ai.input.messages", "llm.input_messages", "gen_ai.prompt")
    reply = first(found, "gen_ai.output.messages", "llm.output_messages", "gen_ai.completion")
    operation = first(found, "openinference.span.kind", "gen_ai.operation.name", "llm.request.type")
    is_call = str(operation).lower() in _CHAT_OPERATIONS if operation else bool(prompt or first(own, *_FACTS["model"]))
    is_call = is_call and bool(prompt or not any(name.startswith("gen_ai.evaluation.") for name in own))
    has_score = _read_scores(
        [own, *events], found, log, trace, span_id, own.get("gen_ai.response.id") if is_call else None
    )

    if not is_call:
        log.passed[Passed.NOT_A_CALL] += not has_score
    elif (span.get("status") or {}).get("code") in (2, "STATUS_CODE_ERROR") or own.get("error.type"):
        log.passed[Passed.FAILED] += 1
    else:
        facts = {fact: first(found, *names) for fact, names in _FACTS.items()}
        reasons = decoded(first(found, "gen_ai.response.finish_reasons", "llm.finish_reason"))
        facts["finish"] = reasons[0] if reasons and isinstance(reasons, list) else reasons
        tools = decoded(first(found, "gen_ai.tool.definitions", "llm.tools", "llm.request.functions"))
        facts["tools"] = list(map(_tool, tools)) if isinstance(tools, list) else None
        facts["started"] = seconds(first(span, "starttimeunixnano", "timeunixnano"))
        facts["ended"] = seconds(span.get("endtimeunixnano"))
        prompt, reply = (_shown(found, *each) for each in ((prompt, "input.value"), (reply, "output.value")))
        add_traced_call(log, trace or facts["id"] or str(facts["started"]), span_id, prompt, reply, facts)


def _read_scores(sources: list[Json], found: Json, log: Log, trace: str, span: str, own_reply: str | None) -> bool:
    """Whether there were any. `sources` are the attributes of the span, and of each of its events."""
    scores: list[tuple[Any, Any, Any, Any]] = []  # name, value, comment, and the id of the reply
    if "lightning_rl.reward" in found:
        scores.append(("reward", found["lightning_rl.reward"], None, None))
    for each in sources:
        said = [each.get(f"gen_ai.evaluation.{name}") for name in ("name", "score.value", "explanation")]
        if said != [None] * 3:
            scores.append((said[0], said[1], said[2], each.get("gen_ai.response.id")))
    for name in ("evaluations", "annotations", "trace.evaluations", "trace.annotations"):
        listed = [each for each in found[name] if isinstance(each, dict)] if isinstance(found.get(name), list) else []
        scores += [(each.get("name"), each.get("score"), each.get("explanation"), None) for each in listed]
    for place, (name, value, comment, reply) in enumerate(scores):
        log.add_score(
            [span, place], name, value, comment, trace=trace, response_id=None if reply == own_reply else reply
        )
    return bool(scores)


def _shown(found: Json, messages: Any, otherwise: str) -> Any:
    """OpenInference may have only the whole request or reply, and puts a placeholder where it was told to hide one."""
    value = messages or found.get(otherwise)
    if isinstance(value, list) and all(isinstance(each, dict) for each in value):
        role = "user" if otherwise == "input.value" else "assistant"
        value = [each if "type" in each else {"role": role, "content": None} | each for each in value]
    return None if "__REDACTED__" in str(value) else value


def _tool(tool: Any) -> Json:
    """OpenInference's `json_schema` is the whole definition, or only that of the parameters."""
    schema = as_object((tool := as_object(tool)).get("json_schema"))
    return schema if first(schema, "function", "name") else {"parameters": schema} | tool


def _id(text: str | None) -> str:
    """OTLP's JSON has them in hexadecimal, and protobuf's own JSON in base64."""
    if not text or re.fullmatch(r"[0-9a-fA-F]+", text):
        return text.lower() if text and text.strip("0") else ""
    return base64.b64decode(text).hex()


def _attributes(holder: Json, field: str = "attributes") -> Json:
    return {pair["key"]: _value(pair.get("value") or {}) for pair in holder.get(field) or []}


def _value(typed: Json) -> Any:
    kind = next(iter(typed), "")
    value: Any = typed.get(kind)
    if kind.startswith("array"):
        return list(map(_value, value.get("values") or []))
    return _attributes(value, "values") if kind.startswith("kvlist") else value


def _nested(flat: Json) -> Json:
    """Names with an index, such as `llm.input_messages.0.message.role`, become lists of objects again."""
    plain, lists = {}, dict[str, dict[int, Json]]()
    for name, value in flat.items():
        if parts := _INDEXED.fullmatch(name):
            lists.setdefault(parts[1], {}).setdefault(int(parts[2]), {})[parts[3].removeprefix("function.")] = value
        else:
            plain[name] = value
    return plain | {name: [_nested(items[place]) for place in sorted(items)] for name, items in lists.items()}
