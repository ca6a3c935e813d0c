"""Losses: from per-token tensors to a number."""
