"""Attention in which a token sees only its ancestors in a tree, for any transformers model that lets it be replaced.

Queries are cut into blocks, and each block attends to just the keys that one of its queries can see. So no mask of
all tokens by all tokens ever exists, and the only kernel needed is SDPA, which has a backward pass on every device.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from lightning_rl.engines.modeling.loading import output_logits
from lightning_rl.engines.modeling.parts import language_model
from lightning_rl.engines.modeling.recurrence import Advance, Chains, Recur, recurrent_layers, take_trees

_NAME = "lightning_tree"
_UNSUPPORTED = ("softcap", "position_bias", "indices", "block_indices")
"""What some families ask of their attention, and ours would leave out."""

Attend = Callable[[int, Tensor, Tensor, Tensor, float | None, int | None, Tensor | None], Tensor]
"""(layer, query, key, value, scale, window, sinks), with tensors [heads, tokens, width], to [tokens, heads, width].

A head's sink is a score that takes part in every softmax, and has no value.
"""


@dataclass
class Block:
    """Consecutive queries in rows of equal length. Each row has just the keys that one of its queries can see."""

    queries: slice
    keys: Tensor  # [rows, k] places in the keys and values
    visible: Tensor  # [rows, q, k]
    query_depths: Tensor  # [rows, q]
    key_depths: Tensor  # [rows, k]
    _masks: dict[tuple[int | None, int], Tensor] = field(default_factory=dict)

    def within(self, window: int | None) -> Tensor:
        """`visible`, for a layer that looks only so far back."""
        if window is None:
            return self.visible
        return self.visible & (self.query_depths[:, :, None] - self.key_depths[:, None] < window)

    def _mask(self, window: int | None, copies: int, like: Tensor) -> Tensor:
        """What SDPA would make of `visible`, and keep for the backward pass, in every layer. Here they share it."""
        if (window, copies) not in self._masks:
            mask = torch.where(self.within(window), 0.0, -torch.inf)
            self._masks[window, copies] = mask.to(like.dtype).repeat(1, copies, 1)
        return self._masks[window, copies]

    def _gathered(self, states: Tensor) -> Tensor:
        """[groups, rows, k, width]. Tokens are picked along the first axis, which a CPU does over twice as fast."""
        return states.transpose(0, 1).index_select(0, self.keys.ravel()).transpose(0, 1).unflatten(1, self.keys.shape)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        key, value = self._gathered(key), self._gathered(value)
        query, heads, groups, width = query[:, self.queries], len(query), len(key), value.shape[-1]
        mask = self._mask(window, heads // groups, value)
        if sinks is not None:
            scale = scale or query.shape[-1] ** -0.5
            query, key, value = _with_sink_as_key(query, key, value, sinks / scale)
            mask = F.pad(mask, [0, 1])
        # Heads that share keys become more queries of one head: masked kernels on a GPU do not group by themselves.
        shape = (groups, heads // groups, *self.query_depths.shape, -1)
        folded = query.reshape(shape).transpose(1, 2).flatten(2, 3)  # [groups, rows, heads of a group * q, width]
        mixed = F.scaled_dot_product_attention(folded, key, value, attn_mask=mask[None], scale=scale)
        return mixed.unflatten(2, (heads // groups, -1)).permute(1, 3, 0, 2, 4)[..., :width].reshape(-1, heads, width)


def _with_sink_as_key(query: Tensor, key: Tensor, value: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One more key, which meets a head's score in a feature of its own. Fast kernels want eight features at a time."""
    query, key, value = F.pad(query, [0, 8]), F.pad(key, [0, 8, 0, 1]), F.pad(value, [0, 8, 0, 1])
    query[..., -1], key[..., -1, -1] = scores[:, None], 1
    return query, key, value


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, _: Any, **options: Any) -> tuple[Tensor, None]:
    attend: Attend = options["tree_attend"]
    if asked := [name for name in _UNSUPPORTED if options.get(name) is not None]:
        raise ValueError(f"it needs `{asked[0]}`")
    scale, window, sinks = (
        options.get("scaling"),
        options.get("sliding_window"),
        options.get("s_aux", options.get("sinks")),
    )
    return attend(module.layer_idx, query[0], key[0], value[0], scale, window, sinks)[None], None


AttentionInterface.register(_NAME, _attention)


def hidden_states(model: Any, tokens: Tensor, depths: Tensor, attend: Attend, recur: Recur | None = None) -> Tensor:
    """The last hidden state [tokens, width] of a model for which `use_tree_attention` returned None.

    Without `recur`, its recurrent layers read the tokens as one row.
    """
    inputs = {"input_ids": tokens[None], "position_ids": depths[None]}
    return language_model(model)(**inputs, use_cache=False, tree_attend=attend, tree_recur=recur).last_hidden_state[0]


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
    recurrent = recurrent_layers(model)
    known = {"full_attention", "sliding_attention", *(["linear_attention"] if recurrent else [])}
    if others := set(getattr(config, "layer_types", None) or []) - known:
        return f"it has {' and '.join(sorted(others))} layers"
    if getattr(config, "attn_logit_softcapping", None):
        return "it caps its attention scores"

    # Two branches of one root, laid end to end: the second must come out as it does alone.
    def ids(*values: int) -> Tensor:
        return torch.tensor(values, device=model.device)

    expected = model(input_ids=ids(1, 4, 5)[None], use_cache=False).logits[0].float()
    depths, branch = ids(0, 1, 2, 1, 2), ids(0, 1, 1, 2, 2)
    visible = (depths[:, None] >= depths) & ((branch[:, None] == branch) | (branch == 0))
    block = Block(slice(None), ids(0, 1, 2, 3, 4)[None], visible[None], depths[None], depths[None])
    body = language_model(model)  # a vision tower keeps its own attention
    original = body.config._attn_implementation
    chains = Chains(np.array(depths.tolist()), [], model.device)

    def recur(_: int, advance: Advance, inputs: Tensor) -> Tensor:
        return chains.run(advance, inputs, {})[0]

    for layer in recurrent:
        take_trees(layer)
    try:
        body.set_attn_implementation(_NAME)
        hidden = hidden_states(model, ids(1, 2, 3, 4, 5), depths, lambda _, *rest: block.attend(*rest), recur)
        error = (output_logits(model, hidden)[[0, 3, 4]] - expected).abs().mean() / expected.std()
        if error < (1e-4 if model.dtype == torch.float32 else 0.1):
            return None
        reason = "its output changes when tokens are packed"
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as failure:
        reason = f"its attention cannot be replaced ({failure})"
    body.set_attn_implementation(original)
    return reason
