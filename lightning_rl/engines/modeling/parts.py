"""Finds the parts of a model of any family: the language model beside its towers, and the layers that LoRA adapts."""

import re
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from lightning_rl.engines.families import BESIDE_EXPERTS, has_experts

_EXPERTS_AND_ROUTERS = re.compile(r"expert|(^|\.)(router|gate)(\.|$)")


def language_model(model: Any) -> Any:
    """What turns tokens into hidden states: the model without its head, and without towers for images or sound."""
    return model.get_decoder().base_model


def adaptable_layers(model: Any) -> dict[str, Any]:
    """The language model's linear layers that LoRA trains, by their names in the whole model.

    Not experts, whose adapters would be as large as a small model, nor their routers, nor what vLLM cannot follow.
    """
    inside, is_mixture = set(language_model(model).modules()), has_experts(model.config.to_dict())

    def is_adapted(name: str) -> bool:
        owner, _, kind = name.rpartition(".")
        if _EXPERTS_AND_ROUTERS.search(name) or (is_mixture and kind not in BESIDE_EXPERTS):
            return False
        # vLLM folds kv_b_proj into its attention. Where Gemma 4's keys are its values too, it adapts only keys.
        return kind != "kv_b_proj" and not (
            kind == "k_proj" and getattr(model.get_submodule(owner), "v_proj", 0) is None
        )

    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear | Conv1D) and layer in inside and is_adapted(name)
    }


def freeze_towers(model: Any) -> None:
    trained = {*language_model(model).parameters(), *model.get_output_embeddings().parameters()}
    for parameter in set(model.parameters()) - trained:
        parameter.requires_grad_(False)
