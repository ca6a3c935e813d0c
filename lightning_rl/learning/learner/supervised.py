"""A warm start: trains a LoRA adapter to imitate replies, on the learner that `train` uses."""

import math
import os
from itertools import count, islice
from pathlib import Path
from random import Random
from typing import Any

import jinja2
from msgspec.structs import replace
from transformers import AutoTokenizer

from lightning_rl.config import LearnerSettings, WeightSettings
from lightning_rl.errors import InputError
from lightning_rl.learning.learner.learner import Learner
from lightning_rl.records import SHARED_ROLE, Json, PolicyVersion, Sample, Totals
from lightning_rl.system.logs import log
from lightning_rl.text import parse_json

_SHARED_WITH_TRAIN = {"lora_rank", "lora_alpha", "device", "token_budget", "gradient_checkpointing"}
"""Of the learner's settings. The others are about reinforcement learning."""


def encoded(tokenizer: Any, template: str, example: Json, **variables: Any) -> Sample:
    """The ids of the prompt as an engine renders it, and of the reply up to the token that ends it."""

    def text(messages: list[Json], **options: Any) -> str:
        tools = parse_json(example["tools"]) or None
        try:
            return tokenizer.apply_chat_template(messages, tools, chat_template=template, tokenize=False, **options)
        except jinja2.TemplateError as error:
            raise InputError(f"The model's chat template refuses an example: {error}") from None

    prompt = text(example["prompt"], add_generation_prompt=True, **variables)
    conversation = text(example["prompt"] + example["completion"], **variables)
    reply = conversation[len(os.path.commonprefix([prompt, conversation])) :].rstrip()  # noqa: RUF071
    prompt_ids, reply_ids = (tokenizer.encode(part, add_special_tokens=False) for part in (prompt, reply))
    return Sample(prompt_ids=prompt_ids, response_ids=reply_ids)


def imitated(samples: list[Sample]) -> tuple[list[Sample], Totals]:
    """A batch whose loss is the mean cross-entropy of all its replies' tokens."""
    tokens = sum(len(sample.response_ids) for sample in samples)
    weighted = [replace(sample, imitation_weights=[1 / tokens] * len(sample.response_ids)) for sample in samples]
    return weighted, Totals(len(samples), len(samples), tokens)


def warm_start(settings: WeightSettings, template: str, examples: list[Json], out: Path) -> list[float]:
    """Trains at a constant rate, and writes the adapter to `out`. Returns each step's loss."""
    shared = settings.learner.model_dump(include=_SHARED_WITH_TRAIN, exclude_defaults=True)
    own = LearnerSettings(**shared, learning_rate=settings.sft.learning_rate)
    plain = WeightSettings(model=settings.model, dtype=settings.dtype, seed=settings.seed, learner=own)
    learner = Learner(plain, out, PolicyVersion(0), default_rate_factor=2.5)

    tokenizer = AutoTokenizer.from_pretrained(settings.model)
    samples = [encoded(tokenizer, template, example, **settings.chat_template_kwargs) for example in examples]
    config = learner.policy.model.config.get_text_config()
    limit = settings.max_context or getattr(config, "max_position_embeddings", None) or 2**31
    for number, sample in enumerate(samples, 1):
        if len(sample.prompt_ids) + len(sample.response_ids) > limit:
            raise InputError(f"Example {number} is longer than the context of {limit:,} tokens. Shorten or remove it.")
    if not (samples := [sample for sample in samples if sample.response_ids]):
        raise InputError("The model's chat template makes no token of any reply. Name another in chat_template.")

    size, random, losses = settings.sft.batch_size, Random(settings.seed), []
    epochs = (random.sample(samples, len(samples)) for _ in count())
    batches = (epoch[start : start + size] for epoch in epochs for start in range(0, len(epoch), size))
    steps = math.ceil(settings.sft.epochs * math.ceil(len(samples) / size))
    for batch in islice(batches, steps):
        measured, _ = learner.update(*imitated(batch))
        losses.append(measured.loss)
        log.info(f"Step {len(losses)}/{steps}: loss {measured.loss:.3f}")
    learner.policy.save_adapter(SHARED_ROLE, out)
    return losses
