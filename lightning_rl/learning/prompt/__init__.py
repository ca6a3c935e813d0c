"""Learning in the prompt: the improver, its solved examples, and how the nearest are found."""
