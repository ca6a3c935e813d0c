"""Packs calls into prefix trees, so that a token shared by many calls is computed once."""

from dataclasses import dataclass, field

import numpy as np

from lightning_rl.records import Sample


@dataclass
class Tree:
    """Tokens in depth-first order, and the calls that they came from.

    Node `a` is an ancestor of node `b`, or `b` itself, exactly when a <= b < ends[a].
    """

    tokens: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    samples: list[int] = field(default_factory=list)  # places in the batch
    predictors: list[int] = field(default_factory=list)  # per sampled token of those calls, the node just before it
    _path: list[int] = field(default_factory=list)

    def add(self, place: int, sample: Sample, context: list[int], shared: int) -> None:
        """Adds a call whose first `shared` tokens are those of the call added last."""
        first = len(self.tokens)
        self.tokens += context[shared:]
        self.depths += range(shared, len(context))
        self.ends += [0] * (len(context) - shared)
        self._path[shared:] = range(first, len(self.tokens))
        for node in self._path:
            self.ends[node] = len(self.tokens)
        self.samples.append(place)
        self.predictors += self._path[len(sample.prompt_ids) - 1 :]


def pack(samples: list[Sample], budget: int, branching: bool = True) -> list[Tree]:
    """Trees of at most `budget` tokens. A call is never cut, so one that is longer has a tree to itself.

    Without `branching` each tree is a single row, for models whose layers cannot take a tree's mask.
    """
    # The last sampled token predicts nothing. Sorting puts each call beside the one that it shares most with.
    contexts = [sample.prompt_ids + sample.response_ids[:-1] for sample in samples]
    trees: list[Tree] = []
    previous: list[int] = []
    for place in sorted(range(len(samples)), key=contexts.__getitem__):
        context = contexts[place]
        shared = _common_length(previous, context)
        extends_row = bool(trees) and shared == len(previous) == len(trees[-1].tokens)
        fits = bool(trees) and branching and len(trees[-1].tokens) + len(context) - shared <= budget
        if not (extends_row or fits):
            trees.append(Tree())
            shared = 0
        trees[-1].add(place, samples[place], context, shared)
        previous = context
    return trees


def _common_length(a: list[int], b: list[int]) -> int:
    length = min(len(a), len(b))
    different = np.flatnonzero(np.array(a[:length]) != np.array(b[:length]))
    return int(different[0]) if len(different) else length
