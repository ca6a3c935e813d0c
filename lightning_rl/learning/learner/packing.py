"""Packs calls into a prefix tree, so that a token shared by many calls is computed once."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from lightning_rl.ids import BLOCK_IDS, NO_IDS, Ids, packed
from lightning_rl.images import Image
from lightning_rl.records import Sample


@dataclass
class Tree:
    """Tokens in depth-first order, and the calls that they came from.

    Node `a` is an ancestor of node `b`, or `b` itself, exactly when a <= b < ends[a].
    """

    tokens: np.ndarray
    depths: np.ndarray
    ends: np.ndarray
    samples: list[Sample]  # in the order of their last nodes
    predictors: list[np.ndarray]  # per call: for each token of its reply, the node just before it
    images: dict[int, Image]  # by the node of each one's first token

    def cuts(self, budget: int) -> Iterator[range]:
        """Runs of at most `budget` nodes, each for one pass through the model.

        A run is whole subtrees where it can be. Otherwise it is a trunk: it begins and ends with a node whose subtree
        is over the budget, and later runs go on from it.
        """
        is_heavy, first = self.ends - np.arange(len(self.ends)) > budget, 0
        while (stop := first) < len(self.ends):
            if is_heavy[first]:
                stop = first + int(np.flatnonzero(is_heavy[first : first + budget])[-1]) + 1
            else:
                while stop < len(self.ends) and self.ends[stop] <= first + budget:
                    stop = int(self.ends[stop])
            yield range(first, stop)
            first = stop

    def chains(self, nodes: range) -> Iterator[tuple[range, list[tuple[Image, int]]]]:
        """The nodes in runs of parent and child: each run's depths, and the images on its path with their own."""
        starts = np.fromiter(self.images, int)
        breaks = nodes.start + 1 + np.flatnonzero(np.diff(self.depths[nodes.start : nodes.stop]) != 1)
        for first, stop in pairwise([nodes.start, *breaks, nodes.stop]):
            on_path = starts[(starts < stop) & (self.ends[starts] >= stop)]
            depths = range(self.depths[first], self.depths[stop - 1] + 1)
            yield depths, [(self.images[node], int(self.depths[node])) for node in on_path]

    def ending_in(self, nodes: range) -> slice:
        """The places of the calls whose last node is one of these."""
        return slice(*(bisect_left(self.predictors, at, key=lambda own: own[-1]) for at in (nodes.start, nodes.stop)))


def pack(samples: list[Sample]) -> Tree:
    order = list(_in_order(samples))
    size = sum(len(context) - shared for _, context, shared in order)
    tokens, depths, ends = np.full((3, size), size)
    path = np.zeros(max((len(context) for _, context, _ in order), default=0), int)  # the latest call's nodes
    predictors, images, first, length = [], {}, 0, 0
    for sample, context, shared in order:
        ends[path[shared:length]] = first
        length = len(context)
        path[shared:length] = new = np.arange(first, first := first + length - shared)
        tokens[new] = np.frombuffer(b"".join(context.blocks()[shared // BLOCK_IDS :]), np.int32)[shared % BLOCK_IDS :]
        depths[new] = np.arange(shared, length)
        if own := {
            start: image for start, image in zip(sample.image_starts, sample.images, strict=True) if start >= shared
        }:
            tokens[path[list(own)]] = _unpacked(sample.prompt_ids)[list(own)]
            images |= {int(path[start]): image for start, image in own.items()}
        predictors.append(path[len(sample.prompt_ids) - 1 : length].copy())
    return Tree(tokens, depths, ends, [sample for sample, _, _ in order], predictors, images)


def rows(samples: list[Sample]) -> Iterator[Tree]:
    """Trees without branches, for models whose layers cannot take a tree's mask."""
    runs: list[list[Sample]] = []
    length = -1
    for sample, context, shared in _in_order(samples):
        if shared != length:
            runs.append([])
        runs[-1].append(sample)
        length = len(context)
    return map(pack, runs)


def shares(samples: list[Sample], count: int) -> list[list[Sample]]:
    """Cuts the batch's tree into `count` runs of neighbouring calls, so that the dearest run costs least."""
    if count == 1:
        return [samples]
    order = list(_in_order(samples))

    def cost(sample: Sample, known: int) -> int:
        """In tokens. Attention doubles the cost of one at a depth of some 8,000, and logits add about a quarter."""
        length = sample.length - 1
        return length - known + (length**2 - known**2) // 16384 + len(sample.response_ids) // 4

    def runs(limit: int) -> list[list[Sample]]:
        found: list[list[Sample]] = []
        spent = 0
        for sample, _, shared in order:
            spent += cost(sample, shared)
            if not found or spent > limit:  # a new run pays for its prefix again
                found.append([])
                spent = cost(sample, 0)
            found[-1].append(sample)
        return found

    limits = range(sum(cost(sample, 0) for sample in samples) + 1)
    best = runs(bisect_left(limits, True, key=lambda limit: len(runs(limit)) <= count))
    return best + [[] for _ in range(count - len(best))]


def distinct_prompts(samples: list[Sample]) -> list[Ids]:
    """Different images have equal tokens. Here each one's first is a negative number of its own, so prompts part."""
    digests = sorted({image.digest for sample in samples for image in sample.images})
    numbers = {digest: -number for number, digest in enumerate(digests, 1)}

    def marked(sample: Sample) -> Ids:
        ids = _unpacked(sample.prompt_ids).copy()
        for start, image in zip(sample.image_starts, sample.images, strict=True):
            ids[start] = numbers[image.digest]
        return NO_IDS.extended(ids.tobytes())

    return [marked(sample) if sample.images else Ids.of(sample.prompt_ids) for sample in samples]


def _unpacked(ids: Ids) -> np.ndarray:
    return np.frombuffer(b"".join(ids.blocks()), np.int32)


def _in_order(samples: list[Sample]) -> Iterator[tuple[Sample, Ids, int]]:
    """Each call after the one that it shares most with: its tokens to compute, and how many of them are shared."""
    # A reply's last token predicts nothing.
    prompts = distinct_prompts(samples)
    contexts = [ids.extended(packed(each.response_ids[:-1])) for ids, each in zip(prompts, samples, strict=True)]
    previous = Ids.of([])
    for sample, context in sorted(zip(samples, contexts, strict=True), key=lambda pair: pair[1].blocks()):
        yield sample, context, context.common_length(previous)
        previous = context
