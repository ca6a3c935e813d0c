"""Improvers, which turn scored episodes into the next version."""
