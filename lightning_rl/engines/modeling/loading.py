"""Loads a causal language model on the device, and in the dtype, that suit this machine."""

from typing import Any

import torch
import transformers

from lightning_rl.errors import InputError


def choose_device(name: str = "auto") -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        return torch.device(next(kind for kind, there in present.items() if there))
    if not present[name]:
        raise InputError(f"learner.device is {name!r}, but this build of torch finds no such device.")
    return torch.device(name)


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """bfloat16 only where the processor computes in it: emulated, it is many times slower than float32."""
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def model_class(config: Any) -> Any:
    """A model that takes images keeps its wrapper, whose names for the layers are those that vLLM expects."""
    takes_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return transformers.AutoModelForImageTextToText if takes_images else transformers.AutoModelForCausalLM


def load_model(name: str, device: torch.device, dtype: torch.dtype) -> Any:
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        model = model_class(config).from_pretrained(name, config=config, dtype=dtype, use_safetensors=True)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load {name} as a causal language model with safetensors weights: {error}") from None
    if dtype != torch.float32:
        _keep_head_in_float32(model.get_output_embeddings())
    return model.to(device).eval()


def hollow_model(name: str, dtype: torch.dtype) -> Any:
    """As `load_model` gives it, but with tensors that have no values and take no memory."""
    config = transformers.AutoConfig.from_pretrained(name)
    with torch.device("meta"):
        model = model_class(config).from_config(config, dtype=dtype)
    if dtype != torch.float32:
        _keep_head_in_float32(model.get_output_embeddings())
    return model.eval()


def _keep_head_in_float32(head: Any) -> None:
    """bfloat16 would round a logit near 20 to an eighth. The head gets its own copy of weights that were tied."""
    for name, parameter in list(head.named_parameters()):
        setattr(head, name, torch.nn.Parameter(parameter.detach().float()))
    head.register_forward_pre_hook(lambda _, inputs: (inputs[0].float(),))


def output_logits(model: Any, hidden: torch.Tensor) -> torch.Tensor:
    """The model's head alone, in float32, with the scaling and capping that some families apply after it."""
    config = model.config.get_text_config()
    with torch.autocast(hidden.device.type, enabled=False):
        logits = model.get_output_embeddings()(hidden.float())
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    if scale != 1:
        logits = logits * scale
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = torch.tanh(logits / cap) * cap
    return logits
