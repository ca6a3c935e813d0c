"""Selection: which part of a batch is trained."""
