"""OpenTelemetry spans, made from what the store holds."""
