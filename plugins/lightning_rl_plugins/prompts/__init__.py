"""Ways to learn in the prompt."""
