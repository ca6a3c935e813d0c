"""A frozen head's float32 logits by kernels that are several times as fast as plain float32.

They may round their inputs: to TF32 on a GPU, and to bfloat16 on a CPU. A bfloat16 model's logits lose nothing by that.
Their gradient may be rounded, as it is in every other layer of such a model.
"""

from typing import Any

import torch
from torch import Tensor


def suits(head: Any, hidden: Tensor) -> bool:
    is_plain = type(head) is torch.nn.Linear and head.bias is None and not head.weight.requires_grad
    return is_plain and hidden.dtype == torch.bfloat16


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Rounding is allowed for this product alone: it would spoil the positions of rotary embeddings."""
    on_gpu, on_cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    kernels, switch, value = (on_gpu, "allow_tf32", True) if left.is_cuda else (on_cpu, "fp32_precision", "bf16")
    before = getattr(kernels, switch)
    setattr(kernels, switch, value)
    try:
        return left @ right
    finally:
        setattr(kernels, switch, before)


class Logits(torch.autograd.Function):
    """Of hidden states and the head's weight, both in float32."""

    @staticmethod
    def forward(saved: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        saved.weight = weight
        return _product(hidden, weight.T)

    @staticmethod
    def backward(saved: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _product(gradient, saved.weight), None
