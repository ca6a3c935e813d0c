"""Sinks: where else a run's figures go."""
