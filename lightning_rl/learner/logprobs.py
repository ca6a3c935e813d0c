"""The log-probability of each sampled token of a packed tree."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lightning_rl.learner.packing import Tree
from lightning_rl.modeling.attention import Attend, Block, hidden_states
from lightning_rl.modeling.loading import output_logits
from lightning_rl.records import Sample

BLOCK_TOKENS = {"cpu": 128, "mps": 512, "cuda": 1024}
TILE_LOGITS = 2**26
"""The most logits that exist at once: 256 MB."""


def sampled_logprobs(
    model: Any, tree: Tree, samples: list[Sample], branching: bool, entropy_gradient: bool = False
) -> tuple[Tensor, Tensor]:
    """Log-probabilities and entropies, one per sampled token, in the order of `tree.samples`.

    The entropies carry gradient only if asked to, since that keeps a second tensor the size of the logits.
    """
    device = model.device
    tokens, depths = torch.tensor(tree.tokens, device=device), torch.tensor(tree.depths, device=device)
    if branching:
        hidden = hidden_states(model, tokens, depths, _ancestors_only(tree, depths))
    else:
        hidden = model.base_model(input_ids=tokens[None], use_cache=False).last_hidden_state[0]

    calls = [samples[place] for place in tree.samples]
    targets = torch.tensor([token for call in calls for token in call.response_ids], device=device)
    temperatures = [call.temperature for call in calls for _ in call.response_ids]
    # Calls that went the same way share a row of logits, unless they were sampled at different temperatures.
    distinct: dict[tuple[int, float], int] = {}
    keys = zip(tree.predictors, temperatures, strict=True)
    rows = torch.tensor([distinct.setdefault(key, len(distinct)) for key in keys], device=device)
    hidden = hidden[[node for node, _ in distinct]]
    divisors = torch.tensor([temperature for _, temperature in distinct], device=device)

    def tile(part: slice, own_rows: Tensor, own_targets: Tensor) -> tuple[Tensor, Tensor]:
        distribution = (output_logits(model, hidden[part]) / divisors[part, None]).log_softmax(-1)
        measured = distribution if entropy_gradient else distribution.detach()
        entropy = -(measured.exp() * measured).sum(-1)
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
    return logprobs, entropies if entropy_gradient else entropies.detach()


def _ancestors_only(tree: Tree, depths: Tensor) -> Attend:
    ends = torch.tensor(tree.ends, device=depths.device)
    nodes = torch.arange(len(ends), device=depths.device)
    size = BLOCK_TOKENS[depths.device.type]
    # In depth-first order, a block sees only itself and the ancestors of its first token.
    parts = [
        (slice(start, start + size), nodes[(nodes < start + size) & (ends > start)])
        for start in range(0, len(nodes), size)
    ]

    def attend(_: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        outputs = []
        for part, keys in parts:
            queries = nodes[part, None]
            block = Block(part, keys, (keys <= queries) & (queries < ends[keys]), depths[part], depths[keys])
            outputs.append(block.attend(query, key, value, scale, window))
        return torch.cat(outputs)

    return attend
