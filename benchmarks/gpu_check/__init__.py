"""`make gpu-check`: whether training is right on this machine's GPU, and how fast. docs/gpu.md explains it."""
