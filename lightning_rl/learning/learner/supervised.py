"""A warm start: trains a LoRA adapter to imitate replies, with TRL's SFTTrainer."""

import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import jinja2
import torch
import transformers
import trl

from lightning_rl.config import Settings
from lightning_rl.engines.modeling.loading import choose_device, choose_dtype, load_model
from lightning_rl.errors import InputError
from lightning_rl.learning.learner.learner import default_learning_rate
from lightning_rl.learning.learner.policy import lora_config
from lightning_rl.records import Json
from lightning_rl.text import parse_json


def encoded(tokenizer: Any, template: str, example: Json, **variables: Any) -> Json:
    """The ids of the prompt as an engine renders it, then of the reply up to the token that ends it."""

    def text(messages: list[Json], **options: Any) -> str:
        tools = parse_json(example["tools"]) or None
        try:
            return tokenizer.apply_chat_template(messages, tools, chat_template=template, tokenize=False, **options)
        except jinja2.TemplateError as error:
            raise InputError(f"The model's chat template refuses an example: {error}") from None

    prompt = text(example["prompt"], add_generation_prompt=True, **variables)
    whole = text(example["prompt"] + example["completion"], **variables)
    reply = whole[len(os.path.commonprefix([prompt, whole])) :].rstrip()  # noqa: RUF071
    prompt_ids, reply_ids = (tokenizer.encode(part, add_special_tokens=False) for part in (prompt, reply))
    return {"input_ids": prompt_ids + reply_ids, "labels": [-100] * len(prompt_ids) + reply_ids}


def warm_start(settings: Settings, template: str, examples: list[Json], out: Path, say: Callable[[str], None]) -> Json:
    device = choose_device(settings.learner.device)
    dtype = choose_dtype(settings.dtype, device)
    transformers.set_seed(settings.seed % 2**32)
    model = load_model(str(settings.model), device, dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings.model)
    rows = [encoded(tokenizer, template, example, **settings.chat_template_kwargs) for example in examples]
    config = model.config.get_text_config()
    limit = settings.max_context or getattr(config, "max_position_embeddings", None) or 2**31
    if too_long := [number for number, row in enumerate(rows, 1) if len(row["input_ids"]) > limit]:
        raise InputError(f"Example {too_long[0]} is longer than the context of {limit:,} tokens. Shorten or remove it.")

    warnings.filterwarnings("ignore", category=FutureWarning, module="transformers")  # about names that TRL uses
    losses: list[float] = []
    budget = settings.learner.budget(on_gpu=False)

    class Progress(transformers.TrainerCallback):  # type: ignore[misc]
        def on_log(self, _: Any, state: Any, __: Any, logs: Json, **___: Any) -> None:
            if "loss" in logs:
                losses.append(float(logs["loss"]))
                say(f"Step {state.global_step}/{state.max_steps}: loss {losses[-1]:.3f}")

    with tempfile.TemporaryDirectory() as scratch:
        arguments = trl.SFTConfig(
            output_dir=scratch,
            num_train_epochs=settings.sft.epochs,
            learning_rate=settings.sft.learning_rate or 2.5 * default_learning_rate("lora", config.hidden_size),
            lr_scheduler_type="constant",
            per_device_train_batch_size=1,  # so no padding, and the memory of the longest example
            gradient_accumulation_steps=settings.sft.batch_size,
            max_length=None,
            dataset_kwargs={"skip_prepare_dataset": True},
            bf16=dtype == torch.bfloat16,
            use_cpu=device.type == "cpu",
            gradient_checkpointing=device.type == "cuda" or max(len(row["input_ids"]) for row in rows) > budget,
            seed=settings.seed % 2**32,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = trl.SFTTrainer(
            model,
            arguments,
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=tokenizer,
            peft_config=lora_config(settings),
            callbacks=[Progress()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        trainer.model.save_pretrained(out, save_embedding_layers=False)
    return {"examples": len(rows), "steps": len(losses), "first_loss": losses[0], "last_loss": losses[-1]}
