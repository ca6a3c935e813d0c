"""Attention over a prefix tree, with a backward pass, in memory that is linear in the tree's size."""

from typing import Any

import torch
from torch import Tensor

from lightning_rl.engines.modeling.attention import head_shapes
from lightning_rl.learning.learner.attention import cpu, flex, portable
from lightning_rl.learning.learner.attention.mask import Kernel, TreeMask
from lightning_rl.system.logs import log

FAST_KERNELS: dict[str, Kernel] = {"cpu": cpu.kernel, "cuda": flex.kernel}


def choose_kernel(model: Any, device: torch.device, dtype: torch.dtype) -> Kernel:
    """The device's fast one, if it runs on heads like the model's and agrees with the portable one."""
    fast = FAST_KERNELS.get(device.type, portable.kernel)
    try:
        has_sinks = any(name.endswith(".sinks") for name, _ in model.named_parameters())
        for shapes in set(head_shapes(model).values()):
            ours, expected = (_trial(kernel, shapes, has_sinks, device, dtype) for kernel in (fast, portable.kernel))
            if not (ours - expected).norm() < 0.05 * expected.norm():
                raise ValueError("its result is wrong")
    except Exception as error:  # a compiler can fail in any way
        log.warning(f"The learner uses slower attention, since the fast kernel failed on this model: {error}")
        return portable.kernel
    return fast


@torch.enable_grad()
def _trial(
    kernel: Kernel, shapes: tuple[torch.Size, ...], has_sinks: bool, device: torch.device, dtype: torch.dtype
) -> Tensor:
    """The result and the gradients for two branches of 100 tokens, after a trunk of 300."""
    ends = torch.tensor([200] * 300 + [100] * 100 + [200] * 100, device=device)
    depths = torch.tensor([*range(400), *range(300, 400)], device=device)
    random = torch.Generator().manual_seed(0)
    query, key, value = (
        torch.randn(tokens, *shape, generator=random).to(device, dtype).requires_grad_()
        for tokens, shape in zip((200, 500, 500), shapes, strict=True)
    )
    sinks = torch.linspace(5, 8, query.shape[1]).to(device, dtype) if has_sinks else None  # enough to matter
    mixed = kernel(TreeMask.of(ends, depths, 200, None))(query, key, value, None, sinks)
    gradients = torch.autograd.grad(mixed.square().sum(), (query, key, value))
    return torch.cat([each.flatten().float() for each in (mixed.detach(), *gradients)])
