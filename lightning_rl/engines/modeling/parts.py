"""Finds the parts of a model of any family: the language model beside its towers, and the layers that LoRA adapts."""

import re
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

_EXPERTS_AND_ROUTERS = re.compile(r"expert|(^|\.)(router|gate)(\.|$)")


def language_model(model: Any) -> Any:
    """What turns tokens into hidden states: the model without its head, and without towers for images or sound."""
    return model.get_decoder().base_model


def adaptable_layers(model: Any) -> dict[str, Any]:
    """The language model's linear layers, by their names in the whole model, but for experts and their routers.

    An adapter on every expert is as large as a small model, and one on a router changes which experts a token meets.
    """
    inside = set(language_model(model).modules())
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear | Conv1D) and layer in inside and not _EXPERTS_AND_ROUTERS.search(name)
    }


def freeze_towers(model: Any) -> None:
    trained = {*language_model(model).parameters(), *model.get_output_embeddings().parameters()}
    for parameter in set(model.parameters()) - trained:
        parameter.requires_grad_(False)
