"""Tree attention on any device. A block's mask is made when it is needed, and made again in the backward pass."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lightning_rl.engines.modeling.attention import Block
from lightning_rl.learning.learner.attention.mask import Attention, TreeMask

BLOCK_QUERIES = 256


def kernel(mask: TreeMask) -> Attention:
    blocks = [(queries, by_some.nonzero()[:, 0]) for queries, by_some, _ in mask.blocks(BLOCK_QUERIES)]

    def one_block(queries: slice, keys: Tensor, scale: float | None, sinks: Tensor | None, *tensors: Tensor) -> Tensor:
        visible = mask.dense(queries, keys)
        block = Block(queries, keys[None], visible[None], mask.query_depths[None, queries], mask.depths[None, keys])
        query, key, value = (tensor.transpose(0, 1) for tensor in tensors)
        return block.attend(query, key, value, scale, None, sinks)

    def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None, sinks: Tensor | None = None) -> Tensor:
        arguments = (scale, sinks, query, key, value)
        return torch.cat([checkpoint(one_block, *own, *arguments, use_reentrant=False) for own in blocks])

    return attend
