"""The one training loop, and its sources of episodes."""
