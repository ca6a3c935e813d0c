"""Makes batches of replies to imitate."""

import math
from collections import defaultdict
from statistics import fmean

from msgspec.structs import replace

from lightning_rl.learning.learner.packing import distinct_prompts
from lightning_rl.records import Sample, Totals

IMITATION_RATE_FACTOR = 2.5
"""How much higher imitation's default rate is than the policy gradient's, for weights that Muon does not train."""
SMALLEST_BATCH, LARGEST_BATCH = 12, 32


def imitated(samples: list[Sample]) -> tuple[list[Sample], Totals]:
    """A batch whose loss is the mean cross-entropy of all its replies' tokens."""
    tokens = sum(len(sample.response_ids) for sample in samples)
    weighted = [replace(sample, imitation_weights=[1 / tokens] * len(sample.response_ids)) for sample in samples]
    return weighted, Totals(len(samples), len(samples), tokens)


def weighing_as_much(kept: list[Sample], whole: list[Sample]) -> list[Sample]:
    """Where calls were left out for lack of memory, the loss of imitation is the mean over the rest."""
    left, before = (sum(sum(each.imitation_weights) for each in part) for part in (kept, whole))
    if left in (0, before):
        return kept
    return [replace(each, imitation_weights=[w * before / left for w in each.imitation_weights]) for each in kept]


def imitation_batches(samples: list[Sample]) -> list[list[Sample]]:
    """Small ones learn most from a reply. But each computes the shared prompt, which must not be most of the work.

    For the same reason, an episode's calls stay together.
    """
    if not samples:
        return []
    prompts = distinct_prompts(samples)
    shared = min(prompt.common_length(prompts[0]) for prompt in prompts)
    own = fmean(sample.length for sample in samples) - shared
    count = math.ceil(len(samples) / min(max(SMALLEST_BATCH, shared / own), LARGEST_BATCH))
    homes: dict[int, int] = {}  # by episode
    batches = defaultdict(list)
    for place, sample in enumerate(samples):
        batches[homes.setdefault(sample.episode, place * count // len(samples))].append(sample)
    return list(batches.values())
