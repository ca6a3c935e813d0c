"""The log-probability of each token of some replies, from the hidden states that predict them."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lightning_rl.engines.modeling.loading import output_logits
from lightning_rl.records import Sample

TILE_LOGITS = 2**26
"""The most logits that exist at once: 256 MB."""


def sampled_logprobs(
    model: Any, samples: list[Sample], hidden: Tensor, predictors: list[int], with_entropy: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Log-probabilities and entropies, one per token of the replies. `predictors` has each token's row in `hidden`.

    The entropies come only if asked for, since they keep a second tensor the size of the logits.
    """
    device = hidden.device
    targets = torch.tensor([token for call in samples for token in call.response_ids], device=device)
    temperatures = [call.temperature for call in samples for _ in call.response_ids]
    # Calls that went the same way share a row of logits, unless they were sampled at different temperatures.
    distinct: dict[tuple[int, float], int] = {}
    keys = zip(predictors, temperatures, strict=True)
    rows = torch.tensor([distinct.setdefault(key, len(distinct)) for key in keys], device=device)
    hidden = hidden[[node for node, _ in distinct]]
    divisors = torch.tensor([temperature for _, temperature in distinct], device=device)
    scaled = any(temperature != 1 for _, temperature in distinct)

    def tile(part: slice, own_rows: Tensor, own_targets: Tensor) -> tuple[Tensor, Tensor]:
        logits = output_logits(model, hidden[part])
        distribution = (logits / divisors[part, None] if scaled else logits).log_softmax(-1)
        del logits
        entropy = -(distribution.exp() * distribution).sum(-1) if with_entropy else torch.zeros_like(divisors[part])
        return distribution[own_rows, own_targets], entropy[own_rows]

    size = max(1, TILE_LOGITS // model.get_output_embeddings().weight.shape[0])
    logprobs, entropies = torch.zeros(len(rows), device=device), torch.zeros(len(rows), device=device)
    for start in range(0, len(distinct), size):
        inside = (rows >= start) & (rows < start + size)
        arguments = (slice(start, start + size), rows[inside] - start, targets[inside])
        # Every tile but the last is forgotten, and computed again in the backward pass.
        last = start + size >= len(distinct)
        logprobs[inside], entropies[inside] = (
            tile(*arguments) if last else checkpoint(tile, *arguments, use_reentrant=False)
        )
    return logprobs, entropies if with_entropy else None
