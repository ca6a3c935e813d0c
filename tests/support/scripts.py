"""Scripts for the scripted engine that several tests use."""

import itertools
from collections import defaultdict


def question(body):
    return body["messages"][0]["content"]


def in_turn(*replies):
    """Each question gets these replies, one after another and then from the start."""
    cycles = defaultdict(lambda: itertools.cycle(replies))
    return lambda body: next(cycles[question(body)])
