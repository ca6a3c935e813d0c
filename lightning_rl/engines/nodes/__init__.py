"""Other machines that lend a run their GPUs: `lightning-rl node`, and the run's side of it."""
