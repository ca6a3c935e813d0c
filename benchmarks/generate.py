"""The parts of the engine's benchmark that need torch. Each function runs in a process of its own."""

import time

import peft
import torch
from transformers import AutoTokenizer

from benchmarks import demo
from lightning_rl.config import Settings
from lightning_rl.engines.modeling.loading import choose_dtype, load_model
from lightning_rl.learning.learner.policy import lora_config


def write_adapter(model: str, device: str, folder: str) -> str:
    """An untrained adapter of the default shape. Returns the dtype that suits the device."""
    base = load_model(model, torch.device("cpu"), torch.float32)
    peft.get_peft_model(base, lora_config(Settings(), base)).save_pretrained(folder, save_embedding_layers=False)
    return str(choose_dtype("auto", torch.device(device))).removeprefix("torch.")


@torch.inference_mode()
def batched(model: str, device: str, rounds: list[list[demo.Messages]]) -> list[tuple[int, float]]:
    """Each round's tokens and seconds with transformers' `generate`: one batch of first calls, and one of retries."""
    network = load_model(model, torch.device(device), choose_dtype("auto", torch.device(device)))
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    stops = demo.stop_ids(tokenizer)
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "max_new_tokens": demo.MAX_TOKENS}

    def replies(conversations: list[demo.Messages]) -> list[list[int]]:
        inputs = tokenizer.apply_chat_template(
            conversations, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
        ).to(device)
        output = network.generate(**inputs, **sampling, eos_token_id=stops, pad_token_id=tokenizer.pad_token_id)
        rows = output[:, inputs["input_ids"].shape[1] :].tolist()
        return [row[: next((n for n, token in enumerate(row, 1) if token in stops), len(row))] for row in rows]

    measured = []
    for conversations in rounds:
        began = time.perf_counter()
        sampled = replies(conversations)
        texts = tokenizer.batch_decode(sampled, skip_special_tokens=True)
        if again := list(filter(None, map(demo.retry, conversations, texts))):
            sampled += replies(again)
        measured.append((sum(map(len, sampled)), time.perf_counter() - began))
    return measured
