"""`serve`: a model in service, which may learn from its traffic behind a gate."""
