"""Runs the agent on tasks, one process per episode, and scores what it did."""
