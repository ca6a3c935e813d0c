"""A frozen head's float32 logits on a GPU's tensor cores, which are several times as fast as its plain float32.

They round their inputs to TF32, which holds any bfloat16 exactly. So a bfloat16 model's logits lose nothing.
"""

from typing import Any

import torch
from torch import Tensor


def suits(head: Any, hidden: Tensor) -> bool:
    is_plain = type(head) is torch.nn.Linear and head.bias is None and not head.weight.requires_grad
    return is_plain and hidden.is_cuda and hidden.dtype == torch.bfloat16


def _product(left: Tensor, right: Tensor) -> Tensor:
    """TF32 is allowed for this product alone: it would round the positions of rotary embeddings."""
    matmul = torch.backends.cuda.matmul
    before, matmul.allow_tf32 = matmul.allow_tf32, True
    try:
        return left @ right
    finally:
        matmul.allow_tf32 = before


class Logits(torch.autograd.Function):
    """Of hidden states and the head's weight, both in float32."""

    @staticmethod
    def forward(saved: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        saved.weight = weight
        return _product(hidden, weight.T)

    @staticmethod
    def backward(saved: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _product(gradient, saved.weight), None
