"""The command line and the Python API: they parse, build the parts of the loop, run it, and print."""
