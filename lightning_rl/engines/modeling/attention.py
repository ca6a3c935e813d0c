"""Attention in which a token sees only its ancestors in a tree, for any transformers model that lets it be replaced.

Queries are cut into blocks, and each block attends to just the keys that one of its queries can see. So no mask of
all tokens by all tokens ever exists, and the only kernel needed is SDPA, which has a backward pass on every device.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from lightning_rl.engines.modeling.loading import output_logits
from lightning_rl.engines.modeling.parts import language_model

_NAME = "lightning_tree"

Attend = Callable[[int, Tensor, Tensor, Tensor, float | None, int | None], Tensor]
"""(layer, query, key, value, scale, sliding window), with tensors [heads, tokens, width], to [tokens, heads, width]."""


@dataclass
class Block:
    """Consecutive queries, with just the keys that one of them can see."""

    queries: slice
    keys: Tensor  # [k] places in the keys and values
    visible: Tensor  # [q, k]
    query_depths: Tensor  # [q]
    key_depths: Tensor  # [k]
    _masks: dict[tuple[int | None, int], Tensor] = field(default_factory=dict)

    def _mask(self, window: int | None, copies: int, like: Tensor) -> Tensor:
        """What SDPA would make of `visible`, and keep for the backward pass, in every layer. Here they share it."""
        if (window, copies) not in self._masks:
            visible = self.visible
            if window is not None:
                visible = visible & (self.query_depths[:, None] - self.key_depths < window)
            self._masks[window, copies] = torch.where(visible, 0.0, -torch.inf).to(like.dtype).repeat(copies, 1)
        return self._masks[window, copies]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        query, key, value = query[:, self.queries], key.index_select(1, self.keys), value.index_select(1, self.keys)
        heads, groups = len(query), len(key)
        # Heads that share keys become more queries of one head: masked kernels on a GPU do not group by themselves.
        folded = query.reshape(1, groups, -1, query.shape[-1])
        mask = self._mask(window, heads // groups, value)
        mixed = F.scaled_dot_product_attention(folded, key[None], value[None], attn_mask=mask, scale=scale)
        return mixed.reshape(heads, -1, value.shape[-1]).transpose(0, 1)


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, _: Any, **options: Any) -> tuple[Tensor, None]:
    attend: Attend = options["tree_attend"]
    mixed = attend(module.layer_idx, query[0], key[0], value[0], options.get("scaling"), options.get("sliding_window"))
    return mixed[None], None


AttentionInterface.register(_NAME, _attention)


def hidden_states(model: Any, tokens: Tensor, depths: Tensor, attend: Attend) -> Tensor:
    """The last hidden state [tokens, width] of a model for which `use_tree_attention` returned None."""
    inputs = {"input_ids": tokens[None], "position_ids": depths[None]}
    return language_model(model)(**inputs, use_cache=False, tree_attend=attend).last_hidden_state[0]


@torch.no_grad()
def head_shapes(model: Any) -> dict[int, tuple[torch.Size, ...]]:
    """By layer, the [heads, width] of a token's query, key and value."""
    shapes = {}

    def measure(layer: int, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
        shapes[layer] = tuple(each[:, 0].shape for each in (query, key, value))
        return query.new_zeros(1, len(query), value.shape[-1])

    zero = torch.tensor([0], device=model.device)
    hidden_states(model, zero, zero, measure)
    return shapes


@torch.no_grad()
def use_tree_attention(model: Any) -> str | None:
    """Switches the model to tree attention, or leaves it as it was and says why that would be wrong."""
    config = model.config.get_text_config()
    if others := set(getattr(config, "layer_types", None) or []) - {"full_attention", "sliding_attention"}:
        return f"it has {' and '.join(sorted(others))} layers"
    if getattr(config, "attn_logit_softcapping", None):
        return "it caps its attention scores"

    # Two branches of one root, laid end to end: the second must come out as it does alone.
    def ids(*values: int) -> Tensor:
        return torch.tensor(values, device=model.device)

    expected = model(input_ids=ids(1, 4, 5)[None], use_cache=False).logits[0].float()
    depths, branch = ids(0, 1, 2, 1, 2), ids(0, 1, 1, 2, 2)
    visible = (depths[:, None] >= depths) & ((branch[:, None] == branch) | (branch == 0))
    block = Block(slice(None), ids(0, 1, 2, 3, 4), visible, depths, depths)
    body = language_model(model)  # a vision tower keeps its own attention
    original = body.config._attn_implementation
    try:
        body.set_attn_implementation(_NAME)
        hidden = hidden_states(model, ids(1, 2, 3, 4, 5), depths, lambda _, *rest: block.attend(*rest))
        error = (output_logits(model, hidden)[[0, 3, 4]] - expected).abs().mean() / expected.std()
        if error < (1e-4 if model.dtype == torch.float32 else 0.1):
            return None
        reason = "its output changes when tokens are packed"
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as failure:
        reason = f"its attention cannot be replaced ({failure})"
    body.set_attn_implementation(original)
    return reason
