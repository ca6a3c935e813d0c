"""Writes a policy version as an ordinary model folder."""

import shutil
from pathlib import Path

import peft
import torch
from transformers import AutoTokenizer

from lightning_rl.engines.modeling.loading import load_model
from lightning_rl.engines.template import model_file

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def write_merged(model_name: str, weights: Path | None, adapter: Path | None, template: str, out: Path) -> None:
    """In float32: rounding the sum to bfloat16 would erase much of a small update."""
    model = load_model(str(weights or model_name), torch.device("cpu"), torch.float32)
    if adapter:
        model = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload()
    model.save_pretrained(out)
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(out)
    if model.config.get_text_config() is not model.config:  # vLLM serves a model with towers only with these
        for name in PROCESSOR_FILES:
            if file := model_file(model_name, name):
                shutil.copyfile(file, out / name)
