"""Muon (Jordan et al., 2024) for LoRA's matrices: an update moves a matrix equally far in each of its directions.

From the same replies it learns far more than AdamW does, which is what counts where each is seen once or twice.
torch's own takes the matrices one by one in bfloat16, which on a CPU costs a fifth of an update.
"""

import math
from collections import defaultdict
from typing import Any

import peft
import torch
from torch import Tensor

MOMENTUM = "momentum"
"""The name of its state in a checkpoint."""
MEMORY = 0.7
A_STEP, B_STEP = 0.038, 0.05
"""An update's root mean square: for A times the root of the model's width, for B as a share of the model's weights."""


def orthogonalised(matrices: Tensor) -> Tensor:
    """A stack of wide matrices, with their singular values brought near 1 by Newton-Schulz steps."""
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(5):
        gram = matrices @ matrices.mT
        matrices = 3.4445 * matrices + (-4.775 * gram + 2.0315 * gram @ gram) @ matrices
    return matrices


class Muon(torch.optim.Optimizer):
    """`steps` gives each matrix the root mean square of its updates, at a rate of 1."""

    def __init__(self, steps: dict[Tensor, float]) -> None:
        super().__init__(list(steps), {"lr": 1.0})
        self._steps = steps

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        by_shape: dict[torch.Size, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for matrix in self._steps:
            if matrix.grad is not None:
                momentum = self.state[matrix].setdefault(MOMENTUM, torch.zeros_like(matrix))
                by_shape[matrix.shape].append(
                    (matrix, matrix.grad.lerp(momentum.lerp_(matrix.grad, 1 - MEMORY), MEMORY))
                )
        for (rows, columns), pairs in by_shape.items():
            stack = torch.stack([direction for _, direction in pairs])
            updates = orthogonalised(stack) if rows <= columns else orthogonalised(stack.mT).mT
            rate = self.param_groups[0]["lr"] * math.sqrt(max(rows, columns))
            for (matrix, _), update in zip(pairs, updates, strict=True):
                matrix.sub_(update, alpha=rate * self._steps[matrix])


def lora_steps(model: Any, weight_size: float) -> dict[Tensor, float]:
    """Sizes at which an update changes any model by a like share. Empty unless only LoRA's A and B are trained."""
    width, steps = model.config.get_text_config().hidden_size, {}
    for layer in model.modules():
        if type(layer) is peft.tuners.lora.Linear:
            for name, scaling in layer.scaling.items():
                steps[layer.lora_A[name].weight] = A_STEP / math.sqrt(width)
                steps[layer.lora_B[name].weight] = B_STEP * weight_size / scaling
    trained = sum(".lora_" in name for name, _ in model.named_parameters())
    return steps if len(steps) == trained else {}
