"""A small inference server that speaks vLLM's contract, for machines without vLLM."""
