"""Everything about the server that samples: the client for vLLM's contract, its launcher, and the embedded one."""
