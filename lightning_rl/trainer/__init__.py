"""The process that the user starts. It imports no torch, supervises the others, and alone changes versions."""
