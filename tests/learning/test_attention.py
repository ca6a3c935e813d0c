"""Each kernel of tree attention, against a dense mask that is made from each node's parent."""

from random import Random

import pytest
import torch
import torch.nn.functional as F

from lightning_rl.learning.learner import attention
from lightning_rl.learning.learner.attention import cpu, flex, portable
from lightning_rl.learning.learner.attention.mask import TreeMask
from support.reference import learner_for, relative_error

trees = pytest.mark.parametrize(("seed", "window"), [(0, None), (1, None), (2, 5), (3, 400)])
PAST, QUERIES = 700, 330


def masks(seed, window):
    """A trunk, then queries that now and then go back to an ancestor. As vectors, and dense."""
    random, path, depths, size = Random(seed), [], [], PAST + QUERIES
    dense, ends = torch.zeros(size, size, dtype=torch.bool), torch.zeros(size, dtype=torch.long)
    for node in range(size):
        if node > PAST and random.random() < 0.02:
            del path[-random.randint(1, 90) :]
        depths.append(len(path))
        path.append(node)
        dense[node, path[-(window or size) :]], ends[path] = True, node + 1
    return TreeMask.of(ends - PAST, torch.tensor(depths), QUERIES, window), dense[PAST:]


@trees
@pytest.mark.parametrize("kernel", [cpu.kernel, portable.kernel], ids=["cpu", "portable"])
def test_a_kernel_gives_the_result_and_gradients_of_the_dense_mask(kernel, seed, window):
    torch.manual_seed(seed)
    mask, dense = masks(seed, window)
    shapes = [(QUERIES, 4, 16), (PAST + QUERIES, 2, 16), (PAST + QUERIES, 2, 16)]
    tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]
    heads_first = (each.transpose(0, 1) for each in tensors)
    expected = F.scaled_dot_product_attention(*heads_first, dense, scale=0.3, enable_gqa=True).transpose(0, 1)
    ours, weights = kernel(mask)(*tensors, 0.3), torch.randn(shapes[0])
    assert relative_error(ours, expected) < 1e-5
    for pair in zip(*(torch.autograd.grad(each, tensors, weights) for each in (ours, expected)), strict=True):
        assert relative_error(*pair) < 1e-5


def with_sinks(query, key, value, sinks, dense):
    scores = torch.einsum("qhw,khw->hqk", query, key.repeat_interleave(2, 1)).mul(0.3).masked_fill(~dense, -torch.inf)
    shares = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], -1).softmax(-1)[..., :-1]
    return torch.einsum("hqk,khw->qhw", shares, value.repeat_interleave(2, 1))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("kernel", [cpu.kernel, portable.kernel, flex.kernel], ids=["cpu", "portable", "flex"])
def test_a_kernel_gives_attention_sinks_their_share(kernel, window, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(flex, "_compiled", lambda: flex.flex_attention)
    mask, dense = masks(0, window)
    has_backward = kernel is not flex.kernel  # on a CPU
    tensors = [torch.randn(QUERIES, 4, 16), *torch.randn(2, PAST + QUERIES, 2, 16), torch.tensor([-1.0, 2, 5, 8])]
    tensors = [each.clone().requires_grad_(has_backward) for each in tensors]
    ours, expected = kernel(mask)(*tensors[:3], 0.3, tensors[3]), with_sinks(*tensors, dense)
    assert relative_error(ours, expected) < 1e-5
    if has_backward:
        weights = torch.randn_like(ours)
        for pair in zip(*(torch.autograd.grad(each, tensors, weights) for each in (ours, expected)), strict=True):
            assert relative_error(*pair) < 1e-5


@trees
def test_flex_attentions_mask_function_and_lists_of_blocks_make_the_dense_mask(seed, window):
    mask, dense = masks(seed, window)
    blocks = flex.block_mask(mask)
    queries, keys = blocks.seq_lengths
    expected = F.pad(dense, [0, keys - dense.shape[1], 0, queries - dense.shape[0]])
    by_function = blocks.mask_mod(0, 0, torch.arange(queries)[:, None], torch.arange(keys))
    assert torch.equal(by_function, expected)

    def covered(counts, places):
        flags = torch.zeros(places.shape[2:], dtype=torch.bool)
        for row, count in enumerate(counts[0, 0]):
            flags[row, places[0, 0, row, :count]] = True
        return flags.repeat_interleave(flex.BLOCK, 0).repeat_interleave(flex.BLOCK, 1)

    partial = covered(blocks.kv_num_blocks, blocks.kv_indices)
    whole = covered(blocks.full_kv_num_blocks, blocks.full_kv_indices)
    assert torch.equal(whole | (partial & by_function), expected) and not (whole & partial).any()
    assert whole.any() or window


def test_a_fast_kernel_that_is_wrong_is_not_used(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setitem(attention.FAST_KERNELS, "cpu", lambda mask: cpu.kernel(TreeMask(**vars(mask) | {"window": 50})))
    assert learner_for(tiny_model(), tmp_path).policy.kernel is portable.kernel
