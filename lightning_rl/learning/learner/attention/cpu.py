"""Tree attention on a CPU, by torch's flash kernel.

A block of queries needs no mask for the keys that all of them see, which in a long conversation is nearly every key.
It attends to those and to the rest apart, and the two results are joined by the sums of their softmaxes.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_rl.learning.learner.attention.mask import Attention, TreeMask

BLOCK_QUERIES = 128
FEWEST_UNMASKED = 256
"""Fewer keys than this are not worth a call of their own."""


@dataclass
class _Part:
    """Some of the keys of a block of queries."""

    keys: Tensor | slice
    bias: Tensor | None = None

    def bias_like(self, query: Tensor) -> Tensor | None:
        self.bias = None if self.bias is None else self.bias.to(query.dtype)
        return self.bias


_Blocks = list[tuple[slice, list[_Part]]]


def kernel(mask: TreeMask) -> Attention:
    blocks: _Blocks = []
    for queries, by_some, by_all in mask.blocks(BLOCK_QUERIES):
        by_all &= mask.starts < queries.start  # so each query has a key in the masked part too: its own
        common, parts = by_all.nonzero()[:, 0], []
        if len(common) >= FEWEST_UNMASKED:
            # Those that lie side by side from the first on are read in place.
            adjacent = int((common - common[0] == torch.arange(len(common))).sum())
            parts.append(_Part(slice(int(common[0]), int(common[0]) + adjacent)))
            by_some[common[:adjacent]] = False
            if len(scattered := common[adjacent:]) >= FEWEST_UNMASKED:
                parts.append(_Part(scattered))
                by_some[scattered] = False
        rest = by_some.nonzero()[:, 0]
        blocks.append((queries, [*parts, _Part(rest, torch.where(mask.dense(queries, rest), 0.0, -torch.inf))]))

    def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None, sinks: Tensor | None = None) -> Tensor:
        return _TreeAttention.apply(query, key, value, sinks, scale, blocks)

    return attend


def _for_kernel(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(0, 1)[None] for tensor in tensors]


class _TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        saved: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        scale: float | None,
        blocks: _Blocks,
    ) -> Tensor:
        query, key, value = (tensor.contiguous() for tensor in (query, key, value))
        mixed, log_sums = torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)
        for queries, parts in blocks:
            results = [
                torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                    *_for_kernel(query[queries], key[part.keys], value[part.keys]),
                    attn_mask=part.bias_like(query),
                    scale=scale,
                )
                for part in parts
            ]
            outputs, sums = (torch.cat(each) for each in zip(*results, strict=True))
            if len(parts) > 1:
                total = sums.logsumexp(0, keepdim=True)
                outputs, sums = (outputs * (sums - total).exp()[..., None]).sum(0, keepdim=True), total
            mixed[queries], log_sums[queries] = outputs[0].transpose(0, 1), sums[0].T
        if sinks is not None:  # one more part, whose value is zero
            total = log_sums.logaddexp(sinks.float())
            mixed, log_sums = mixed.mul_((log_sums - total).exp()[..., None]), total
        saved.save_for_backward(query, key, value, mixed, log_sums, sinks)
        saved.scale, saved.blocks = scale, blocks
        return mixed

    @staticmethod
    def backward(saved: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Given the joined result and its sums, the kernel yields exactly a part's share of the gradient."""
        query, key, value, mixed, log_sums, sinks = saved.saved_tensors
        totals = [torch.zeros_like(tensor, dtype=torch.float32) for tensor in (query, key, value)]
        for queries, parts in saved.blocks:
            for part in parts:
                inputs = (gradient[queries], query[queries], key[part.keys], value[part.keys])
                shares = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                    *_for_kernel(*inputs, mixed[queries], log_sums[queries]),
                    dropout_p=0.0,
                    is_causal=False,
                    attn_mask=part.bias,
                    scale=saved.scale,
                )
                for total, places, share in zip(totals, (queries, part.keys, part.keys), shares, strict=True):
                    total[places] += share[0].transpose(0, 1)
        of_sinks = None if sinks is None else -((sinks - log_sums).exp() * (gradient * mixed).sum(-1)).sum(0)
        return *totals, of_sinks, None, None
