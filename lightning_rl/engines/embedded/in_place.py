"""Attention for one new token of each sequence, which reads keys and values where they lie in the cache.

SDPA needs them copied into rows first, and on a CPU the copy takes about as long as the attention. Here the scores are
a product sampled at a sparse pattern, and the mixed values are weighted sums of a table's rows.
"""

import warnings
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_rl.engines.modeling.attention import Block

MOST_HEADS_PER_KEY = 3
"""Each query head reads its keys anew. Where more heads share a key, one copy for all of them costs less."""


def suits(device: torch.device, dtype: torch.dtype, heads_per_key: int) -> bool:
    """A CPU's sampled product takes no 16-bit numbers."""
    return device.type == "cpu" and dtype == torch.float32 and heads_per_key <= MOST_HEADS_PER_KEY


@dataclass
class InPlaceBlock(Block):
    """Each of its rows has one query. The cache must be laid out as [slots, groups, width] in memory."""

    _patterns: dict[tuple[int, ...], tuple[Tensor, Tensor]] = field(default_factory=dict)

    def _pattern(self, heads: int, groups: int, slots: int, window: int | None) -> tuple[Tensor, Tensor]:
        """The keys that each query's head sees, as a sparse matrix, and each entry's place in [rows, heads, k]."""
        if (shape := (heads, groups, slots, window or 0)) not in self._patterns:
            keys, order = self.keys.sort()  # a sparse row's columns must rise
            visible = self.within(window).gather(2, order[:, None]).expand(-1, heads, -1)
            columns = keys[:, None] * groups + (torch.arange(heads) // (heads // groups))[:, None]
            places, starts = visible.flatten().nonzero()[:, 0], F.pad(visible.sum(2).flatten().cumsum(0), [1, 0])
            size = (len(keys) * heads, slots * groups)
            entries = (starts, columns.flatten()[places], torch.zeros(len(places)))
            with warnings.catch_warnings(action="ignore"):  # that such tensors are a beta feature
                self._patterns[shape] = torch.sparse_csr_tensor(*entries, size, check_invariants=True), places
        return self._patterns[shape]

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        (heads, _, width), (groups, slots, _), (rows, longest) = query.shape, key.shape, self.keys.shape
        pattern, places = self._pattern(heads, groups, slots, window)
        query, key, value = (each.transpose(0, 1).flatten(0, 1) for each in (query[:, self.queries], key, value))
        found = torch.sparse.sampled_addmm(pattern, query, key.T, alpha=scale or width**-0.5).values()
        scores = found.new_full((rows * heads * longest,), -torch.inf).index_copy_(0, places, found)
        scores = scores.view(rows, heads, longest)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None].expand(rows, -1, -1)], 2)
        weights = scores.softmax(2)[..., :longest].flatten().index_select(0, places)
        starts = pattern.crow_indices()[:-1]
        mixed = F.embedding_bag(pattern.col_indices(), value, starts, mode="sum", per_sample_weights=weights)
        return mixed.view(rows, heads, -1)
