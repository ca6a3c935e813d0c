"""Sends spans to the collector that the standard OTEL_EXPORTER_OTLP_* variables name, off the request path."""

import os
import threading
from collections.abc import Sequence
from importlib import import_module

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

from lightning_rl.gateway.tracing.spans import is_client
from lightning_rl.records import Json, Span

FLUSH_SECONDS = 2
MAX_BATCH_BYTES = 3 * 2**20
"""A gRPC collector usually refuses a message over 4 MiB."""


def _setting(name: str) -> str:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")


def _sendable(attributes: Json) -> Json:
    """A span cannot be split, so one that alone is over the limit loses its largest values. The store keeps them."""
    sizes = {name: len(str(value).encode(errors="replace")) for name, value in attributes.items()}
    excess, kept = sum(sizes.values()) - MAX_BATCH_BYTES, dict(attributes)
    left_out: list[str] = []
    while excess > 0:
        left_out.append(largest := max(kept, key=sizes.__getitem__))
        excess -= sizes[largest]
        del kept[largest]
    return kept | {"lightning_rl.too_large": left_out} if left_out else kept


class _GivenIds(IdGenerator):
    """Hands the SDK the ids that the store already holds."""

    span: Span

    def generate_trace_id(self) -> int:
        return int(self.span.trace_id, 16)

    def generate_span_id(self) -> int:
        return int(self.span.span_id, 16)


class _BySize(SpanExporter):
    """Halves a batch until it is small enough to send. The SDK only counts its spans."""

    def __init__(self, exporter: SpanExporter) -> None:
        self._exporter = exporter

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

        if len(spans) < 2 or encode_spans(spans).ByteSize() <= MAX_BATCH_BYTES:
            return self._exporter.export(spans)
        results = {self.export(spans[: len(spans) // 2]), self.export(spans[len(spans) // 2 :])}
        return SpanExportResult.FAILURE if SpanExportResult.FAILURE in results else SpanExportResult.SUCCESS

    def shutdown(self) -> None:
        self._exporter.shutdown()


class Exporter:
    """Queues spans for the collector. When that is down the queue fills and drops them; the store loses nothing."""

    def __init__(self) -> None:
        self.enabled = bool(_setting("ENDPOINT")) and os.environ.get("OTEL_TRACES_EXPORTER") != "none"
        if not self.enabled:
            return
        protocol = "grpc" if _setting("PROTOCOL") == "grpc" else "http"
        exporter = import_module(f"opentelemetry.exporter.otlp.proto.{protocol}.trace_exporter").OTLPSpanExporter()
        self._ids = _GivenIds()
        resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME") or "lightning-rl"})
        self._provider = TracerProvider(resource=resource, id_generator=self._ids, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_BySize(exporter)))
        self._tracer = self._provider.get_tracer("lightning_rl")

    def export(self, span: Span) -> None:
        if not self.enabled:
            return
        context, trace_id = Context(), int(span.trace_id, 16)
        if span.parent_id:
            # A span is sampled if its episode's span will be, which is made last and perhaps by another process.
            sampler = getattr(self._provider, "sampler", ALWAYS_OFF)
            sampled = sampler.should_sample(context, trace_id, "episode").decision.is_sampled()
            parent = trace.SpanContext(trace_id, int(span.parent_id, 16), False, trace.TraceFlags(sampled))
            context = trace.set_span_in_context(trace.NonRecordingSpan(parent), context)
        self._ids.span = span
        kind = trace.SpanKind.CLIENT if is_client(span) else trace.SpanKind.INTERNAL
        made = self._tracer.start_span(
            span.name, context, kind, _sendable(span.attributes), start_time=int(span.started * 1e9)
        )
        if span.error is not None:
            made.set_status(trace.StatusCode.ERROR, span.error)
        made.end(int(span.ended * 1e9))

    def close(self) -> None:
        """Sends what is queued, without letting a dead collector hold up the exit."""
        if self.enabled:
            flusher = threading.Thread(target=self._provider.force_flush, daemon=True)
            flusher.start()
            flusher.join(FLUSH_SECONDS)
