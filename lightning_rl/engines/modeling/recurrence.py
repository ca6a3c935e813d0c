"""Linear attention over a tree of tokens, for Qwen3.5's gated delta rule.

Such a layer reads tokens in order and carries a state, so no mask can keep branches apart. Instead the tree is cut
into chains at its forks, and each chain starts from the state in which its parent's chain ended.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64
"""The rule's kernels pad a sequence to a multiple of this."""

Advance = Callable[[Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]]
"""(inputs [chains, tokens, width] that end in zeros, lengths, states [chains, size]) to outputs and the next states."""
Recur = Callable[[int, Advance, Tensor], Tensor]
"""(layer, its rule, inputs [tokens, width]) to outputs [tokens, width]."""


class Chains:
    """Nodes in depth-first order, cut into runs without a fork. Runs that can be computed together form a wave."""

    def __init__(self, depths: np.ndarray, kept: Iterable[int], device: torch.device) -> None:
        """`kept` are the places of nodes whose states are wanted afterwards."""
        self._depths, self._kept = depths.tolist(), list(kept)
        latest: dict[int, int] = {}
        parents = []  # None above the first node
        for node, depth in enumerate(self._depths):
            parents.append(latest.get(depth - 1))
            latest[depth] = node
        self._parents = parents
        firsts = {node for node, parent in enumerate(parents) if parent != node - 1}
        forks = {parent for node in firsts if (parent := parents[node]) is not None}
        cuts = sorted({*firsts, *(node + 1 for node in (*forks, *self._kept)), len(depths)})

        levels: dict[int | None, int] = {None: 0}  # by a chain's last node
        waves = defaultdict(list)
        for start, stop in pairwise(cuts):
            levels[stop - 1] = level = levels[parents[start]] + 1
            # Lengths within a factor of two go together, which bounds the padding.
            waves[level, ((stop - start - 1) // CHUNK).bit_length()].append(range(start, stop))
        self._waves = [waves[key] for key in sorted(waves)]

        grids, padding = [], len(depths)
        for wave in self._waves:
            starts, stops = np.array([(chain.start, chain.stop) for chain in wave]).T[..., None]
            grid = starts + np.arange((stops - starts).max())
            grids.append(np.where(grid < stops, grid, padding).ravel())
        layout = np.concatenate(grids)
        self._sizes = list(map(len, grids))
        self._lengths = [torch.tensor(list(map(len, wave)), device=device) for wave in self._waves]
        self._layout = torch.from_numpy(layout).to(device)
        self._places = torch.from_numpy(layout.argsort()[:padding]).to(device)

    def run(self, advance: Advance, inputs: Tensor, past: dict[int, Tensor]) -> tuple[Tensor, dict[int, Tensor]]:
        """The outputs, and the kept states by depth. `past` has those of the first node's ancestors."""
        states: dict[int, Tensor] = {}
        outputs = []
        parts = F.pad(inputs, [0, 0, 0, 1]).index_select(0, self._layout).split(self._sizes)

        def before(node: int) -> Tensor | None:
            if (parent := self._parents[node]) is not None:
                return states[parent]
            return past[self._depths[node] - 1] if self._depths[node] else None

        for wave, part, lengths in zip(self._waves, parts, self._lengths, strict=True):
            starts = [before(chain.start) for chain in wave]
            like = next((each for each in starts if each is not None), None)
            state = None if like is None else torch.stack([like * 0 if each is None else each for each in starts])
            mixed, state = advance(part.unflatten(0, (len(wave), -1)), lengths, state)
            outputs.append(mixed.flatten(0, 1))
            states |= zip((chain[-1] for chain in wave), state.unbind(), strict=True)
        kept = {self._depths[node]: states[node].clone() for node in self._kept}
        return torch.cat(outputs).index_select(0, self._places), kept


def recurrent_layers(model: Any) -> list[Any]:
    """Those that `take_trees` knows."""
    kinds = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")
    return [layer for layer in model.modules() if type(layer).__name__ in kinds]


def take_trees(layer: Any) -> None:
    """From now on the layer follows a `tree_recur` that the model is given, and reads a plain row without one."""
    layer.forward = partial(_forward, layer)


def _forward(layer: Any, hidden_states: Tensor, tree_recur: Recur | None = None, **options: Any) -> Tensor:
    if tree_recur is None:
        options.pop("tree_attend", None)
        return type(layer).forward(layer, hidden_states, **options)
    projections = (layer.in_proj_qkv, layer.in_proj_b, layer.in_proj_a)
    inputs = torch.cat([projection(hidden_states)[0] for projection in projections], -1)
    mixed, gates = tree_recur(layer.layer_idx, partial(_advance, layer), inputs), layer.in_proj_z(hidden_states)
    normed = layer.norm(mixed.reshape(-1, layer.head_v_dim), gates.reshape(-1, layer.head_v_dim))
    return layer.out_proj(normed.view_as(gates))


def _advance(layer: Any, inputs: Tensor, lengths: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """A state is the last few inputs, which the convolution reaches back to, and then the rule's memory."""
    chains, tokens, heads, reach = *inputs.shape[:2], layer.num_v_heads, layer.conv_kernel_size - 1
    sizes = [reach * layer.conv_dim, heads * layer.head_k_dim * layer.head_v_dim]
    recent, memory = (inputs.new_zeros(chains, sum(sizes)) if state is None else state).float().split(sizes, 1)
    projected, writing, forgetting = inputs.split([layer.conv_dim, heads, heads], -1)

    with torch.autocast(inputs.device.type, enabled=False):
        history = torch.cat([recent.unflatten(1, (reach, -1)).to(inputs.dtype), projected], 1)
        convolved = F.conv1d(history.mT, layer.conv1d.weight.to(inputs.dtype), groups=layer.conv_dim)
        query, key, value = F.silu(convolved).mT.split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
        query, key = (
            each.unflatten(2, (layer.num_k_heads, -1)).repeat_interleave(heads // layer.num_k_heads, 2)
            for each in (query, key)
        )
        # Padding neither writes nor forgets, so the memory stays as the chain's last token left it.
        is_token = (torch.arange(tokens, device=inputs.device) < lengths[:, None])[..., None]
        # transformers puts the kernel of flash-linear-attention under this name, where that is installed.
        mixed, memory = sys.modules[type(layer).__module__].torch_chunk_gated_delta_rule(
            query,
            key,
            value.unflatten(2, (heads, -1)).contiguous(),
            g=-layer.A_log.float().exp() * F.softplus(forgetting.float() + layer.dt_bias) * is_token,
            beta=writing.sigmoid() * is_token,
            initial_state=memory.unflatten(1, (heads, layer.head_k_dim, -1)).contiguous(),
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
    rows = torch.arange(chains, device=inputs.device)[:, None]
    recent = history[rows, lengths[:, None] + torch.arange(reach, device=inputs.device)]
    return mixed.flatten(2), torch.cat([recent.flatten(1).float(), memory.flatten(1)], 1)
