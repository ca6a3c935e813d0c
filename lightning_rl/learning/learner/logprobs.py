"""The log-probability of each sampled token of a packed tree."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lightning_rl.engines.modeling.attention import Block, hidden_states
from lightning_rl.engines.modeling.loading import output_logits
from lightning_rl.learning.learner.packing import Tree

BLOCK_TOKENS = {"cpu": 128, "mps": 512, "cuda": 1024}
TILE_LOGITS = 2**26
"""The most logits that exist at once: 256 MB."""
KEPT_MASK_PAIRS = 2**24


def sampled_logprobs(model: Any, tree: Tree, branching: bool, with_entropy: bool) -> tuple[Tensor, Tensor | None]:
    """Log-probabilities and entropies, one per token of the replies, in the order of `tree.samples`.

    The entropies come only if asked for, since they keep a second tensor the size of the logits.
    """
    device = model.device
    if branching:
        hidden = _tree_states(model, tree)
    else:
        row = torch.tensor([tree.tokens], device=device)
        hidden = model.base_model(input_ids=row, use_cache=False).last_hidden_state[0]

    targets = torch.tensor([token for call in tree.samples for token in call.response_ids], device=device)
    temperatures = [call.temperature for call in tree.samples for _ in call.response_ids]
    # Calls that went the same way share a row of logits, unless they were sampled at different temperatures.
    distinct: dict[tuple[int, float], int] = {}
    keys = zip(tree.predictors, temperatures, strict=True)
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


def _tree_states(model: Any, tree: Tree) -> Tensor:
    """The last hidden state of every node.

    A trunk is computed for the first of its trees. Each but the last then sees a detached copy, which gathers gradient,
    and the last one's backward pass takes the sum through the trunk. So every tree that is given gradient needs one.
    """
    trunk, size = tree.trunk, len(tree.tokens)
    if trunk is None or not torch.is_grad_enabled():
        return _run(model, tree, 0, size, {})["hidden"]
    if not trunk.states:
        trunk.states = _run(model, tree, 0, trunk.length, {})
        trunk.copies = {name: state.detach().requires_grad_() for name, state in trunk.states.items()}
    trunk.waiting -= 1
    past = trunk.copies
    if not trunk.waiting:
        past, copies, trunk.states, trunk.copies = trunk.states, trunk.copies, {}, {}
        for name, state in past.items():
            if state.requires_grad and (gathered := copies[name].grad) is not None:
                state.register_hook(gathered.add)
    return torch.cat([past["hidden"], _run(model, tree, trunk.length, size, past)["hidden"]])


def _run(model: Any, tree: Tree, first: int, stop: int, past: dict[str, Tensor]) -> dict[str, Tensor]:
    """The last hidden state of the nodes from `first` to `stop`. A trunk's keys and values come too, as a `past`."""
    tokens, depths, ends = torch.tensor([tree.tokens, tree.depths, tree.ends], device=model.device)[:, :stop]
    nodes, size = torch.arange(stop, device=model.device), BLOCK_TOKENS[model.device.type]
    # In depth-first order, a block sees only itself and the ancestors of its first token.
    parts = {start: nodes[(nodes < start + size) & (ends > start)] for start in range(first, stop, size)}

    def blocks() -> Iterator[Block]:
        for start, keys in parts.items():
            own = nodes[start : start + size]
            visible = (keys <= own[:, None]) & (own[:, None] < ends[keys])
            yield Block(slice(start - first, start - first + size), keys, visible, depths[own], depths[keys])

    # Masks grow with the square of a call's length, so only small ones are kept from one layer to the next.
    kept = list(blocks()) if size * sum(map(len, parts.values())) <= KEPT_MASK_PAIRS else None
    states: dict[str, Tensor] = {}
    recording = stop < len(tree.tokens)

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
        if past:
            key, value = torch.cat([past[f"key {layer}"], key], 1), torch.cat([past[f"value {layer}"], value], 1)
        elif recording:
            states[f"key {layer}"], states[f"value {layer}"] = key, value
        return torch.cat([block.attend(query, key, value, *options) for block in kept or blocks()])

    result = {"hidden": hidden_states(model, tokens[first:], depths[first:], attend), **states}
    # Checkpointing keeps `attend` in the graph, and calls it again. It must not hold the graph's own tensors.
    recording, states = False, {}
    return result
