"""Compares the training methods on one task: `python -m benchmarks.methods`."""
