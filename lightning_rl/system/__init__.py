"""Child processes, services, keys and logging. Nothing here knows about learning."""
