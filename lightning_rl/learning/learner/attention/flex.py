"""Tree attention on CUDA, by FlexAttention."""

from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from lightning_rl.learning.learner.attention.mask import Attention, TreeMask

BLOCK = 128
MOST_KERNELS = 64
"""A shape of head takes two: with gradient and without. Past torch's own limit of 8 it would hold every score."""


def _padded(tensor: Tensor) -> Tensor:
    """To whole blocks, at least two, and in order in memory: the compiler makes another kernel for each exception."""
    size = max(2, -(-len(tensor) // BLOCK)) * BLOCK
    return F.pad(tensor, [0, 0] * (tensor.ndim - 1) + [0, size - len(tensor)]).flatten().view(size, *tensor.shape[1:])


def block_mask(mask: TreeMask) -> BlockMask:
    """Made from the vectors, since `create_block_mask` would try every pair. No query sees the padding."""
    vectors = (mask.starts, mask.ends, mask.depths, mask.query_depths)
    starts, ends, depths, query_depths = (_padded(each.int()) for each in vectors)
    reaches = depths + mask.window

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (starts[key] <= query) & (query < ends[key]) & (query_depths[query] < reaches[key])

    used, whole = ends.new_zeros((2, len(query_depths) // BLOCK, len(ends) // BLOCK), dtype=torch.bool)
    for row, (queries, by_some, by_all) in enumerate(mask.blocks(BLOCK)):
        used[row] = _padded(by_some).view(-1, BLOCK).any(1)
        whole[row] = _padded(by_all).view(-1, BLOCK).all(1) & (queries.stop - queries.start == BLOCK)

    def listed(flags: Tensor) -> tuple[Tensor, Tensor]:
        """For each row, how many are set, and their places first."""
        ones = flags.int()[None, None]
        return ones.sum(-1).int(), ones.argsort(dim=-1, descending=True, stable=True).int()

    return BlockMask.from_kv_blocks(*listed(used & ~whole), *listed(whole), BLOCK_SIZE=BLOCK, mask_mod=sees)


@cache
def _compiled() -> Any:
    from torch._dynamo import config as compiler
    from torch.fx.experimental import _config as shapes

    compiled = torch.compile(flex_attention, dynamic=True, fullgraph=True)

    def run(query: Tensor, key: Tensor, value: Tensor, scale: float | None, **options: Any) -> Any:
        options["scale"] = query.shape[-1] ** -0.5 if scale is None else scale
        options["kernel_options"] = {"IS_DIVISIBLE": True}  # of sizes that vary it cannot tell, and would check bounds
        # With duck shapes, sizes that happen to be equal in the first call get a kernel of their own.
        with compiler.patch(recompile_limit=MOST_KERNELS), shapes.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            return compiled(query, key, value, **options)

    return run


def kernel(mask: TreeMask) -> Attention:
    blocks = block_mask(mask)

    def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None, sinks: Tensor | None = None) -> Tensor:
        tensors = (_padded(tensor).transpose(0, 1)[None] for tensor in (query, key, value))
        run = partial(_compiled(), *tensors, block_mask=blocks, scale=scale, enable_gqa=True)
        with torch.autocast(query.device.type, enabled=False):
            if sinks is None:
                return run()[0].transpose(0, 1)[: len(query)]
            mixed, found = run(return_aux=AuxRequest(lse=True))
        shares = (found.lse[0].T[: len(query)] - sinks).sigmoid()  # of each softmax, what its sink leaves
        return (mixed[0].transpose(0, 1)[: len(query)] * shares[..., None]).to(query.dtype)

    return attend
