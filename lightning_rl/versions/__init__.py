"""Policy versions: their evaluation, the gate, and which one is in service."""
