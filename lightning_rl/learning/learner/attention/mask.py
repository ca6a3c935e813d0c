"""Which keys each query of a pass can see, in memory that is linear in their number."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

Attention = Callable[[Tensor, Tensor, Tensor, float | None, Tensor | None], Tensor]
"""(query, key, value, scale, sinks) to the mixed values. Sinks are [heads], and the others [tokens, heads, width]."""
NO_WINDOW = 2**30


@dataclass
class TreeMask:
    """The keys are nodes in depth-first order, and the last of them are the queries, which count from 0.

    Query q sees key k when starts[k] <= q < ends[k], and k is fewer than `window` tokens above it.
    """

    starts: Tensor
    ends: Tensor
    depths: Tensor
    query_depths: Tensor
    window: int

    @classmethod
    def of(cls, ends: Tensor, depths: Tensor, queries: int, window: int | None) -> "TreeMask":
        starts = torch.arange(queries - len(ends), queries, device=ends.device)
        return cls(starts, ends, depths, depths[-queries:], window or NO_WINDOW)

    def sees(self, queries: Tensor, keys: Tensor) -> Tensor:
        is_near = self.query_depths[queries] - self.depths[keys] < self.window
        return (self.starts[keys] <= queries) & (queries < self.ends[keys]) & is_near

    def dense(self, queries: slice, keys: Tensor) -> Tensor:
        return self.sees(torch.arange(queries.start, queries.stop, device=keys.device)[:, None], keys)

    def blocks(self, size: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Runs of queries. Each comes with a flag per key: whether some of them may see it, and whether all do."""
        for start in range(0, len(self.query_depths), size):
            own = self.query_depths[start : start + size]
            stop, edge = start + len(own), self.depths + self.window
            by_some = (self.starts < stop) & (self.ends > start) & (own.min() < edge)
            by_all = (self.starts <= start) & (self.ends >= stop) & (own.max() < edge)
            yield slice(start, stop), by_some, by_all


Kernel = Callable[[TreeMask], Attention]
"""Does what all the layers of a pass can share."""
