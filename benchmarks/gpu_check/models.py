"""Random models in the shapes of real ones, made from their sizes alone."""

import gc
from pathlib import Path
from typing import Any

import torch
import transformers


def _shape(width: int, inner: int, layers: int, heads: tuple[int, int, int], vocabulary: int) -> dict[str, Any]:
    """`heads` is the number for queries, the number for keys and values, and their width."""
    return {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        **dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)),
        "vocab_size": vocabulary,
    }


QWEN3_8B = _shape(4096, 12288, 36, (32, 8, 128), 151936)
QWEN25_HALF_B = _shape(896, 4864, 24, (14, 2, 64), 151936)
TOY = _shape(64, 64, 2, (2, 1, 32), 256) | {"initializer_range": 0.1}


def write(folder: Path, family: str, shape: dict[str, Any], device: str) -> Path:
    """In bfloat16, and without a tokenizer. The device draws the weights, which would take a CPU minutes."""
    config = transformers.AutoConfig.for_model(family, tie_word_embeddings=False, **shape)
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="4GB")
    del model
    free_memory()
    return folder


def free_memory() -> None:
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
