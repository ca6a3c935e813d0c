"""The Python API. Each function imports what it needs when it is called, so that `import lightning_rl` is quick."""
