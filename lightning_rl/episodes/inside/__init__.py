"""Scripts that run under the agent's own interpreter. They use the standard library only, from Python 3.9 on."""
