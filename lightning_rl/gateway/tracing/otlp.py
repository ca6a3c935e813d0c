"""OTLP's two encodings, to and from our spans."""

import base64
import math
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from lightning_rl.records import Json, Span
from lightning_rl.text import as_text, parse_json

_ERROR = 2
_IDS = ("traceId", "spanId", "parentSpanId", "trace_id", "span_id", "parent_span_id")


def decode(payload: bytes, as_json: bool) -> list[Span]:
    """Raises ValueError."""
    request = ExportTraceServiceRequest()
    try:
        if as_json:
            json_format.ParseDict(_with_base64_ids(parse_json(payload)), request, ignore_unknown_fields=True)
        else:
            request.ParseFromString(payload)
    except (DecodeError, json_format.ParseError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(str(error)) from None
    scopes = (scope for resource in request.resource_spans for scope in resource.scope_spans)
    return [_span(span) for scope in scopes for span in scope.spans]


def _span(span: Any) -> Span:
    if len(span.trace_id) != 16 or len(span.span_id) != 8 or len(span.parent_span_id) not in (0, 8):
        raise ValueError("a trace id must have 16 bytes, and a span id 8")
    return Span(
        trace_id=span.trace_id.hex(),
        span_id=span.span_id.hex(),
        parent_id=span.parent_span_id.hex() if any(span.parent_span_id) else None,
        name=span.name,
        started=min(span.start_time_unix_nano, 2**63) / 1e9,
        ended=min(span.end_time_unix_nano, 2**63) / 1e9,
        attributes={pair.key: _plain(pair.value) for pair in span.attributes},
        error=span.status.message if span.status.code == _ERROR else None,
    )


def _with_base64_ids(value: Any) -> Any:
    """OTLP's JSON writes ids in hexadecimal, where protobuf's own JSON has base64."""
    if isinstance(value, list):
        return [_with_base64_ids(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: base64.b64encode(bytes.fromhex(item)).decode() if key in _IDS and item else _with_base64_ids(item)
        for key, item in value.items()
    }


def _plain(value: Any) -> Any:
    match kind := value.WhichOneof("value"):
        case "array_value":
            return [_plain(item) for item in value.array_value.values]
        case "kvlist_value":
            return as_text({pair.key: _plain(pair.value) for pair in value.kvlist_value.values})
        case "bytes_value":
            return value.bytes_value.hex()
        case "double_value" if not math.isfinite(value.double_value):
            return str(value.double_value)
    return getattr(value, kind) if kind else ""


def encode(spans: list[Span]) -> Json:
    """An export request in OTLP's JSON, as a collector's file receiver reads it."""
    encoded = [
        {
            "traceId": span.trace_id,
            "spanId": span.span_id,
            "parentSpanId": span.parent_id or "",
            "name": span.name,
            "startTimeUnixNano": str(int(span.started * 1e9)),
            "endTimeUnixNano": str(int(span.ended * 1e9)),
            "attributes": _pairs(span.attributes),
            "status": {} if span.error is None else {"code": _ERROR, "message": span.error},
        }
        for span in spans
    ]
    resource = {"attributes": _pairs({"service.name": "lightning-rl"})}
    return {
        "resourceSpans": [{"resource": resource, "scopeSpans": [{"scope": {"name": "lightning_rl"}, "spans": encoded}]}]
    }


def _pairs(attributes: Json) -> list[Json]:
    return [{"key": key, "value": _typed(value)} for key, value in attributes.items()]


def _typed(value: Any) -> Json:
    match value:
        case bool():
            return {"boolValue": value}
        case int():
            return {"intValue": str(value)}
        case float():
            return {"doubleValue": value}
        case list():
            return {"arrayValue": {"values": [_typed(item) for item in value]}}
    return {"stringValue": as_text(value)}
