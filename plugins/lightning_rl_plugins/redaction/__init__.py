"""Redaction: what must not be stored."""
