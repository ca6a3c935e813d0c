"""Runs new tokens through the model against the cache, each with its own LoRA adapter."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count, groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from lightning_rl.engines.embedded import in_place
from lightning_rl.engines.embedded.blocks import blocks_of
from lightning_rl.engines.modeling.attention import head_shapes, hidden_states, use_tree_attention
from lightning_rl.engines.modeling.loading import load_model, output_logits
from lightning_rl.engines.modeling.recurrence import recurrent_layers
from lightning_rl.engines.modeling.vision import Placed, Run, Vision
from lightning_rl.errors import InputError
from lightning_rl.records import Json


@dataclass(eq=False)
class Adapter:
    """A LoRA adapter's weights, ready to be added to the output of the linear layers."""

    path: str
    factors: dict[str, tuple[Tensor, Tensor]]  # by layer name: [in, rank] and [rank, out], with the scale folded in
    serial: int = field(default_factory=count().__next__)  # names its part of the cache


@dataclass
class Piece:
    """A sequence's new tokens, which are the end of its path."""

    adapter: Adapter | None
    tokens: list[int]
    path: list[int]
    images: list[Placed] = field(default_factory=list)

    @property
    def depths(self) -> range:
        return range(len(self.path) - len(self.tokens), len(self.path))


def _product(layer: torch.nn.Linear) -> Callable[[Tensor], Tensor]:
    """The layer's own arithmetic, by the fastest kernel that gives the same answer.

    Decoding on a CPU waits for the weights to come from memory. Most were published in 16 bits, and FBGEMM can read
    them at that size while it computes in float32. That is why adapters are not merged: the sum would need 32 bits.
    """
    weight, kernels = layer.weight.detach(), torch.ops.quantized
    usable = weight.is_cpu and weight.dtype == torch.float32 and torch.backends.quantized.engine in ("x86", "fbgemm")
    # bfloat16's tiniest values lose bits in float16, but less than float32 rounds off a weight near 1.
    if usable and hasattr(kernels, "linear_prepack_fp16") and (weight - weight.half()).abs_().max() <= 2**-25:
        packed = kernels.linear_prepack_fp16(weight, layer.bias)
        return lambda inputs: kernels.linear_dynamic_fp16(inputs, packed)
    return partial(torch.nn.functional.linear, weight=layer.weight, bias=layer.bias)


class CachedModel:
    """A model with the keys, values and last hidden state of each token that has a slot in the cache."""

    def __init__(
        self, name: str, device: torch.device, dtype: torch.dtype, cache_bytes: float, image_options: Json | None = None
    ) -> None:
        self._model = load_model(name, device, dtype)
        if reason := "it has linear attention" if recurrent_layers(self._model) else use_tree_attention(self._model):
            raise InputError(f"The embedded engine cannot serve {name}: {reason}. Use --engine vllm.")
        self.config = self._model.config.get_text_config()
        self.generation_config = self._model.generation_config
        self._linears = {name: layer for name, layer in self._model.named_modules() if type(layer) is torch.nn.Linear}
        self._adapter_rows: list[tuple[Adapter, slice]] = []  # of the pass that is running
        self._take_over_linears()
        self.vision = Vision(self._model, name, image_options or {})

        measured = head_shapes(self._model)
        heads_per_key = max(query[0] // key[0] for query, key, _ in measured.values())
        self._reads_in_place = in_place.suits(device, dtype, heads_per_key)
        shapes = {layer: own[1:] for layer, own in measured.items()}  # of keys and values
        width = self._model.get_output_embeddings().in_features
        per_token = width + sum(shape.numel() for pair in shapes.values() for shape in pair)
        self.capacity = min(int(cache_bytes) // (per_token * dtype.itemsize), 2**20)
        empty = partial(torch.empty, device=device, dtype=dtype)
        self._layers = {  # as [heads, slots, width], with each slot's heads together in memory
            layer: [empty(self.capacity, *shape).transpose(0, 1) for shape in pair] for layer, pair in shapes.items()
        }
        self._hidden = empty(self.capacity, width)  # so a prompt that is wholly cached needs no pass at all

    def _ints(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self._model.device)

    def _take_over_linears(self) -> None:
        for name, layer in self._linears.items():
            layer.forward = partial(self._adapted, name, _product(layer))  # type: ignore[method-assign]

    def _adapted(self, name: str, product: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        outputs = product(inputs)
        for adapter, rows in self._adapter_rows:
            if factors := adapter.factors.get(name):
                outputs[0, rows].addmm_(inputs[0, rows] @ factors[0], factors[1])
        return outputs

    def run(self, pieces: list[Piece]) -> None:
        """Fills the slots of the pieces' new tokens."""
        pieces = sorted(pieces, key=lambda piece: (id(piece.adapter), piece.path))
        tokens: list[int] = []
        adapter_rows = []
        for adapter, its_pieces in groupby(pieces, lambda piece: piece.adapter):
            start = len(tokens)
            tokens += [token for piece in its_pieces for token in piece.tokens]
            if adapter:
                adapter_rows.append((adapter, slice(start, len(tokens))))
        slots = self._ints([slot for piece in pieces for slot in piece.path[-len(piece.tokens) :]])
        depths = self._ints([depth for piece in pieces for depth in piece.depths])
        queries = [(piece.path, len(piece.tokens)) for piece in pieces]
        blocks = blocks_of(queries, self._model.device, self._reads_in_place)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
            keys, values = self._layers[layer]
            keys.index_copy_(1, slots, key)
            values.index_copy_(1, slots, value)
            return torch.cat([block.attend(query, keys, values, *options) for block in blocks])

        try:
            with self.vision.showing([Run(piece.depths, piece.images) for piece in pieces]):
                self._adapter_rows = adapter_rows
                self._hidden[slots] = hidden_states(self._model, self._ints(tokens), depths, attend)
        finally:
            self._adapter_rows = []

    def logits(self, slots: list[int]) -> Tensor:
        return output_logits(self._model, self._hidden[slots])

    def read_adapter(self, path: str) -> Adapter:
        """Raises FileNotFoundError, or ValueError for an adapter that would not be applied exactly."""
        config = json.loads((Path(path) / "adapter_config.json").read_text())
        tensors = load_file(Path(path) / "adapter_model.safetensors")
        if config.get("alpha_pattern") or config.get("rank_pattern"):
            raise ValueError("adapters with a rank or alpha per layer are not supported")
        scale = config["lora_alpha"] / config["r"] ** (0.5 if config.get("use_rslora") else 1)
        factors = {}
        for name, layer in self._linears.items():
            down, up = (tensors.pop(f"base_model.model.{name}.lora_{side}.weight", None) for side in "AB")
            if down is not None and up is not None:
                if (len(up), down.shape[1]) != layer.weight.shape:
                    raise ValueError(f"its {name} has another shape than the model's")
                factors[name] = (down.T.to(layer.weight, copy=True), (up * scale).T.to(layer.weight).contiguous())
        if tensors:
            raise ValueError(f"the model has no linear layer for {next(iter(tensors))}")
        return Adapter(path, factors)

    def reload(self, path: str) -> None:
        self._model.load_state_dict(load_model(path, torch.device("cpu"), self._model.dtype).state_dict())
        self._take_over_linears()
