"""One small file per agent framework, applied inside the agent's process."""
