"""OTLP's two encodings, to and from our spans."""

import base64
import math
from typing import Any

import orjson
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from lightning_rl.gateway.tracing.spans import is_client
from lightning_rl.records import Json, Span
from lightning_rl.text import as_text, parse_json

JSON, PROTOBUF = "application/json", "application/x-protobuf"
NOT_KEPT = "lightning-rl keeps only an agent's spans."
_ERROR = 2
_INTERNAL, _CLIENT = 1, 3
_IDS = ("traceId", "spanId", "parentSpanId", "trace_id", "span_id", "parent_span_id")


def _parsed(request: Any, payload: bytes, as_json: bool) -> Any:
    try:
        if as_json:
            json_format.ParseDict(_with_base64_ids(parse_json(payload)), request, ignore_unknown_fields=True)
        else:
            request.ParseFromString(payload)
    except (DecodeError, json_format.ParseError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(str(error)) from None
    return request


def decode(payload: bytes, as_json: bool) -> list[Span]:
    """Raises ValueError."""
    request = _parsed(ExportTraceServiceRequest(), payload, as_json)
    scopes = (scope for resource in request.resource_spans for scope in resource.scope_spans)
    return [_span(span) for scope in scopes for span in scope.spans]


def decline_logs(payload: bytes, as_json: bool) -> bytes:
    """The reply which says that they arrived, are not kept, and must not be sent again. Raises ValueError."""
    request, reply = _parsed(logs.ExportLogsServiceRequest(), payload, as_json), logs.ExportLogsServiceResponse()
    if count := sum(len(scope.log_records) for resource in request.resource_logs for scope in resource.scope_logs):
        reply.partial_success.rejected_log_records, reply.partial_success.error_message = count, NOT_KEPT
    return _serialised(reply, as_json)


def decline_metrics(payload: bytes, as_json: bool) -> bytes:
    """As `decline_logs`."""
    request = _parsed(metrics.ExportMetricsServiceRequest(), payload, as_json)
    reply = metrics.ExportMetricsServiceResponse()
    scopes = (scope for resource in request.resource_metrics for scope in resource.scope_metrics)
    series = (getattr(each, kind) for scope in scopes for each in scope.metrics if (kind := each.WhichOneof("data")))
    if count := sum(len(each.data_points) for each in series):
        reply.partial_success.rejected_data_points, reply.partial_success.error_message = count, NOT_KEPT
    return _serialised(reply, as_json)


def refusal(usual: Json, as_json: bool) -> bytes:
    """The gateway's usual refusal as a Status. Readers of OTLP's JSON pass over the fields that they do not know."""
    message = usual["error"]["message"]
    return orjson.dumps(usual | {"message": message}) if as_json else Status(message=message).SerializeToString()


def _serialised(reply: Any, as_json: bool) -> bytes:
    return orjson.dumps(json_format.MessageToDict(reply)) if as_json else reply.SerializeToString()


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
            "kind": _CLIENT if is_client(span) else _INTERNAL,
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
