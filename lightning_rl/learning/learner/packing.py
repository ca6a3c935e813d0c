"""Packs calls into prefix trees, so that a token shared by many calls is computed once."""

from bisect import bisect_left
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from lightning_rl.records import Sample

MIN_TRUNK = 48
"""A shorter one saves less than its own pass through the model costs."""


@dataclass
class Trunk:
    """The first nodes of several trees, which are the same in each, and so are computed once for all."""

    length: int
    waiting: int = 1  # its trees that are yet to be computed
    states: dict[str, Any] = field(default_factory=dict)  # its keys, values and output, while it is in use
    copies: dict[str, Any] = field(default_factory=dict)


@dataclass
class Tree:
    """Tokens in depth-first order, and the calls that they came from.

    Node `a` is an ancestor of node `b`, or `b` itself, exactly when a <= b < ends[a].
    """

    tokens: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    predictors: list[int] = field(default_factory=list)  # per sampled token of those calls, the node just before it
    trunk: Trunk | None = None
    computed: int = 0  # its nodes, less a trunk that an earlier tree has computed
    _path: list[int] = field(default_factory=list)

    def add(self, sample: Sample, context: list[int], shared: int) -> None:
        """Adds a call whose first `shared` tokens are those of the call added last."""
        first = len(self.tokens)
        self.tokens += context[shared:]
        self.computed = len(self.tokens)
        self.depths += range(shared, len(context))
        self.ends += [0] * (len(context) - shared)
        self._path[shared:] = range(first, len(self.tokens))
        for node in self._path:
            self.ends[node] = len(self.tokens)
        self.samples.append(sample)
        self.predictors += self._path[len(sample.prompt_ids) - 1 :]


def pack(samples: list[Sample], budget: int, branching: bool = True, trunks: bool = True) -> list[Tree]:
    """Trees of at most `budget` tokens. A call is never cut, so one that is longer has a tree to itself.

    Without `branching` each tree is a single row, for models whose layers cannot take a tree's mask.
    """
    trees: list[Tree] = []
    previous: list[int] = []
    for sample in sorted(samples, key=_context):  # so each call is beside the one that it shares most with
        context = _context(sample)
        shared = _common_length(previous, context)
        extends_row = bool(trees) and shared == len(previous) == len(trees[-1].tokens)
        fits = bool(trees) and branching and len(trees[-1].tokens) + len(context) - shared <= budget
        if not (extends_row or fits):
            trees.append(Tree())
            shared = 0
        trees[-1].add(sample, context, shared)
        previous = context
    if branching and trunks:
        _share_trunks(trees)
    return trees


def shares(samples: list[Sample], count: int) -> list[list[Sample]]:
    """Cuts the batch's tree into `count` runs of neighbouring calls, so that the dearest run costs least."""
    if count == 1:
        return [samples]
    order = sorted(samples, key=lambda sample: sample.prompt_ids + sample.response_ids)
    contexts = list(map(_context, order))
    shared = [_common_length(a, b) for a, b in pairwise([[], *contexts])]

    def cost(place: int, known: int) -> int:
        """In tokens. Attention doubles the cost of one at a depth of some 8,000, and logits add about a quarter."""
        length = len(contexts[place])
        return length - known + (length**2 - known**2) // 16384 + len(order[place].response_ids) // 4

    def runs(limit: int) -> list[list[Sample]]:
        found: list[list[Sample]] = []
        spent = 0
        for place, sample in enumerate(order):
            spent += cost(place, shared[place])
            if not found or spent > limit:  # a new run pays for its prefix again
                found.append([])
                spent = cost(place, 0)
            found[-1].append(sample)
        return found

    limits = range(sum(cost(place, 0) for place in range(len(order))) + 1)
    best = runs(bisect_left(limits, True, key=lambda limit: len(runs(limit)) <= count))
    return best + [[] for _ in range(count - len(best))]


def _share_trunks(trees: list[Tree]) -> None:
    """Gives runs of neighbours a trunk. A tree joins a run unless shortening the trunk loses more than it saves."""
    for before, tree in pairwise(trees):
        a, b = _context(before.samples[0]), _context(tree.samples[0])
        common = min(_common_length(a, b), len(a) - 1, len(b) - 1)  # each tree keeps a node of its own
        trunk = before.trunk or Trunk(common)
        length = min(common, trunk.length)
        if length >= MIN_TRUNK and length * trunk.waiting > trunk.length * (trunk.waiting - 1):
            trunk.length, trunk.waiting = length, trunk.waiting + 1
            before.trunk = tree.trunk = trunk
    for before, tree in pairwise(trees):
        if tree.trunk and tree.trunk is before.trunk:
            tree.computed -= tree.trunk.length


def _context(sample: Sample) -> list[int]:
    """The tokens to compute: the reply's last one predicts nothing."""
    return sample.prompt_ids + sample.response_ids[:-1]


def _common_length(a: list[int], b: list[int]) -> int:
    length = min(len(a), len(b))
    different = np.flatnonzero(np.array(a[:length]) != np.array(b[:length]))
    return int(different[0]) if len(different) else length
