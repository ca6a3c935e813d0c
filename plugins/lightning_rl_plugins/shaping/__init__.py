"""Shaping: more rewards, from the spans that an agent sent."""
