"""Divides the attention of a pass into blocks, so that shared keys are read once and few scores are masked away."""

import numpy as np
import torch

from lightning_rl.engines.embedded.in_place import InPlaceBlock
from lightning_rl.engines.modeling.attention import Block

GATHER_COST = 16
"""Copying a key into a block costs about as much as this many queries attending to it."""
IN_PLACE_COST = 4
"""A query attending to a key where it lies costs about as much as this many doing so in a block."""
BLOCK_COST = 10_000
"""The fixed cost of a block, in query-key pairs."""
MOST_KEYS_APART = 2**15
"""Rows repeat the keys that they share, in memory that is not the cache's."""

Queries = tuple[list[int], int]
"""A sequence's path in the cache, and how many of its last slots are new."""


def blocks_of(sequences: list[Queries], device: torch.device, in_place: bool) -> list[Block]:
    """Their queries are the new tokens, in order. Sequences that share a prefix should be neighbours."""
    blocks, start = [], 0
    for group, distinct_keys in _groups(sequences):
        count, longest = sum(new for _, new in group), max(len(path) for path, _ in group)
        can_be_apart = count == len(group) and count * longest <= MOST_KEYS_APART
        apart = IN_PLACE_COST * count * longest + BLOCK_COST if in_place else _cost(1, count * longest)
        is_cheaper_apart = can_be_apart and apart < _cost(count, distinct_keys)
        keys, visible, query_depths, key_depths = (
            torch.as_tensor(each, device=device) for each in (_apart if is_cheaper_apart else _together)(group)
        )
        kind = InPlaceBlock if is_cheaper_apart and in_place else Block
        blocks.append(kind(slice(start, start + count), keys, visible, query_depths, key_depths))
        start += count
    return blocks


def _cost(queries: int, keys: int) -> int:
    return (queries + GATHER_COST) * keys + BLOCK_COST


def _groups(sequences: list[Queries]) -> list[tuple[list[Queries], int]]:
    """Joins neighbours for as long as reading their shared keys once saves more than masking wastes."""
    groups: list[tuple[list[Queries], set[int]]] = []
    count, seen = 0, set[int]()
    for path, new in sequences:
        unseen = len(set(path) - seen)
        if not groups or _cost(count + new, len(seen) + unseen) > _cost(count, len(seen)) + _cost(new, len(path)):
            count, seen = 0, set()
            groups.append(([], seen))
        groups[-1][0].append((path, new))
        count += new
        seen.update(path)
    return [(group, len(keys)) for group, keys in groups]


def _together(group: list[Queries]) -> tuple[np.ndarray, ...]:
    """One row, with each key once."""
    paths = [np.array(path) for path, _ in group]
    keys, first = np.unique(np.concatenate(paths), return_index=True)
    key_depths = np.concatenate([np.arange(len(path)) for path in paths])[first]
    query_depths = np.concatenate([np.arange(len(path) - new, len(path)) for path, new in group])
    on_path = np.zeros((len(group), len(keys)), dtype=bool)
    for place, path in enumerate(paths):
        on_path[place, np.searchsorted(keys, path)] = True
    visible = on_path.repeat([new for _, new in group], axis=0) & (key_depths <= query_depths[:, None])
    return keys[None], visible[None], query_depths[None], key_depths[None]


def _apart(group: list[Queries]) -> tuple[np.ndarray, ...]:
    """A row for each sequence's one new token, which suits long replies to a short prompt."""
    longest = max(len(path) for path, _ in group)
    keys = np.array([path + path[:1] * (longest - len(path)) for path, _ in group])  # a free slot might hold NaN
    query_depths, key_depths = np.array([[len(path) - 1] for path, _ in group]), np.arange(longest)[None]
    return keys, (key_depths <= query_depths)[:, None], query_depths, key_depths
