"""What the program says when it is given no command: its version, or its help."""

from argparse import Namespace
from importlib.metadata import version


def about(arguments: Namespace) -> int:
    if arguments.version:
        print(f"lightning-rl {version('lightning-rl')}")
    else:
        arguments.print_help()
    return 0
