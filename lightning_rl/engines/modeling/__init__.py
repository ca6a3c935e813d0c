"""What the learner and the embedded engine share: loading a model, and running it over a tree of tokens."""
