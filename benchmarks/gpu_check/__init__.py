"""`make gpu-check`: whether training is right on this machine's GPU, and how fast. docs/gpu-check.md explains it."""
